"""Settles each kernel's winner, and makes the stored times agree with that choice.

Search picks by many short measurements, and the luckiest of those is not the best. So the finalists
and the default are timed against one another at the end, inside their model if they have one.
Whoever reads the database takes the lowest stored mean, and so any record that is still stored
below the winner has to race it too.
"""

import time
from dataclasses import replace
from statistics import fmean

from tunebook._compiler.pipeline import has_main
from tunebook._compiler.prepared import Prepared
from tunebook._errors import TunebookError
from tunebook._measure.in_model import ModelTimer
from tunebook._measure.jobs import Failure, Race
from tunebook._measure.measurer import Measurer
from tunebook._schedules.backends import backend_of
from tunebook._tuning.candidates import Candidate
from tunebook._tuning.task import Task
from tunebook._tuning.trials import Trials

_FINALISTS, _ROUNDS, _FEWEST_ROUNDS, _HEATS = 5, 15, 3, 4
# For the transfers and round trips of one race on a remote device.
_REMOTE_S = 1.0

Field = dict[Task, list[Candidate]]


class Finals:
    def __init__(
        self, tasks: list[Task], prepared: Prepared, measurer: Measurer, trials: Trials
    ) -> None:
        self._tasks = tasks
        self._prepared, self._measurer, self._trials = prepared, measurer, trials
        self._timers: dict[tuple[int, tuple[str, ...]], ModelTimer | None] = {}
        self.warnings: list[str] = []
        # A model is raced by catching its calls from Python, which only this machine's CPU allows.
        runs_here = measurer.fleet is None and backend_of(measurer.target).runs_on_host
        self._models = prepared.models if runs_here else []

    def expected_s(self) -> float:
        """Estimate how long the finals will take, so that the search can stop in time."""
        costs = [(task.kernel.weight, task.best.cost) for task in self._tasks if task.best]
        if any(has_main(model.mod) for model in self._models):
            model_s = sum(weight * (cost + 1e-4) for weight, cost in costs)
            return self._building_s() * (not self._timers) + 2 * _FINALISTS * _ROUNDS * model_s
        timing = self._measurer.timing
        samples = (timing.min_repeat_ms / 1e3 + (1 + timing.number) * cost for _, cost in costs)
        races = [1.5 * _FINALISTS * _ROUNDS * seconds for seconds in samples]
        if self._measurer.fleet:
            races = [seconds + _REMOTE_S for seconds in races]
        return 0.1 + max([*races, sum(races) / self._measurer.devices])

    def _building_s(self) -> float:
        """A model to race in has empty kernels for those that we tune, and real ones besides."""
        return 0.5 + 0.2 * len(self._prepared.kernels) - 0.16 * len(self._tasks)

    def run(self, deadline: float) -> None:
        field = {task: _finalists(task) for task in self._tasks if task.best}
        for heat in range(_HEATS):
            if all(len(rivals) == 1 for rivals in field.values()) or time.monotonic() > deadline:
                break
            unbuilt = [(task, c) for task in field for c in field[task] if c.library is None]
            winners = {task: task.best for task in field}
            self.warnings += self._trials.revive(unbuilt, deadline)
            for task, rivals in field.items():
                task.best = winners[task]
                field[task] = [candidate for candidate in rivals if candidate.library]
            for task, samples in self._race(field, deadline).items():
                if heat == 0 or len(field[task]) > 1:
                    _settle(task, field[task], samples)
            field = {task: _undercutting(task) for task in field}
        for task in field:
            self._warn_of_foreign_leader(task)

    def _race(self, field: Field, deadline: float) -> dict[Task, list[list[float]]]:
        libraries = {task: tuple(str(c.library) for c in field[task]) for task in field}
        results: dict[Task, list[list[float]]] = {}
        for number in range(len(self._models)):
            tasks = {t.kernel.name: t for t in field if number in t.kernel.functions}
            if any(len(field[task]) > 1 for task in tasks.values() if task not in results) and (
                timer := self._timer(number, tuple(tasks), deadline)
            ):
                entered = {name: libraries[task] for name, task in tasks.items()}
                samples = timer.race(entered, _ROUNDS, self._measurer.threads, deadline)
                results = {tasks[name]: own for name, own in samples.items() if own[0]} | results
        timing = replace(self._measurer.timing, repeat=_ROUNDS)
        races = {
            task: self._measurer.race(Race(task.subject, libraries[task], timing, False), deadline)
            for task in field
            if task not in results and len(field[task]) > 1
        }
        for task, race in races.items():
            if (outcome := race.result()) and not isinstance(outcome.value, Failure):
                results[task] = outcome.value
        return {task: own for task, own in results.items() if min(map(len, own)) >= _FEWEST_ROUNDS}

    def _timer(self, number: int, tuned: tuple[str, ...], deadline: float) -> ModelTimer | None:
        key = number, tuned
        if key not in self._timers and has_main(self._prepared.models[number].mod):
            self._timers[key] = None
            try:
                if time.monotonic() + self._building_s() > deadline:
                    raise TunebookError("too little time was left")
                self._timers[key] = ModelTimer(self._prepared, number, tuned)
            except TunebookError as error:
                self.warnings.append(f"the winners were not timed inside the model: {error}")
        return self._timers.get(key)

    def _warn_of_foreign_leader(self, task: Task) -> None:
        assert task.best is not None
        for other in task.candidates:
            is_rival = not other.is_ours and other.trial.target == task.target
            if is_rival and other is not task.best and fmean(other.times) < fmean(task.best.times):
                self.warnings.append(
                    f"another tool's record of {task.kernel.name} is slower than the best found "
                    "here, but is stored with a lower time, so compiling will pick it"
                )


def _finalists(task: Task) -> list[Candidate]:
    assert task.best is not None
    built = sorted(task.built, key=lambda c: c.cost)
    close = [candidate for candidate in built if candidate.cost < 1.15 * task.best.cost]
    default = [task.default] if task.default in task.candidates else []
    return list(dict.fromkeys([task.best, *filter(None, default), *close]))[:_FINALISTS]


def _undercutting(task: Task) -> list[Candidate]:
    """Return the winner, and the records of ours that a reader would prefer to it."""
    best = task.best
    assert best is not None
    ours = (c for c in task.candidates if c.is_ours and c is not best)
    lower = [candidate for candidate in ours if fmean(candidate.times) <= fmean(best.times)]
    return [best, *sorted(lower, key=lambda candidate: fmean(candidate.times))[: 2 * _FINALISTS]]


def _settle(task: Task, rivals: list[Candidate], samples: list[list[float]]) -> None:
    # Disturbances only ever add time, so the slowest third of the samples is left out.
    kept = [sorted(own)[: max(2, len(own) * 2 // 3)] for own in samples]
    winner = rivals[min(range(len(rivals)), key=lambda place: fmean(kept[place]))]
    # Reported times stay on the scale of the first race, whose winner is in every later one.
    earlier = task.final_s.get(rivals[0])
    scale = 1 if earlier is None else earlier / fmean(kept[0])
    for candidate, times in zip(rivals, kept, strict=True):
        task.final_s[candidate] = fmean(times) * scale
        if candidate is winner:
            candidate.keep_if_lower(times)
        elif candidate.is_ours:
            candidate.times = times
    task.best = winner
