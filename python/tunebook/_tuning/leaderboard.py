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
# A finalist's time must be within these factors of the best's and of the default's.
_CLOSE, _NEAR_DEFAULT = 1.15, 1.03
# For the finals, keep the libraries of this many of the fastest, if within this factor of the best.
_KEPT, _CONTENDING = 8, 1.25
# A new best counts as a gain if its time is below this share of the last one's.
_GAIN = 0.99
# A loser's stored time is scaled to at least this many times the winner's.
_BEHIND = 1.01
# For the search, samples are capped at this multiple of the candidate's fastest, to drop outliers.
_DISTURBED = 1.1


def trial_samples(record: UnparsedTrial) -> Sequence[float]:
    """Return the times that the search measured, even if the record's were replaced later."""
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
        #: The stored record, without its trace.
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
        """The stored record, with notes that say how its new times were measured."""
        retimed = None if self.timing == self.notes.trial_timing else self.timing
        notes = replace(self.notes, retimed=retimed, scaled_by=self.scaled_by)
        return self.record._replace(notes=notes).with_trace(self.trace)

    def retime(self, times: Sequence[float], timing: str) -> None:
        if self.is_ours:
            self.times, self.timing, self.scaled_by = list(times), timing, None

    def retime_if_lower(self, times: Sequence[float], timing: str) -> None:
        """Keep new times only if lower, so that a slow spell cannot cost the best its rank."""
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
    """A challenger's samples, and those of the rival that it alternated with, if any."""

    library: str
    samples: list[float]
    rival: Candidate | None
    rival_samples: list[float]

    @property
    def steady_samples(self) -> list[float]:
        """The samples corrected for drift: divided by how much slower than usual the rival ran.

        Noise only ever adds time, so the drift is estimated from the rival's fastest samples.
        """
        drift = min(self.rival_samples) / min(self.rival.steady_samples) if self.rival else 1.0
        return [min(sample, _DISTURBED * min(self.samples)) / drift for sample in self.samples]


class Leaderboard:
    """Ranks one kernel's candidates, and owns their libraries.

    ``timing`` is this run's timing mode. ``others`` are our records that are too slow to matter to
    the search. They become candidates only when needed.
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
        #: The winner of the latest finals: this run's, or an earlier run's as stored in the notes.
        self.proven: Candidate | None = None
        #: A call's time inside its model divided by its time alone, from the model's profile.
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
        """Record a challenger's race, and return whether it clearly improved on the best."""
        best = self.best
        # Our own record keeps its stored times if it had no rival, as the tuners already have them.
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
        """Copy a rank model's rank and group to the candidate that already measured a program."""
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
        """Record a race of the finals. The winner becomes the best, and the losers get new times.

        The default wins unless another clearly beats it.
        """
        own = dict(zip(rivals, samples, strict=True))
        anchor = self.default if self.default in own and self.default else rivals[0]
        ratios = {rival: paired_ratio(own[rival], own[anchor]) for rival in rivals}
        eligible = list(rivals)
        if anchor is self.default:
            eligible = [anchor, *(r for r in rivals if clearly_beats(own[r], own[anchor]))]
        self.best = min(eligible, key=ratios.__getitem__)
        # Noise only ever adds time, so the slowest third of the samples is left out.
        kept = {rival: sorted(times)[: max(2, len(times) * 2 // 3)] for rival, times in own.items()}
        # Each heat includes the previous winner, whose time links it to the first heat's scale.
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
        """End the finals, and make the best the winner."""
        self.winner = self.proven = self.best

    def seconds(self, candidate: Candidate) -> float:
        """Return the time to report: that of the finals, or else that of the search."""
        return self._final_s.get(candidate, self.slowdown * candidate.cost)

    def set_losers_behind(self) -> None:
        """Scale up the stored times that are below the winner's, since readers pick the lowest.

        Such records were timed in a fast spell or with warm caches, or led by too little to count.
        """
        if (winner := self.winner) is None:
            return
        winner_s = fmean(winner.times)
        self._rank([other for other in self._others if fmean(other.run_secs) <= winner_s])
        losers = self._below(winner)
        # Keep the losers in order: each keeps its ratio to the winner or, if it used another timing
        # mode, to the fastest such loser.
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
