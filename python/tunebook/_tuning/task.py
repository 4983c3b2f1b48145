"""The state of one kernel during a tuning run."""

import json
import math
import zlib

from tunebook._compiler.kernels import Kernel
from tunebook._compiler.prepared import Prepared
from tunebook._dispatch.history import History
from tunebook._measure.footprint import Footprint
from tunebook._measure.jobs import Failure, Subject
from tunebook._measure.measurer import Measurer
from tunebook._records.database import Trial, workload_key
from tunebook._records.notes import COLD, WARM, TrialNotes, trace_digest, trace_text
from tunebook._tuning.earlier_trials import read_earlier_trials
from tunebook._tuning.exploring import sketches_of
from tunebook._tuning.leaderboard import Candidate, Leaderboard, RaceResult
from tunebook._tuning.results import NOT_REACHED, KernelResult
from tunebook._tuning.settings import Settings
from tunebook._tuning.sketch_search import Proposal, SketchSearch
from tunebook._tvm.targets import as_json

# A kernel is given up after this many failures with no success.
_MOST_FAILURES = 32


def why_untunable(kernel: Kernel) -> str:
    """Say why a kernel cannot be timed, given that it is not tunable."""
    if any(None in shape for shape in kernel.shapes):
        return "its shapes are symbolic"
    return "it has a parameter that is no tensor"


class Task:
    """A kernel that is being tuned. It proposes candidates and receives their results.

    It passes each result on to its three parts, which others may read: ``search`` chooses what to
    try, ``leaderboard`` ranks what succeeded, and ``tally`` counts.
    """

    def __init__(
        self,
        kernel: Kernel,
        prepared: Prepared,
        history: History,
        settings: Settings,
        measurer: Measurer,
        footprint: Footprint | None = None,
        deadline: float = math.inf,
    ) -> None:
        """The deadline is for finding the knobs of the user's templates."""
        self.kernel, self.name, self.flops = kernel, kernel.name, kernel.flops
        self.target, self._settings = as_json(prepared.target), settings
        #: Its workload's number in the database.
        self.number, line = history.add(kernel.mod)
        #: The stored workload, whose names its traces must use.
        self.mod = history.module(line)
        reference = measurer.new_path(".reference")
        self.key, self.footprint = workload_key(line), footprint or Footprint()
        cold = self.footprint.cold_arguments, self.footprint.working_set
        self.subject = Subject(line, json.dumps(self.target), prepared.rewrite, reference, *cold)
        self.timing = COLD if self.footprint.cold_arguments else WARM
        #: The roofline time of a call in its model, or 0 until that is known.
        self.limit_s = 0.0

        trials = history.database.unparsed_trials(self.number)
        earlier = read_earlier_trials(trials, prepared.target, self.timing)
        #: Stored records to time again before anything new is tried.
        self.earlier_leaders = list(earlier.leaders)
        self.tally = earlier.tally
        self.leaderboard = Leaderboard(
            earlier.candidates, settings.pvalue, self.timing, earlier.others
        )
        seed = zlib.crc32(f"{settings.seed} {kernel.name}".encode())
        horizon = settings.horizon(len(prepared.kernels), measurer.devices)
        given = sketches_of(settings.space, self.name, self.subject, measurer, deadline)
        self.search = SketchSearch(
            self.mod, prepared.target, settings, seed, horizon, earlier.tried, given
        )
        defaults = (c for c in earlier.candidates if c.is_ours and self.search.is_default(c.notes))
        self.leaderboard.default = next(defaults, None)
        if won := next(history.database.winners(self.number), None):
            standing = (c for c in earlier.candidates if c.record.line == won.line)
            self.leaderboard.proven = next(standing, None)
        self.has_tried_default = self.leaderboard.default is not None
        #: Why no candidate of it can be measured, if that is so.
        self.obstacle: str | None = None
        self._ended: str | None = None

    @property
    def closed_because(self) -> str | None:
        """Why it takes no more trials, or None if it does."""
        has_failed_often = self.tally.failed >= _MOST_FAILURES and self.has_tried_default
        if has_failed_often and self.leaderboard.best is None:
            return f"a kernel is given up after {_MOST_FAILURES} failures with no success"
        return self.obstacle or self._ended

    @property
    def is_open(self) -> bool:
        return self.closed_because is None

    def end(self, cause: str) -> None:
        self._ended = cause

    def ask_default(self) -> Proposal:
        self.has_tried_default = True
        return self.search.ask_default()

    def ask(self) -> Proposal | None:
        """Return the next proposal or None. If no result is pending either, the task ends."""
        patience = self._settings.early_stopping or math.inf
        is_patient = self.tally.since_gain + self.search.pending < patience
        proposal = self.search.ask() if is_patient else None
        if proposal is None and not self.search.pending:
            no_gain = f"{patience} trials in a row brought no gain"
            self._ended = "no candidate is left to try" if is_patient else no_gain
        return proposal

    def tell(
        self, proposal: Proposal, trial: Trial, race: RaceResult | None, took_s: float
    ) -> None:
        """Record a trial that has just been stored. ``race`` is None if it failed."""
        tally, notes, samples = self.tally, trial.notes or TrialNotes(), list[float]()
        tally.since_gain += 1
        if race is not None:
            made = proposal.sketch, proposal.point
            candidate = Candidate(trial.unparsed(), is_ours=True, made=made)
            self.leaderboard.add(candidate)
            if self.leaderboard.judge(candidate, race):
                tally.since_gain = 0
            samples = candidate.steady_samples
        tally.count(notes, samples)
        tally.note_duration(took_s)
        if notes.round is not None:
            best = self.leaderboard.best
            tally.rounds[notes.round] = best.cost if best else None
        if notes.program is not None:
            tally.known[notes.program] = samples
        self.search.tell(proposal, samples)

    def tell_repeat(self, proposal: Proposal, digest: str) -> None:
        """Record a proposal whose program was tried already. It does not count as a trial."""
        self.search.tell(proposal, self.tally.known[digest], is_repeat=True)
        if proposal.origin == "default":
            self.leaderboard.adopt_default(digest)
        if proposal.notes.rank is not None:
            self.leaderboard.credit(digest, proposal.notes)

    def tell_lost(self, proposal: Proposal, digest: str | None) -> None:
        """Record a proposal whose device was lost. It is not stored, so a later run may retry."""
        self.search.tell(proposal, [])
        if digest is not None:
            self.tally.known[digest] = []

    def tell_stored(self, candidate: Candidate, race: RaceResult) -> None:
        """Update a stored record's rank now that it has been timed again."""
        self.leaderboard.judge(candidate, race)
        if candidate.is_ours and candidate.notes.trial_timing != self.timing:
            self.search.tell_retimed(candidate.notes, candidate.steady_samples)
            best_s = self.leaderboard.best.cost if self.leaderboard.best else None
            self.tally.rounds.setdefault(self.tally.last_round, best_s)
        if not candidate.is_ours and self._settings.is_guided and not self._settings.space:
            trace = candidate.trace
            self.search.polish(trace, candidate.steady_samples)
            self.tally.known[trace_digest(trace_text(trace))] = candidate.steady_samples

    def tell_unmeasurable(self, failure: Failure) -> None:
        self.obstacle = f"the unscheduled kernel fails, so no candidate can be checked ({failure})"

    def take_new_times(self) -> list[tuple[int, Trial, list[float]]]:
        """Return the changed times, in the form that ``Database.retime`` takes."""
        return [(self.number, *change) for change in self.leaderboard.take_new_times()]

    def result(self) -> KernelResult:
        board, tally = self.leaderboard, self.tally
        best = board.best or min(board.candidates, key=lambda c: c.cost, default=None)
        groups: dict[str, float] = {}
        grouped = [candidate for candidate in board.candidates if candidate.notes.group is not None]
        for candidate in sorted(grouped, key=board.seconds):
            groups.setdefault(str(candidate.notes.group), board.seconds(candidate))
        return KernelResult(
            name=self.name,
            weight=self.kernel.weight,
            flops=self.flops,
            trials=tally.trials,
            failed=tally.failed,
            best_s=board.seconds(best) if best else None,
            default_s=board.seconds(board.default) if board.default else None,
            note=self.obstacle or ("" if best else self.why_no_record()),
            rank=best.notes.rank if best else None,
            groups=groups,
            limit_s=self.limit_s or None,
            knobs=best.notes.knob_values if best else None,
        )

    def why_no_record(self) -> str:
        """Say why the leaderboard is empty, given that it is."""
        if self.earlier_leaders:
            return "every stored record that was timed again failed"
        return "every trial failed" if self.tally.failed else NOT_REACHED
