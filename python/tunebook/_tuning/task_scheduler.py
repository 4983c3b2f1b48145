"""Shares the trials among the kernels, round by round, as ``search.Scheduler`` picks them."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace

from tunebook._tuning.sketch_search import Proposal
from tunebook._tuning.task import Task
from tunebook.search import Scheduler, TaskHistory
from tunebook.search._scheduler import Pick, is_retired, stake

# Short rounds let the scheduler react within a run of a minute or two.
_ROUND_TRIALS, _PUBLISHED_ROUND_TRIALS = 6, 64
# The scheduler retires kernels that stop improving. They are tuned again once they take this share
# of the model's time.
_MOSTLY_RETIRED = 0.9
# Under the default rule, a pick is skipped if its score is below this share of the best score.
_RIVALLING = 0.5
# The kernels with the least to gain are dropped, up to this share of the model's time in total.
_NEGLIGIBLE = 0.005
# A kernel is finished after a streak of trials with no gain: this many for each percent of the
# model's time that it could still save, within these bounds.
_FRUITLESS_A_PERCENT, _FEWEST_FRUITLESS, _MOST_FRUITLESS = 50, 32, 400

NOTHING_MORE = "each kernel has stopped gaining, or has next to nothing to gain"

Batch = list[tuple[Task, Proposal]]


class TaskScheduler:
    """Turns the kernels that the scheduler picks into batches of proposals.

    ``warm_start`` is called with each task whose round begins. With ``stops_early``, the default
    rule ends the tasks that have stalled or have little to gain.
    """

    def __init__(
        self,
        tasks: list[Task],
        rule: Scheduler,
        batch_size: int,
        warm_start: Callable[[Task], None],
        *,
        stops_early: bool = False,
    ) -> None:
        self._tasks, self._warm_start = {task.name: task for task in tasks}, warm_start
        usual = max(_ROUND_TRIALS, batch_size)
        self._round_trials = rule.round_trials or (
            _PUBLISHED_ROUND_TRIALS if rule.rule == "published" else usual
        )
        self._rule = replace(rule, round_trials=self._round_trials)
        self._stops_early = stops_early and rule.rule == "default"
        self._is_selective = rule.rule == "default" and rule.round_trials is None
        #: Counts from 1, and goes on from the database's last round.
        self.round = max(task.tally.last_round for task in tasks)
        #: Like ``round``, but a round that skips some of the rule's picks counts as a fraction.
        self._elapsed = float(self.round)
        self._picked_at = {task: float(task.tally.last_round) for task in tasks}
        self._has_begun = False
        #: The trials that each task of this round has yet to get.
        self._owed: Counter[Task] = Counter()

    def ask_defaults(self, size: int) -> Batch:
        """Return up to ``size`` defaults, most FLOPs first. Their times weigh the kernels."""
        untimed = [t for t in self._tasks.values() if t.is_open and not t.has_tried_default]
        untimed.sort(key=lambda task: -task.flops * task.kernel.weight)
        batch = [(task, task.ask_default()) for task in untimed[:size]]
        if batch and not self._has_begun:
            self.round, self._has_begun = self.round + 1, True
            if len(self._tasks) == 1:  # no other kernel to weigh it against, so start at once
                self._owed[untimed[0]] = self._round_trials - 1
                self._warm_start(untimed[0])
        return batch

    def ask(self, size: int) -> Batch:
        """Return up to ``size`` proposals of one round. It may return none until results arrive."""
        batch = self.ask_defaults(size)
        self._fill(batch, size)
        while not batch:
            picks, fullness = self._plan()
            self._owed = Counter(dict.fromkeys(picks, self._round_trials))
            for task in picks:
                self._warm_start(task)
            self._fill(batch, size)
            if batch:
                self.round, self._has_begun = self.round + 1, True
                self._elapsed += fullness
                self._picked_at |= dict.fromkeys(picks, self._elapsed)
            elif not picks or any(task.search.pending for task in self._tasks.values()):
                self._owed.clear()  # the picked kernels wait for results, so no round has begun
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

    def _plan(self) -> tuple[list[Task], float]:
        """Return the next round's tasks, and their fraction of the scheduler's picks."""
        if self._stops_early:
            self._end_finished()
        histories = {name: self._history(task) for name, task in self._tasks.items()}
        self._recall_retired([history for history in histories.values() if history.is_open])
        models: dict[int, list[TaskHistory]] = defaultdict(list)
        for name, task in self._tasks.items():
            for number, calls in task.kernel.calls.items():
                models[number].append(
                    replace(histories[name], weight=calls * task.leaderboard.slowdown)
                )
        picks = self._rule.plan(*models.values())
        taken = [pick for pick in picks if not self._is_selective or self._rivals(pick, picks)]
        return [self._tasks[pick.name] for pick in taken], len(taken) / (len(picks) or 1)

    def _rivals(self, pick: Pick, picks: list[Pick]) -> bool:
        """Tell whether a pick's score is near the best score in one of its models."""

        def best_in(number: int) -> float:
            return max(p.score for p in picks if number in self._tasks[p.name].kernel.calls)

        least = min(map(best_in, self._tasks[pick.name].kernel.calls))
        return pick.reason != "gain" or pick.score >= _RIVALLING * least

    def _end_finished(self) -> None:
        timed = {t: best.cost for t in self._tasks.values() if (best := t.leaderboard.best)}
        totals: dict[int, float] = defaultdict(float)
        for task, cost in timed.items():
            for number, calls in task.kernel.calls.items():
                totals[number] += calls * task.leaderboard.slowdown * cost

        def share(task: Task) -> float:
            """Return the largest part of one model's time that tuning the task could save."""
            a_call = stake(self._history(task)) / task.kernel.weight
            return max(a_call * calls / totals[n] for n, calls in task.kernel.calls.items())

        shares, dropped = {task: share(task) for task in timed if task.tally.rounds}, 0.0
        for task in sorted(shares, key=shares.__getitem__):
            dropped += shares[task]
            patience = max(_FEWEST_FRUITLESS, 100 * shares[task] * _FRUITLESS_A_PERCENT)
            has_stalled = task.tally.since_gain >= min(patience, _MOST_FRUITLESS)
            if task.is_open and (dropped <= _NEGLIGIBLE or has_stalled):
                task.end(NOTHING_MORE)

    def _recall_retired(self, histories: list[TaskHistory]) -> None:
        """Double the scheduler's patience while the retired kernels take nearly all the time."""

        def time(history: TaskHistory) -> float:
            best = self._tasks[history.name].leaderboard.best
            return history.weight * best.cost if best else 0.0

        while retired := [h for h in histories if is_retired(h, self._rule.patience)]:
            share = sum(map(time, retired)) / (sum(map(time, histories)) or 1)
            if share < _MOSTLY_RETIRED and len(retired) < len(histories):
                return
            self._rule = replace(self._rule, patience=2 * self._rule.patience)

    def _history(self, task: Task) -> TaskHistory:
        tally = task.tally
        return TaskHistory(
            name=task.name,
            history=[tally.rounds[number] for number in sorted(tally.rounds)],
            weight=task.kernel.weight * task.leaderboard.slowdown,
            trials=tally.trials,
            trial_s=tally.trial_s,
            waited=int(self._elapsed - self._picked_at[task]),
            is_open=task.is_open,
            limit=task.limit_s / task.leaderboard.slowdown,
        )
