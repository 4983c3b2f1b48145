"""Sends proposals and stored records down the pipeline, and takes in what comes of them."""

import functools
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from tunebook._measure.jobs import Build, Failure, MakeReference, Outcome
from tunebook._measure.measurer import Measurer
from tunebook._records.database import Database, Trial
from tunebook._tuning.candidates import Candidate
from tunebook._tuning.lanes import Proposal
from tunebook._tuning.pipeline import Entry, Pipeline
from tunebook._tuning.task import Task


class Trials:
    def __init__(self, measurer: Measurer, database: Database) -> None:
        self._measurer, self._database = measurer, database
        self.pipeline = Pipeline(measurer)
        self.count = 0
        self.failures: Counter[str] = Counter()

    def _make_references(self, tasks: Sequence[Task], deadline: float) -> None:
        tasks = [task for task in dict.fromkeys(tasks) if not task.has_case]
        outcomes = self._measurer.make_references(
            [MakeReference(task.subject) for task in tasks], deadline
        )
        for task, outcome in zip(tasks, outcomes, strict=True):
            if outcome is not None and isinstance(outcome.value, Failure):
                task.note = (
                    f"the unscheduled kernel fails, so none can be checked ({outcome.value})"
                )
            task.has_case = outcome is not None and not task.note

    def start(
        self, batch: Sequence[tuple[Task, Proposal]], deadline: float, notes: dict[str, Any]
    ) -> None:
        """Begin trials, each to be stored with ``notes``. What the deadline cuts off is none."""
        self._make_references([task for task, _ in batch], deadline)
        known = {task: frozenset(task.known) for task in {task for task, _ in batch}}
        for task, proposal in batch:
            if not task.has_case:
                task.pending -= 1
                task.queue.append(proposal)
                continue
            is_new = proposal.origin != "replay"
            library, repeats = self._measurer.new_library(), known[task] if is_new else frozenset()
            job = Build(task.subject, library, proposal.sketch, proposal.point, known=repeats)
            finish = functools.partial(self._finish, proposal, notes)
            self.pipeline.start(Entry(task, job, deadline, finish, skips_repeats=is_new))

    def _finish(self, proposal: Proposal, notes: dict[str, Any], entry: Entry) -> None:
        task = entry.task
        task.pending -= 1
        if entry.is_repeat and entry.digest:
            proposal.tell(task.known[entry.digest], is_repeat=True)
            task.credit(entry.digest, proposal)
        elif entry.result is None:
            task.queue.append(proposal)
        else:
            self._record(proposal, entry, self._notes(proposal, entry) | notes)

    def _notes(self, proposal: Proposal, entry: Entry) -> dict[str, Any]:
        built, timed = entry.built or Outcome(), entry.timed or Outcome()
        return {
            "kernel": entry.task.kernel.name,
            "weight": entry.task.kernel.weight,
            "flops": entry.task.flops,
            "origin": proposal.origin,
            "sketch": proposal.sketch.name,
            "point": proposal.point,
            "program": entry.digest,
            "threads": self._measurer.threads,
            **({"key": self._measurer.fleet.tracker.key} if self._measurer.fleet else {}),
            "vector_math": entry.task.subject.vector_math,
            "build_s": round(built.wall_s, 4),
            "check_s": round(timed.check_s, 4),
            "timing_s": round(max(0, timed.wall_s - timed.check_s), 4),
            **proposal.notes,
        }

    def _record(self, proposal: Proposal, entry: Entry, notes: dict[str, Any]) -> None:
        task, scheduled, result = entry.task, entry.scheduled, (entry.result or Outcome()).value
        has_failed = isinstance(result, Failure)
        if has_failed:
            notes["reason"] = str(result)
        else:
            drift = entry.rival.drift(result[1]) if entry.rival else 1.0
            notes["steady_s"] = fmean(result[0]) / drift
        trace, info = (scheduled.trace, scheduled.args_info) if scheduled else (None, None)
        trial = Trial(trace, () if has_failed else tuple(result[0]), task.target, info, notes)
        self._database.append(task.number, trial)
        self.count += 1
        task.trials += 1
        task.stale += 1
        running_s = (notes["check_s"] + notes["timing_s"]) / self._measurer.devices
        task.trial_s += (notes["build_s"] / self._measurer.builders + running_s - task.trial_s) / 3

        scaled: list[float] = []
        if has_failed:
            task.failed += 1
            self.failures[notes["reason"]] += 1
        else:
            candidate = Candidate(trial, is_ours=True, scaled=result[0])
            candidate.made = proposal.sketch, proposal.point
            task.candidates.append(candidate)
            task.judge(candidate, entry.job.library, entry.rival, result)
            if proposal.origin == "default":
                task.default = candidate
            scaled = candidate.scaled
        if (number := notes.get("round")) is not None:
            task.rounds[number] = task.best.cost if task.best else None
        if entry.digest:
            task.known[entry.digest] = scaled
        proposal.tell(scaled)
        self.pipeline.prune(task)

    def revive(self, stored: Sequence[tuple[Task, Candidate]], deadline: float) -> list[str]:
        """Build, check and time stored records, which costs no trial. Return what went wrong."""
        problems: list[str] = []

        def finish(candidate: Candidate, entry: Entry) -> None:
            task, result = entry.task, entry.result
            if result is not None and isinstance(result.value, Failure):
                place = f"{candidate.trial.file}:{candidate.trial.line}"
                problems.append(
                    f"the record of {task.kernel.name} at {place} fails: {result.value}"
                )
                task.candidates.remove(candidate)
            elif result is not None:
                scaled = candidate.scaled
                task.judge(candidate, entry.job.library, entry.rival, result.value)
                if entry.rival is None and candidate.is_ours:
                    candidate.scale(scaled)  # the scale that its earlier rivals were told in

        self._make_references([task for task, _ in stored], deadline)
        for task, candidate in stored:
            if task.has_case:
                job = Build(task.subject, self._measurer.new_library(), trace=candidate.trace)
                end = functools.partial(finish, candidate)
                self.pipeline.start(Entry(task, job, deadline, end))
        self.pipeline.drain()
        return problems
