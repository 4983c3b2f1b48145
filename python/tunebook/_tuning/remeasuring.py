"""Takes a replay's records through the same trials and finals as a tuning run's candidates."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

from tunebook._compiler.prepared import Prepared
from tunebook._dispatch.history import History
from tunebook._measure.measurer import Measurer
from tunebook._tuning.finals import Finals
from tunebook._tuning.reruns import Rerun, Reruns
from tunebook._tuning.settings import Settings
from tunebook._tuning.task import Task
from tunebook._tuning.trials import Trials

#: A kernel's name, and the new mean time of each record; None for a failure.
Results = tuple[str, list[tuple[Rerun, float | None]]]


class Remeasuring:
    def __init__(
        self,
        reruns: Reruns,
        settings: Settings,
        measurer: Measurer,
        progress: Callable[[int, int], object] | None,
    ) -> None:
        self._reruns, self._settings, self._measurer = reruns, settings, measurer
        self._history = History(settings.db, must_exist=False)
        self._history.database.check_writable()
        self._progress, self._stored = progress, 0
        self._total = sum(len(own) for _, _, own in reruns.kernels)
        self.trials = Trials(measurer, self._history.database)
        self.warnings: list[str] = []

    def run(self) -> Iterator[Results]:
        """Take as many kernels at a time as there are devices, since each starts on one alone."""
        waiting, measurer = deque(self._reruns.kernels), self._measurer
        while waiting:
            group = {}
            for _ in range(min(len(waiting), measurer.devices)):
                kernel, vector_math, own = waiting.popleft()
                prepared = Prepared([], [kernel], measurer.target, vector_math)
                group[Task(kernel, prepared, self._history, self._settings, measurer)] = own
            try:
                self._measure(group)
            finally:
                self._history.database.retime([c for task in group for c in task.retimings()])
            for task, own in group.items():
                times = self._times(task)
                results = [(rerun, times[rerun.name]) for rerun in own if rerun.name in times]
                if task.note:
                    self._reruns.skipped[f"where {task.note}"] += len(own) - len(results)
                for path in (task.subject.reference, *(str(c.library) for c in task.built)):
                    Path(path).unlink(missing_ok=True)
                yield task.kernel.name, results

    def _measure(self, group: dict[Task, list[Rerun]]) -> None:
        trials, left = self.trials, []
        for task, own in group.items():
            times = self._times(task)
            missing = [rerun for rerun in own if rerun.name not in times]
            left += [(place, task, rerun.proposal) for place, rerun in enumerate(missing)]
            self._stored += len(own) - len(missing)
        left.sort(key=lambda entry: entry[0])
        tasks = list(dict.fromkeys(task for _, task, _ in left))
        self.warnings += trials.revive([(t, c) for t in tasks for c in t.to_revive], math.inf)
        while left or len(trials.pipeline):
            room = trials.pipeline.room
            trials.start([(task, proposal) for _, task, proposal in left[:room]], math.inf, {})
            del left[:room]
            trials.pipeline.advance(waits=True)
            if self._progress:
                self._progress(self._stored + trials.count, self._total)
        finals = Finals(
            tasks, Prepared([], [], self._measurer.target, False), self._measurer, trials
        )
        finals.run(math.inf)
        self.warnings += finals.warnings

    def _times(self, task: Task) -> dict[str, float | None]:
        """Return the new mean time of each record that has been replayed on this target."""
        return {
            str(trial.notes["replayed"]): fmean(trial.run_secs) if trial.run_secs else None
            for trial in self._history.database.trials(task.number)
            if trial.target == task.target and trial.notes and "replayed" in trial.notes
        }
