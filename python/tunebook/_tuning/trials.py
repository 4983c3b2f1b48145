"""Takes proposals through building, checking and timing, and into the database."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from tunebook._measure.bench import Bench
from tunebook._measure.jobs import Build, Duplicate, Failure, MakeCase, Outcome, Race
from tunebook._records.database import Database, Trial
from tunebook._tuning.lanes import Proposal
from tunebook._tuning.task import Candidate, Task

# A library is kept for the finals only if it is within this factor of the best.
_CONTENDING = 1.25


class Trials:
    def __init__(self, bench: Bench, database: Database) -> None:
        self._bench, self._database = bench, database
        self.count = 0
        self.failures: Counter[str] = Counter()
        #: The scheduler's round that trials now belong to.
        self.round: int | None = None

    def make_cases(self, tasks: Sequence[Task], deadline: float) -> None:
        tasks = [task for task in dict.fromkeys(tasks) if not task.has_case]
        outcomes = self._bench.make_cases([MakeCase(task.subject) for task in tasks], deadline)
        for task, outcome in zip(tasks, outcomes, strict=True):
            if outcome is not None and isinstance(outcome.value, Failure):
                task.note = (
                    f"the unscheduled kernel fails, so none can be checked ({outcome.value})"
                )
            task.has_case = outcome is not None and not task.note

    def run(self, batch: Sequence[tuple[Task, Proposal]], deadline: float) -> None:
        """Build the whole batch, then time it. What the deadline cuts off is no trial."""
        self.make_cases([task for task, _ in batch], deadline)
        for task, proposal in (entry for entry in batch if not entry[0].has_case):
            task.pending -= 1
            task.queue.append(proposal)
        batch = [(task, proposal) for task, proposal in batch if task.has_case]
        jobs = [
            Build(
                task.subject,
                self._bench.new_path(".so"),
                sketch=proposal.sketch,
                point=proposal.point,
                known=frozenset(() if proposal.origin == "replay" else task.known),
            )
            for task, proposal in batch
        ]
        built = self._bench.build(jobs, deadline)
        for (task, proposal), job, outcome in zip(batch, jobs, built, strict=True):
            task.pending -= 1
            if outcome is None or not self._finish(task, proposal, job.library, outcome, deadline):
                task.queue.append(proposal)

    def _finish(
        self, task: Task, proposal: Proposal, library: str, built: Outcome, deadline: float
    ) -> bool:
        """Return False if the deadline came first."""
        scheduled = built.reports[0] if built.reports else None
        # Two points of one batch can turn out to be one program.
        digest = built.value.digest if isinstance(built.value, Duplicate) else None
        digest = digest or (scheduled and scheduled.program)
        if digest in task.known and proposal.origin != "replay":
            proposal.tell(task.known[digest], is_repeat=True)
            task.credit(digest, proposal)
            Path(library).unlink(missing_ok=True)
            return True
        timed = (
            built if isinstance(built.value, Failure) else self._challenge(task, library, deadline)
        )
        if timed is None:
            return False
        notes: dict[str, Any] = {
            "origin": proposal.origin,
            "sketch": proposal.sketch.name,
            "point": proposal.point,
            "program": digest,
            "threads": self._bench.threads,
            "vector_math": task.subject.vector_math,
            "build_s": round(built.wall_s, 4),
            "timing_s": 0 if timed is built else round(timed.wall_s, 4),
            "round": self.round,
            **proposal.notes,
        }
        has_failed = isinstance(timed.value, Failure)
        if has_failed:
            notes["reason"] = str(timed.value)
            self.failures[notes["reason"]] += 1
        else:
            notes["steady_s"] = fmean(timed.value[0]) / task.drift(timed.value)
        times = () if has_failed else tuple(timed.value[0])
        trace, info = (scheduled.trace, scheduled.args_info) if scheduled else (None, None)
        trial = Trial(trace, times, task.target, info, notes)
        self._database.append(task.number, trial)
        self.count += 1
        task.trials += 1
        task.failed += has_failed
        task.stale += 1
        task.trial_s += (built.wall_s / self._bench.builders + notes["timing_s"] - task.trial_s) / 3

        candidate = Candidate(trial, is_ours=True, scaled=[], library=library)
        candidate.made = proposal.sketch, proposal.point
        if not has_failed:
            task.candidates.append(candidate)
            task.judge(candidate, timed.value)
            if proposal.origin == "default":
                task.default = candidate
        if self.round is not None:
            task.rounds[self.round] = task.best.cost if task.best else None
        if digest:
            task.known[digest] = candidate.scaled
        proposal.tell(candidate.scaled)
        is_contender = (
            task.best and candidate.scaled and candidate.cost < _CONTENDING * task.best.cost
        )
        if not is_contender and candidate is not task.default:
            Path(library).unlink(missing_ok=True)
            candidate.library = None
        return True

    def _challenge(self, task: Task, library: str, deadline: float) -> Outcome | None:
        rival = (task.best.library,) if task.best and task.best.library else ()
        job = Race(task.subject, (library, *rival), self._bench.timing, is_challenge=True)
        return self._bench.race(job, deadline)

    def revive(self, entries: Sequence[tuple[Task, Candidate]], deadline: float) -> list[str]:
        """Build, check and time stored records, which costs no trial. Return what went wrong."""
        self.make_cases([task for task, _ in entries], deadline)
        entries = [(task, candidate) for task, candidate in entries if task.has_case]
        jobs = [
            Build(t.subject, self._bench.new_path(".so"), trace=c.trial.trace) for t, c in entries
        ]
        problems = []
        built = self._bench.build(jobs, deadline)
        for (task, candidate), job, outcome in zip(entries, jobs, built, strict=True):
            if outcome is not None and not isinstance(outcome.value, Failure):
                outcome = self._challenge(task, job.library, deadline)
            if outcome is None:
                continue
            if isinstance(outcome.value, Failure):
                place = f"{candidate.trial.file}:{candidate.trial.line}"
                problems.append(
                    f"the record of {task.kernel.name} at {place} fails: {outcome.value}"
                )
                task.candidates.remove(candidate)
                continue
            stored = candidate.scaled
            is_first = task.best is None
            task.judge(candidate, outcome.value)
            candidate.library = job.library
            if is_first and candidate.is_ours:
                candidate.scaled = stored  # the scale that its earlier rivals were told in
        return problems
