"""Takes a replay's records through the same loop and finals as a tuning run's candidates."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

from tunebook._compiler.prepared import Prepared
from tunebook._dispatch.history import History
from tunebook._measure.measurer import Measurer
from tunebook._tuning.finals import Finals
from tunebook._tuning.loop import Loop
from tunebook._tuning.measurements import Request
from tunebook._tuning.replay_plan import PlannedRecord, ReplayPlan
from tunebook._tuning.settings import Settings
from tunebook._tuning.task import Task

#: Each record of a kernel with its new mean time, which is None for a failure.
NewTimes = list[tuple[PlannedRecord, float | None]]


class Replay:
    """Measures the records of a plan that the new database does not have yet."""

    def __init__(
        self,
        plan: ReplayPlan,
        settings: Settings,
        measurer: Measurer,
        progress: Callable[[int, int], object] | None,
    ) -> None:
        self._plan, self._settings, self._measurer = plan, settings, measurer
        self._history = History(settings.db, must_exist=False)
        self._history.database.check_writable()
        self._progress, self._stored_before = progress, 0
        self._total = sum(len(planned.records) for planned in plan.kernels)
        self.loop = Loop(measurer, self._history.database)
        #: Records of the plan that got no result, for each reason.
        self.skipped: Counter[str] = Counter()
        self.warnings: list[str] = []

    def run(self) -> Iterator[tuple[str, NewTimes]]:
        """Yield each kernel's name and times.

        A kernel's first candidate occupies only one device, so one kernel per device runs at once.
        """
        waiting, measurer = self._plan.kernels, self._measurer
        while waiting:
            group, count = {}, measurer.devices
            for kernel, vector_math, records in waiting[:count]:
                prepared = Prepared([], [kernel], measurer.target, vector_math)
                group[Task(kernel, prepared, self._history, self._settings, measurer)] = records
            waiting = waiting[count:]
            try:
                self._measure(group)
            finally:
                self._history.database.retime([new for t in group for new in t.take_new_times()])
            for task, records in group.items():
                times = self._new_times(task)
                results = [(r, times[r.name]) for r in records if r.name in times]
                if len(results) < len(records):
                    lost = "whose device was lost; run this again to measure them"
                    cause = f"where {task.obstacle}" if task.obstacle else lost
                    self.skipped[cause] += len(records) - len(results)
                Path(task.subject.reference).unlink(missing_ok=True)
                task.leaderboard.delete_libraries()
                yield task.name, results

    def _measure(self, group: dict[Task, list[PlannedRecord]]) -> None:
        turns = []
        for task, records in group.items():
            times = self._new_times(task)
            missing = [record for record in records if record.name not in times]
            turns += [(at, Request(task, r.proposal, math.inf)) for at, r in enumerate(missing)]
            self._stored_before += len(records) - len(missing)
        # Interleave the kernels, so that all devices are busy from the start.
        requests = [request for _, request in sorted(turns, key=lambda turn: turn[0])]
        tasks = list(dict.fromkeys(request.task for request in requests))
        self.loop.run_all([Request(t, c, math.inf) for t in tasks for c in t.earlier_leaders])
        self.loop.run_all(requests, self._report)
        finals = Finals(tasks, self._measurer, self.loop)
        finals.run(math.inf)
        self.warnings += finals.warnings

    def _report(self) -> None:
        if self._progress:
            self._progress(self._stored_before + self.loop.trials, self._total)

    def _new_times(self, task: Task) -> dict[str, float | None]:
        """Return the new mean time of each record that has been replayed on this target."""
        return {
            trial.notes.replayed: fmean(trial.run_secs) if trial.run_secs else None
            for trial in self._history.database.unparsed_trials(task.number)
            if trial.target == task.target and trial.notes and trial.notes.replayed
        }
