"""A kernel's successful candidates: which is the best, and what times to store for them."""

import json
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from tunebook._records.database import Trial, UnparsedTrial
from tunebook._records.notes import TrialNotes
from tunebook._schedules.backends import Point, Sketch
from tunebook.search._significance import is_faster

#: The most candidates in a kernel's first race of the finals.
FINALISTS = 5
# A finalist's time is within this factor of the best.
_CLOSE = 1.15
# Libraries that are kept for the finals: this many of a kernel's best, within this factor.
_KEPT, _CONTENDING = 8, 1.25
# A new best counts as a gain if its time is below this share of the last one's.
_GAIN = 0.99


class Candidate:
    """A schedule that has a record and has not failed. Only its leaderboard changes it."""

    def __init__(
        self, record: UnparsedTrial, *, is_ours: bool, made: tuple[Sketch, Point] | None = None
    ) -> None:
        # Traces are most of a record, and would fill the memory of a long run.
        self._packed_trace = zlib.compress(record.trace_text or b"null", 1)
        #: As it stands in the database, less the trace.
        self.record = record._replace(trace_text=None)
        self.notes = record.notes or TrialNotes()
        #: Whether we made the record for this very target, and so may give it new times.
        self.is_ours = is_ours
        #: Its sketch and point, if it was tried in this run.
        self.made = made
        #: The times that its record should have when the run ends.
        self.times = list(record.run_secs)
        #: Its samples with the machine's drift taken out. They only guide the search.
        self.steady_samples = list(record.run_secs)
        self.library: str | None = None
        self.was_timed_in_this_run = False

    @property
    def cost(self) -> float:
        return fmean(self.steady_samples)

    @property
    def trace(self) -> Any:
        return json.loads(zlib.decompress(self._packed_trace))

    @property
    def place(self) -> str | None:
        """FILE:LINE, if its record was there when the run began."""
        return f"{self.record.file}:{self.record.line}" if self.record.line else None


@dataclass(frozen=True)
class RaceResult:
    """A challenger's samples, and those of the rival that was timed in turns with it, if any."""

    library: str
    samples: list[float]
    rival: Candidate | None
    rival_samples: list[float]

    @property
    def steady_samples(self) -> list[float]:
        """The samples, divided by how much slower than usual the rival ran."""
        drift = fmean(self.rival_samples) / self.rival.cost if self.rival else 1.0
        return [sample / drift for sample in self.samples]


class Leaderboard:
    """Ranks one kernel's candidates, and owns their libraries."""

    def __init__(self, earlier: Sequence[Candidate], pvalue: float) -> None:
        self._pvalue = pvalue
        self.candidates = list(earlier)
        #: None until a candidate has been timed in this run.
        self.best: Candidate | None = None
        self.default = next((c for c in earlier if c.is_ours and c.notes.origin == "default"), None)
        self._built: list[Candidate] = []
        self._final_s: dict[Candidate, float] = {}

    def add(self, candidate: Candidate) -> None:
        self.candidates.append(candidate)
        if candidate.notes.origin == "default":
            self.default = candidate

    def remove(self, candidate: Candidate) -> None:
        self.candidates.remove(candidate)

    def judge(self, candidate: Candidate, race: RaceResult) -> bool:
        """Take in a challenger's race, and return whether it brought a gain."""
        best = self.best
        # A record of ours that is timed alone keeps its stored times, which the tuners were told.
        if race.rival is not None or not candidate.is_ours:
            candidate.steady_samples = race.steady_samples
        candidate.library, candidate.was_timed_in_this_run = race.library, True
        self._built.append(candidate)
        if race.rival is not None:
            _keep_if_lower(race.rival, race.rival_samples)
        if best is None or (
            race.rival is best and is_faster(race.samples, race.rival_samples, self._pvalue)
        ):
            self.best = candidate
            return best is None or candidate.cost < _GAIN * best.cost
        return False

    def credit(self, program: str, notes: TrialNotes) -> None:
        """Give a program that was measured already the rank that a model has now given it."""
        for candidate in self.candidates:
            if candidate.notes.program == program:
                candidate.notes = notes.updated(candidate.notes)

    def keeps(self, library: str) -> bool:
        return any(candidate.library == library for candidate in self._built)

    def prune(self, racing: Collection[Candidate]) -> None:
        """Delete the libraries that neither a race under way nor the finals will need."""
        for place, candidate in enumerate(sorted(self._built, key=lambda c: c.cost)):
            is_needed = candidate in (self.best, self.default) or candidate in racing
            is_close = self.best and candidate.cost < _CONTENDING * self.best.cost
            if not is_needed and not (is_close and place < _KEPT):
                self._delete_library(candidate)

    def delete_libraries(self) -> None:
        for candidate in list(self._built):
            self._delete_library(candidate)

    def _delete_library(self, candidate: Candidate) -> None:
        Path(str(candidate.library)).unlink(missing_ok=True)
        candidate.library = None
        self._built.remove(candidate)

    def finalists(self) -> list[Candidate]:
        """Return the best, the default, and those that are close to the best."""
        assert self.best is not None
        built = sorted(self._built, key=lambda candidate: candidate.cost)
        close = [candidate for candidate in built if candidate.cost < _CLOSE * self.best.cost]
        default = [self.default] if self.default and self.default in self.candidates else []
        return list(dict.fromkeys([self.best, *default, *close]))[:FINALISTS]

    def undercutting(self) -> list[Candidate]:
        """Return the best, and the records of ours that a reader would prefer to it."""
        assert self.best is not None
        ours = (c for c in self.candidates if c.is_ours and c is not self.best)
        lower = [other for other in ours if fmean(other.times) <= fmean(self.best.times)]
        return [self.best, *sorted(lower, key=lambda other: fmean(other.times))[: 2 * FINALISTS]]

    def settle(self, rivals: Sequence[Candidate], samples: Sequence[list[float]]) -> None:
        """Take in a race of the finals. Its winner becomes the best; the others keep its times."""
        # Disturbances only ever add time, so the slowest third of the samples is left out.
        kept = [sorted(own)[: max(2, len(own) * 2 // 3)] for own in samples]
        self.best = rivals[min(range(len(rivals)), key=lambda place: fmean(kept[place]))]
        # Reported times stay on the scale of the first race, whose winner is in every later one.
        earlier = self._final_s.get(rivals[0])
        scale = 1 if earlier is None else earlier / fmean(kept[0])
        for candidate, times in zip(rivals, kept, strict=True):
            self._final_s[candidate] = fmean(times) * scale
            if candidate is self.best:
                _keep_if_lower(candidate, times)
            elif candidate.is_ours:
                candidate.times = times

    def seconds(self, candidate: Candidate) -> float:
        """Return the time to report: that of the finals, or else that of the search."""
        return self._final_s.get(candidate, candidate.cost)

    def take_new_times(self) -> list[tuple[Trial, list[float]]]:
        """Return each record whose stored times must change, with its new ones."""
        changes = []
        for candidate in self.candidates:
            record = candidate.record
            if candidate.is_ours and tuple(candidate.times) != record.run_secs:
                changes.append((record.with_trace(candidate.trace), candidate.times))
                candidate.record = record._replace(run_secs=tuple(candidate.times))
        return changes


def _keep_if_lower(candidate: Candidate, times: Sequence[float]) -> None:
    """Keep the best one's fastest times, so that drift cannot hand its place to another."""
    if candidate.is_ours and len(times) > 1 and fmean(times) < fmean(candidate.times):
        candidate.times = list(times)
