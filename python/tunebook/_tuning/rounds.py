"""Turns the scheduler's picks into batches of candidates."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from tunebook._tuning.lanes import Proposal
from tunebook._tuning.task import Task
from tunebook.search import Scheduler, TaskHistory

# Short rounds let the scheduler react within a run of a minute or two.
_ROUND_TRIALS, _PUBLISHED_ROUND_TRIALS = 6, 64
# Once retired kernels hold this share of the time, a run that must go on is better spent on them.
_MOSTLY_RETIRED = 0.9

Batch = list[tuple[Task, Proposal]]


class Rounds:
    def __init__(
        self, tasks: list[Task], scheduler: Scheduler, batch_size: int, warm: Callable[[Task], None]
    ) -> None:
        self._warm = warm
        self._tasks = {task.kernel.name: task for task in tasks}
        usual = max(_ROUND_TRIALS, batch_size)
        self._round_trials = scheduler.round_trials or (
            _PUBLISHED_ROUND_TRIALS if scheduler.rule == "published" else usual
        )
        self._scheduler = replace(scheduler, round_trials=self._round_trials)
        #: Counts from 1, and goes on from the database's last round.
        self.number = max((number for task in tasks for number in task.rounds), default=0)
        self._has_begun = False
        self._owed: Counter[Task] = Counter()

    def next_batch(self, size: int) -> Batch:
        """Return up to ``size`` candidates of one round, or none until pending ones are in."""
        # Defaults come first, heaviest first: they show each kernel's share of the time.
        untimed = [t for t in self._tasks.values() if t.is_open and not t.has_tried_default]
        untimed.sort(key=lambda task: -task.flops * task.kernel.weight)
        batch = [(task, task.propose_default()) for task in untimed[:size]]
        if batch and not self._has_begun:
            self.number, self._has_begun = self.number + 1, True
            if len(self._tasks) == 1:  # there is no share to wait for
                self._owed[untimed[0]] = self._round_trials - 1
                self._warm(untimed[0])
        self._fill(batch, size)
        while not batch and self._begin_round():
            self._fill(batch, size)
            if not batch and any(task.pending for task in self._tasks.values()):
                self.number -= 1  # the picked kernels wait for results, so no round has begun
                break
        return batch

    def _fill(self, batch: Batch, size: int) -> None:
        waiting = set()
        while len(batch) < size and (ready := [t for t in +self._owed if t not in waiting]):
            task = max(ready, key=self._owed.__getitem__)
            if task.is_open and (proposal := task.propose()):
                batch.append((task, proposal))
                self._owed[task] -= 1
            elif task.is_open and task.pending:
                waiting.add(task)
            else:
                task.is_used_up = True
                del self._owed[task]

    def _begin_round(self) -> bool:
        histories = {name: self._history(task) for name, task in self._tasks.items()}
        self._recall_retired([history for history in histories.values() if history.is_open])
        models: dict[int, list[TaskHistory]] = defaultdict(list)
        for name, task in self._tasks.items():
            for number, calls in task.kernel.calls.items():
                models[number].append(replace(histories[name], weight=calls))
        picks = self._scheduler.plan(*models.values())
        self._owed = Counter({self._tasks[pick.name]: self._round_trials for pick in picks})
        for task in self._owed:
            self._warm(task)
        self.number, self._has_begun = self.number + 1, True
        return bool(picks)

    def _recall_retired(self, histories: list[TaskHistory]) -> None:
        def time(history: TaskHistory) -> float:
            best = self._tasks[history.name].best
            return history.weight * best.cost if best else 0.0

        while retired := list(filter(self._scheduler.is_retired, histories)):
            share = sum(map(time, retired)) / (sum(map(time, histories)) or 1)
            if share < _MOSTLY_RETIRED and len(retired) < len(histories):
                return
            self._scheduler = replace(self._scheduler, patience=2 * self._scheduler.patience)

    def _history(self, task: Task) -> TaskHistory:
        return TaskHistory(
            name=task.kernel.name,
            history=[task.rounds[number] for number in sorted(task.rounds)],
            weight=task.kernel.weight,
            trials=task.trials,
            trial_s=task.trial_s,
            waited=self.number - max(task.rounds, default=0),
            is_open=task.is_open,
        )
