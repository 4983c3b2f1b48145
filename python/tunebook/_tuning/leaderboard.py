"""A kernel's successful candidates: which is the best, and what times to store for them."""

import json
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tunebook._records.database import Trial, UnparsedTrial
from tunebook._records.notes import WARM, TrialNotes
from tunebook._schedules.backends import Point, Sketch
from tunebook.search._significance import clearly_beats, is_faster, paired_ratio

#: The most candidates in a kernel's first race of the finals.
FINALISTS = 4
# A finalist's time is within this factor of the best, and within this one of the default.
_CLOSE, _NEAR_DEFAULT = 1.15, 1.03
# The libraries of this many of the fastest are kept for the finals, if within this factor.
_KEPT, _CONTENDING = 8, 1.25
# A new best counts as a gain if its time is below this share of the last one's.
_GAIN = 0.99
# A loser's stored time is scaled to at least this many times the winner's.
_BEHIND = 1.01
# For the search, a sample counts as at most this many times the fastest of its race.
_DISTURBED = 1.1


def trial_samples(record: UnparsedTrial) -> Sequence[float]:
    """Return the times of a record's trial, as far as they are known after any retiming."""
    notes = record.notes
    if notes and notes.steady_s and (notes.retimed or notes.scaled_by):
        return [notes.steady_s]
    return record.run_secs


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
        #: How ``times`` were measured, and the factor that they have been scaled by.
        self.timing, self.scaled_by = self.notes.record_timing, self.notes.scaled_by
        #: Its samples with the machine's drift taken out. They only guide the search.
        self.steady_samples = list(trial_samples(record))
        self.library: str | None = None
        self.was_timed_in_this_run = False

    @property
    def cost(self) -> float:
        return fmean(self.steady_samples)

    @property
    def trace(self) -> Any:
        return json.loads(zlib.decompress(self._packed_trace))

    @property
    def trial(self) -> Trial:
        """Its record as it stands, with notes that say how its new times were taken."""
        retimed = None if self.timing == self.notes.trial_timing else self.timing
        notes = replace(self.notes, retimed=retimed, scaled_by=self.scaled_by)
        return self.record._replace(notes=notes).with_trace(self.trace)

    def retime(self, times: Sequence[float], timing: str) -> None:
        if self.is_ours:
            self.times, self.timing, self.scaled_by = list(times), timing, None

    def retime_if_lower(self, times: Sequence[float], timing: str) -> None:
        """Store only faster times for the best, so that drift cannot rank another above it."""
        if len(times) > 1 and fmean(times) < fmean(self.times):
            self.retime(times, timing)

    def scale_to(self, mean_s: float) -> None:
        factor = mean_s / fmean(self.times)
        self.times = [time * factor for time in self.times]
        self.scaled_by = factor * (self.scaled_by or 1)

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
        """The samples, divided by how much slower than usual the rival ran.

        Disturbances only ever add time, so the fastest sample of each side sets its level.
        """
        drift = min(self.rival_samples) / min(self.rival.steady_samples) if self.rival else 1.0
        return [min(sample, _DISTURBED * min(self.samples)) / drift for sample in self.samples]


class Leaderboard:
    """Ranks one kernel's candidates, and owns their libraries.

    ``timing`` is how this run times them. ``others`` are records of ours that are too slow to rank.
    """

    def __init__(
        self,
        earlier: Sequence[Candidate],
        pvalue: float,
        timing: str = WARM,
        others: Sequence[UnparsedTrial] = (),
    ) -> None:
        self._pvalue, self.timing, self._others = pvalue, timing, list(others)
        self.candidates = list(earlier)
        #: None until a candidate has been timed in this run.
        self.best: Candidate | None = None
        self.default: Candidate | None = None
        #: The best when the finals last ended, which readers of the database must get.
        self.winner: Candidate | None = None
        #: The winner of the last finals, in this run or in one that named it in the notes.
        self.proven: Candidate | None = None
        #: A call's time in its model over its cost alone, as a profile found it.
        self.slowdown = 1.0
        self._built: list[Candidate] = []
        self._final_s: dict[Candidate, float] = {}

    def add(self, candidate: Candidate) -> None:
        self.candidates.append(candidate)
        if candidate.notes.origin == "default":
            self.default = candidate

    def remove(self, candidate: Candidate) -> None:
        self.candidates.remove(candidate)
        if candidate is self.default:
            self.default = None

    def adopt_default(self, program: str) -> Candidate | None:
        """Make a candidate the default, since the default's point builds the same program."""
        self._rank([one for one in self._others if one.notes and one.notes.program == program])
        self.default = next((c for c in self.candidates if c.notes.program == program), None)
        return self.default

    def _rank(self, others: Sequence[UnparsedTrial]) -> None:
        lines = {other.line for other in others}
        self.candidates += [Candidate(other, is_ours=True) for other in others]
        self._others = [other for other in self._others if other.line not in lines]

    def _compares(self, candidate: Candidate) -> bool:
        """Tell whether a candidate's cost was measured in the same way as this run's."""
        is_alike = candidate.is_ours and candidate.notes.trial_timing == self.timing
        return is_alike or candidate.was_timed_in_this_run

    def judge(self, candidate: Candidate, race: RaceResult) -> bool:
        """Take in a challenger's race, and return whether it brought a gain."""
        best = self.best
        # A record of ours that is timed alone keeps its stored times, which the tuners were told.
        if race.rival is not None or not self._compares(candidate):
            candidate.steady_samples = race.steady_samples
        candidate.library, candidate.was_timed_in_this_run = race.library, True
        self._built.append(candidate)
        if race.rival is not None:
            race.rival.retime_if_lower(race.rival_samples, self.timing)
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
        """Return the best, the default, the last winner, and the candidates close to the best."""
        assert self.best is not None
        built = sorted(self._built, key=lambda candidate: candidate.cost)
        limit = _CLOSE * self.best.cost
        if self.default and self._compares(self.default):
            limit = min(limit, _NEAR_DEFAULT * self.default.cost)
        proven = self.proven if self.proven in self.candidates else None
        close = [candidate for candidate in built if candidate.cost < limit]
        wanted = filter(None, [self.best, self.default, proven, *close])
        return list(dict.fromkeys(wanted))[:FINALISTS]

    def undercutting(self) -> list[Candidate]:
        """Return the best, and our records with lower stored times that have not raced it."""
        assert self.best is not None
        lower = [other for other in self._below(self.best) if other not in self._final_s]
        return [self.best, *sorted(lower, key=lambda other: fmean(other.times))[: 2 * FINALISTS]]

    def _below(self, best: Candidate) -> list[Candidate]:
        ours = (other for other in self.candidates if other.is_ours and other is not best)
        return [other for other in ours if fmean(other.times) <= fmean(best.times)]

    def settle(
        self, rivals: Sequence[Candidate], samples: Sequence[list[float]], timing: str | None = None
    ) -> None:
        """Take in a race of the finals. The winner becomes the best, and the losers get new times.

        The default wins unless another clearly beats it.
        """
        own = dict(zip(rivals, samples, strict=True))
        anchor = self.default if self.default in own and self.default else rivals[0]
        ratios = {rival: paired_ratio(own[rival], own[anchor]) for rival in rivals}
        eligible = list(rivals)
        if anchor is self.default:
            eligible = [anchor, *(r for r in rivals if clearly_beats(own[r], own[anchor]))]
        self.best = min(eligible, key=ratios.__getitem__)
        # Disturbances only ever add time, so the slowest third of the samples is left out.
        kept = {rival: sorted(times)[: max(2, len(times) * 2 // 3)] for rival, times in own.items()}
        # Reported times stay on the scale of the first race, whose winner is in every later one.
        earlier_s = self._final_s.get(rivals[0])
        anchor_s = fmean(kept[anchor]) if earlier_s is None else earlier_s / ratios[rivals[0]]
        for rival in rivals:
            self._final_s[rival] = anchor_s * ratios[rival]
            retime = rival.retime_if_lower if rival is self.best else rival.retime
            retime(kept[rival], timing or self.timing)

    def fall_back(self) -> None:
        """Make the default the best again."""
        self.best = self.default or self.best

    def keep_what_is_proven(self) -> bool:
        """Go back to the last winner or the default, and return whether that changed the best."""
        best, proven = self.best, self.proven if self.proven in self.candidates else None
        self.best = proven or self.default or best
        return self.best is not best

    def report(self, best_s: float, default_s: float) -> None:
        """Record the final times of the best and the default schedules."""
        for candidate, seconds in ((self.default, default_s), (self.best, best_s)):
            if candidate:
                self._final_s[candidate] = seconds

    def crown(self) -> None:
        """End the finals."""
        self.winner = self.proven = self.best

    def seconds(self, candidate: Candidate) -> float:
        """Return the time to report: that of the finals, or else that of the search."""
        return self._final_s.get(candidate, self.slowdown * candidate.cost)

    def set_losers_behind(self) -> None:
        """Raise the stored times that are still below the winner's, since readers take the lowest.

        They were timed while the machine was fast, or with warm caches, or won by too little.
        """
        if (winner := self.winner) is None:
            return
        winner_s = fmean(winner.times)
        self._rank([other for other in self._others if fmean(other.run_secs) <= winner_s])
        losers = self._below(winner)
        # A loser keeps its ratio to the winner or, if timed in another way, to the best so timed.
        lowest = min((loser.cost for loser in losers if not self._compares(loser)), default=0)
        for loser in losers:
            distance = loser.cost / (winner.cost if self._compares(loser) else lowest)
            loser.scale_to(winner_s * _BEHIND * max(1, distance))

    def take_new_times(self) -> list[tuple[Trial, list[float]]]:
        """Return each record whose stored times must change, with its new ones."""
        changes = []
        for candidate in self.candidates:
            record = candidate.record
            if candidate.is_ours and tuple(candidate.times) != record.run_secs:
                changes.append((candidate.trial, candidate.times))
                candidate.record = record._replace(run_secs=tuple(candidate.times))
        return changes
