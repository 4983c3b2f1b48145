"""Settles each kernel's winner, and makes the stored times agree with that choice.

Search picks by many short measurements, and the luckiest of those is not the best. So the finalists
and the default are timed against one another at the end, inside their model if they have one.
Whoever reads the database takes the lowest stored mean, and so any record that is still stored
below the winner has to race it too, in a further heat.
"""

import time
from dataclasses import replace
from statistics import fmean

from tunebook._compiler.pipeline import has_main
from tunebook._compiler.prepared import Prepared
from tunebook._measure.jobs import Failure, Race, RaceInModel
from tunebook._measure.measurer import Measurer
from tunebook._schedules.backends import backend_of
from tunebook._tuning.leaderboard import FINALISTS, Candidate
from tunebook._tuning.loop import Loop
from tunebook._tuning.measurements import Request
from tunebook._tuning.task import Task

# The samples of each finalist, the fewest that can decide a race, and the most races of a kernel.
_SAMPLES, _FEWEST_SAMPLES, _HEATS = 15, 3, 4
# For the transfers and round trips of one race on a remote device.
_REMOTE_S = 1.0

_Entrants = dict[Task, list[Candidate]]
_Samples = dict[Task, list[list[float]]]


class Finals:
    """The finals of some tasks. Without ``prepared``, each kernel is timed alone."""

    def __init__(
        self, tasks: list[Task], measurer: Measurer, loop: Loop, prepared: Prepared | None = None
    ) -> None:
        self._tasks, self._measurer, self._loop, self._prepared = tasks, measurer, loop, prepared
        self.warnings: list[str] = []
        #: The models that finalists can be timed in, by number, with their files once written.
        self._models: dict[int, str | None] = {}
        # A model is raced by catching its calls from Python, which only this machine's CPU allows.
        if prepared and not measurer.is_remote and backend_of(measurer.target).runs_on_host:
            self._models = {n: None for n, m in enumerate(prepared.models) if has_main(m.mod)}

    def expected_s(self) -> float:
        """Estimate how long the finals will take, so that the search can stop in time."""
        if self._models:
            building_s = 0 if any(self._models.values()) else self._building_s()
            return building_s + 2 * FINALISTS * _SAMPLES * self._model_s()
        timing, bests = self._measurer.timing, (task.leaderboard.best for task in self._tasks)
        samples = (timing.min_repeat_ms / 1e3 + (1 + timing.number) * b.cost for b in bests if b)
        races = [1.5 * FINALISTS * _SAMPLES * seconds for seconds in samples]
        if self._measurer.is_remote:
            races = [seconds + _REMOTE_S for seconds in races]
        return 0.1 + max([*races, sum(races) / self._measurer.devices])

    def _model_s(self) -> float:
        """Estimate one run of the models, with what it costs to catch each call."""
        bests = ((task.kernel.weight, task.leaderboard.best) for task in self._tasks)
        return sum(weight * (best.cost + 1e-4) for weight, best in bests if best)

    def _building_s(self) -> float:
        """A model to race in has empty kernels for those that we tune, and real ones besides."""
        assert self._prepared is not None
        return 1.5 + 0.2 * len(self._prepared.kernels) - 0.16 * len(self._tasks)

    def run(self, deadline: float) -> None:
        entrants = {t: t.leaderboard.finalists() for t in self._tasks if t.leaderboard.best}
        for heat in range(_HEATS):
            if all(len(own) == 1 for own in entrants.values()) or time.monotonic() > deadline:
                break
            unbuilt = ((task, c) for task, own in entrants.items() for c in own if not c.library)
            self._loop.run_all([Request(task, stored, deadline) for task, stored in unbuilt])
            entrants = {task: [c for c in own if c.library] for task, own in entrants.items()}
            for task, samples in self._race(entrants, deadline).items():
                if heat == 0 or len(entrants[task]) > 1:
                    task.leaderboard.settle(entrants[task], samples)
            entrants = {task: task.leaderboard.undercutting() for task in entrants}
        for task in entrants:
            self._warn_of_foreign_leader(task)

    def _race(self, entrants: _Entrants, deadline: float) -> _Samples:
        libraries = {task: tuple(str(c.library) for c in own) for task, own in entrants.items()}
        results: _Samples = {}
        for number in list(self._models):
            own = {task: libraries[task] for task in entrants if number in task.kernel.functions}
            if any(len(paths) > 1 for task, paths in own.items() if task not in results):
                results = self._race_in_model(number, own, deadline) | results
        timing = replace(self._measurer.timing, repeat=_SAMPLES)
        races = {
            task: self._measurer.race(Race(task.subject, paths, timing, False), deadline)
            for task, paths in libraries.items()
            if task not in results and len(paths) > 1
        }
        for task, race in races.items():
            outcome = race.result()
            if outcome and isinstance(outcome.value, Failure):
                self.warnings.append(f"the finals of {task.name} failed: {outcome.value}")
            elif outcome:
                results[task] = outcome.value
        return {task: own for task, own in results.items() if min(map(len, own)) >= _FEWEST_SAMPLES}

    def _race_in_model(
        self, number: int, libraries: dict[Task, tuple[str, ...]], deadline: float
    ) -> _Samples:
        assert self._prepared is not None
        if (path := self._models[number]) is None:
            if time.monotonic() + self._building_s() > deadline:
                return self._leave_model(number, "too little time was left")
            path = self._models[number] = self._measurer.save_model(self._prepared, number)
        by_name = {task.name: paths for task, paths in libraries.items()}
        job = RaceInModel(path, by_name, _SAMPLES, deadline)
        outcome = self._measurer.race_in_model(job, self._model_s())
        if outcome is None:
            return self._leave_model(number, "the time ran out")
        if isinstance(outcome.value, Failure):
            return self._leave_model(number, str(outcome.value))
        samples = {task: outcome.value[task.name] for task in libraries}
        # A kernel in a branch that was not taken has no samples.
        return {task: own for task, own in samples.items() if own[0]}

    def _leave_model(self, number: int, cause: str) -> _Samples:
        del self._models[number]
        self.warnings.append(f"the winners were not timed inside the model: {cause}")
        return {}

    def _warn_of_foreign_leader(self, task: Task) -> None:
        board = task.leaderboard
        assert board.best is not None
        for other in board.candidates:
            is_rival = not other.is_ours and other.record.target == task.target
            if is_rival and fmean(other.times) < fmean(board.best.times):
                found = (
                    "is no faster than" if other.was_timed_in_this_run else "was not timed beside"
                )
                self.warnings.append(
                    f"another tool's record of {task.name} {found} the best found here, but is "
                    "stored with a lower time, so compiling will pick it"
                )
