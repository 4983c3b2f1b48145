"""Picks each kernel's winner, and makes the stored times agree with that choice.

The search takes many short measurements, so its best may only be the luckiest. The finalists and
the default therefore race at the end, inside their model if they have one, and the default wins
unless it is clearly beaten. The tuned model is then compared with the default one on fresh samples,
and any kernel that proves slower there reverts to its default.

Readers of the database, such as stock TVM, pick the lowest stored mean. So for a kernel that is
timed alone, any record with a lower stored time than the winner's races it in a further *heat*.
"""

import time
from dataclasses import replace
from statistics import fmean

from tunebook._measure.jobs import Failure, Race
from tunebook._measure.measurer import Measurer
from tunebook._records.notes import IN_MODEL, ModelTimes
from tunebook._tuning.leaderboard import FINALISTS, Candidate
from tunebook._tuning.loop import Loop
from tunebook._tuning.measurements import Request
from tunebook._tuning.model_races import Comparison, ModelRaces
from tunebook._tuning.task import Task
from tunebook._units import counted

# The samples per finalist, the fewest samples that decide a race, and the most races per kernel.
_SAMPLES, _FEWEST_SAMPLES, _HEATS = 15, 4, 4
# The seconds that transfers and round trips add to one race on a remote device.
_REMOTE_S = 1.0
# The share of the time left that the races in models may take. The comparisons need the rest.
_RACING = 0.6

_Entrants = dict[Task, list[Candidate]]


class Finals:
    """The finals of some tasks. Without ``models``, each kernel is timed alone."""

    def __init__(
        self, tasks: list[Task], measurer: Measurer, loop: Loop, models: ModelRaces | None = None
    ) -> None:
        self._tasks, self._measurer, self._loop, self._models = tasks, measurer, loop, models
        self.warnings: list[str] = []
        #: The times of the whole models, from the latest finals.
        self.model_times: list[ModelTimes] = []
        #: The tasks whose winners have been timed inside a model.
        self.in_model: set[Task] = set()

    def expected_s(self) -> float:
        """Estimate how long the finals will take, so that the search can stop in time."""
        models = self._models
        inside = {t for number in models.numbers for t in models.tasks_of(number)} if models else ()
        timing = self._measurer.timing
        bests = (task.leaderboard.best for task in self._tasks if task not in inside)
        samples = (timing.min_repeat_ms / 1e3 + (1 + timing.number) * b.cost for b in bests if b)
        races = [1.5 * FINALISTS * _SAMPLES * seconds for seconds in samples]
        if self._measurer.is_remote:
            races = [seconds + _REMOTE_S for seconds in races]
        alone_s = max([*races, sum(races) / self._measurer.devices])
        return 0.1 + alone_s + (models.expected_s() if models else 0)

    def run(self, deadline: float) -> None:
        tasks = [task for task in self._tasks if task.leaderboard.best]
        entrants = self._built({task: task.leaderboard.finalists() for task in tasks}, deadline)
        settled = self._race_in_models(self._models, entrants, deadline) if self._models else set()
        settled |= self._race_alone({t: entrants[t] for t in tasks if t not in settled}, deadline)
        if self._models:
            unraced = [task for task in tasks if task in self._models.tasks - settled]
            if dropped := sum(task.leaderboard.keep_what_is_proven() for task in unraced):
                self.warnings.append(
                    f"the new schedules of {counted(dropped, 'kernel')} had no finals, and are "
                    "not used; tune again to race them"
                )
            self._compare(self._models, deadline)
        for task in tasks:
            task.leaderboard.crown()
            self._warn_of_foreign_leader(task)

    def _built(self, entrants: _Entrants, deadline: float) -> _Entrants:
        """Build the entrants that have no library, and drop any whose build fails."""
        unbuilt = ((task, c) for task, own in entrants.items() for c in own if not c.library)
        self._loop.run_all([Request(task, stored, deadline) for task, stored in unbuilt])
        return {task: [c for c in own if c.library] for task, own in entrants.items()}

    def _race_in_models(
        self, models: ModelRaces, entrants: _Entrants, deadline: float
    ) -> set[Task]:
        """Return the tasks that have been settled."""
        settled, numbers = set[Task](), list(models.numbers)
        for place, number in enumerate(numbers):
            own = {task: entrants[task] for task in models.tasks_of(number) if task in entrants}
            for task in settled & own.keys():
                own[task] = [c for c in own[task] if c is task.leaderboard.best]
            if all(len(rivals) == 1 for rivals in own.values()):
                continue
            now = time.monotonic()
            due = now + _RACING * (deadline - now) / (len(numbers) - place)
            for task, samples in models.race(number, own, due).items():
                # A kernel in a branch that was not taken has no samples.
                if task not in settled and min(map(len, samples)) >= _FEWEST_SAMPLES:
                    task.leaderboard.settle(own[task], samples, IN_MODEL)
                    settled.add(task)
        self.in_model |= settled
        return settled

    def _race_alone(self, entrants: _Entrants, deadline: float) -> set[Task]:
        """Return the tasks that have been settled."""
        timing, settled = replace(self._measurer.timing, repeat=_SAMPLES), set[Task]()
        for _ in range(_HEATS):
            races = {}
            for task, own in entrants.items():
                if len(own) > 1:
                    job = Race(task.subject, tuple(str(c.library) for c in own), timing, False)
                    races[task] = self._measurer.race(job, deadline)
            for task, race in races.items():
                outcome = race.result()
                if outcome and isinstance(outcome.value, Failure):
                    self.warnings.append(f"the finals of {task.name} failed: {outcome.value}")
                elif outcome and min(map(len, outcome.value)) >= _FEWEST_SAMPLES:
                    task.leaderboard.settle(entrants[task], outcome.value)
                    settled.add(task)
            alone = (t for t in entrants if not (self._models and t in self._models.tasks))
            entrants = {task: task.leaderboard.undercutting() for task in alone}
            if all(len(own) == 1 for own in entrants.values()) or time.monotonic() > deadline:
                break
            entrants = self._built(entrants, deadline)
        return settled

    def _compare(self, models: ModelRaces, deadline: float) -> None:
        """Compare each model with its default, and revert the winners that prove slower."""
        found: dict[int, Comparison] = {}
        for is_first in (True, False):
            for number in list(models.numbers):
                is_due = number not in found or not found[number].is_current
                if is_due and (comparison := models.compare(number, deadline)):
                    found[number] = comparison
            has_time = time.monotonic() + models.comparison_s() < deadline
            # The first pass reverts each kernel that is slower, if there is time to compare again.
            # A model's time is noisier, so only a clear loss there reverts all kernels.
            losers = {
                task
                for comparison in found.values()
                for task, (_, ratio) in comparison.bests.items()
                if (ratio > 1 if is_first and has_time else comparison.is_loss)
            }
            for task in losers:
                task.leaderboard.fall_back()
            if not (found and has_time):
                break
        self.model_times = []
        for comparison in found.values():
            boards = {task.name: task.leaderboard for task in comparison.bests}
            if all(board.best is board.default for board in boards.values()):
                times = comparison.by_default()
            elif comparison.is_current:
                times = comparison.times
            else:
                continue  # a kernel that it shares with another model was reverted since
            self.model_times.append(times)
            self.in_model |= comparison.bests.keys()
            for kernel in times.kernels:
                if kernel.name in boards:
                    boards[kernel.name].report(kernel.tuned_s, kernel.default_s)

    def _warn_of_foreign_leader(self, task: Task) -> None:
        board = task.leaderboard
        assert board.best is not None
        for other in board.candidates:
            is_rival = not other.is_ours and other.record.target == task.target
            if is_rival and fmean(other.times) < fmean(board.best.times):
                found = (
                    "is no faster than" if other.was_timed_in_this_run else "was not timed beside"
                )
                reader = "stock TVM" if task in self.in_model else "compiling"
                self.warnings.append(
                    f"another tool's record of {task.name} {found} the best found here, but is "
                    f"stored with a lower time, so {reader} will pick it"
                )
