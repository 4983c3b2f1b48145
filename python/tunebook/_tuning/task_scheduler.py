"""Shares the trials among the kernels, round by round, as ``search.Scheduler`` picks them."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from tunebook._tuning.sketch_search import Proposal
from tunebook._tuning.task import Task
from tunebook.search import Scheduler, TaskHistory

# Short rounds let the scheduler react within a run of a minute or two.
_ROUND_TRIALS, _PUBLISHED_ROUND_TRIALS = 6, 64
# Once retired kernels hold this share of the time, a run that must go on is better spent on them.
_MOSTLY_RETIRED = 0.9

Batch = list[tuple[Task, Proposal]]


class TaskScheduler:
    """Turns a rule's picks into batches of proposals.

    ``warm_start`` is called with each task whose round begins.
    """

    def __init__(
        self,
        tasks: list[Task],
        rule: Scheduler,
        batch_size: int,
        warm_start: Callable[[Task], None],
    ) -> None:
        self._tasks, self._warm_start = {task.name: task for task in tasks}, warm_start
        usual = max(_ROUND_TRIALS, batch_size)
        self._round_trials = rule.round_trials or (
            _PUBLISHED_ROUND_TRIALS if rule.rule == "published" else usual
        )
        self._rule = replace(rule, round_trials=self._round_trials)
        #: Counts from 1, and goes on from the database's last round.
        self.round = max((number for task in tasks for number in task.tally.rounds), default=0)
        self._has_begun = False
        #: The trials that each task of this round has yet to get.
        self._owed: Counter[Task] = Counter()

    def ask(self, size: int) -> Batch:
        """Return up to ``size`` proposals of one round, or none until pending ones are told."""
        # Defaults come first, heaviest first: they show each kernel's share of the time.
        untimed = [t for t in self._tasks.values() if t.is_open and not t.has_tried_default]
        untimed.sort(key=lambda task: -task.flops * task.kernel.weight)
        batch = [(task, task.ask_default()) for task in untimed[:size]]
        if batch and not self._has_begun:
            self.round, self._has_begun = self.round + 1, True
            if len(self._tasks) == 1:  # a lone kernel has no share to wait for
                self._owed[untimed[0]] = self._round_trials - 1
                self._warm_start(untimed[0])
        self._fill(batch, size)
        while not batch and self._begin_round():
            self._fill(batch, size)
            if not batch and any(task.search.pending for task in self._tasks.values()):
                self.round -= 1  # the picked kernels wait for results, so no round has begun
                break
        return batch

    def _fill(self, batch: Batch, size: int) -> None:
        waiting = set()
        while len(batch) < size:
            ready = [task for task, owed in self._owed.items() if owed > 0 and task not in waiting]
            if not ready:
                return
            task = max(ready, key=self._owed.__getitem__)
            if task.is_open and (proposal := task.ask()):
                batch.append((task, proposal))
                self._owed[task] -= 1
            else:
                waiting.add(task)

    def _begin_round(self) -> bool:
        histories = {name: self._history(task) for name, task in self._tasks.items()}
        self._recall_retired([history for history in histories.values() if history.is_open])
        models: dict[int, list[TaskHistory]] = defaultdict(list)
        for name, task in self._tasks.items():
            for number, calls in task.kernel.calls.items():
                models[number].append(replace(histories[name], weight=calls))
        picks = self._rule.plan(*models.values())
        self._owed = Counter({self._tasks[pick.name]: self._round_trials for pick in picks})
        for task in self._owed:
            self._warm_start(task)
        self.round, self._has_begun = self.round + 1, True
        return bool(picks)

    def _recall_retired(self, histories: list[TaskHistory]) -> None:
        """Double the rule's patience until the kernels that it has not retired are worth tuning."""

        def time(history: TaskHistory) -> float:
            best = self._tasks[history.name].leaderboard.best
            return history.weight * best.cost if best else 0.0

        while retired := list(filter(self._rule.is_retired, histories)):
            share = sum(map(time, retired)) / (sum(map(time, histories)) or 1)
            if share < _MOSTLY_RETIRED and len(retired) < len(histories):
                return
            self._rule = replace(self._rule, patience=2 * self._rule.patience)

    def _history(self, task: Task) -> TaskHistory:
        tally = task.tally
        return TaskHistory(
            name=task.name,
            history=[tally.rounds[number] for number in sorted(tally.rounds)],
            weight=task.kernel.weight,
            trials=tally.trials,
            trial_s=tally.trial_s,
            waited=self.round - max(tally.rounds, default=0),
            is_open=task.is_open,
        )
