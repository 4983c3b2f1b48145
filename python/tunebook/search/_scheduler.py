"""Chooses the tasks that get the next round of trials.

The published rule is TLM's (Zhai et al., OSDI 2024). It pads a short history with zeros, and
counts a failed round as 1e10 s, so it retires nothing.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tunebook.search._tuner import require

RULES = ("default", "published", "round-robin")

# The published rule's constants, and its latency for a round with no success.
_BUDGET, _ROUND_TRIALS, _RESERVE, _FAILED = 20_000, 64, 128, 1e10
# A round gained if it took this much off the best time.
_GAIN = 0.01
# The share of its stake that a task is expected to gain in a round, while it is still gaining.
_HOPE = 0.1
# A limit is an estimate, so this share of a task's time always counts as open to gains.
_LEAST_ROOM = 0.05
# A task with less than this share of its model's time waits this many times longer for its turn.
_NEGLIGIBLE, _LONGER = 0.002, 4


@dataclass(frozen=True)
class TaskHistory:
    """A task as one model sees it. A task of several models has the same name in each."""

    name: str
    #: Its lowest time in each round that it took part in; None where all its trials failed.
    history: Sequence[float | None] = ()
    #: Its calls in one run of the model.
    weight: float = 1
    trials: int = 0
    #: What one trial costs, in seconds or any other unit.
    trial_s: float = 1.0
    #: Rounds since it last took part.
    waited: int = 0
    #: False if it has nothing left to try.
    is_open: bool = True
    #: The least time that its machine allows, if that is known.
    limit: float = 0.0


@dataclass(frozen=True)
class Pick:
    """A task that gets the next round, and why."""

    name: str
    score: float
    #: gain, new, waited or turn.
    reason: str
    #: The window that a gain was found in.
    window: int | None = None


@dataclass(frozen=True)
class Scheduler:
    """A rule and its constants. Those left as None are the published ones under that rule."""

    rule: str = "default"
    #: The share of each model's tasks that a round takes.
    fraction: float = 0.25
    #: The rounds over which a gain is counted, at first and at most.
    window: int = 3
    widest_window: int = 99
    #: Trials for each model: 20,000 as published, else no limit.
    budget: int | None = None
    #: Trials that a picked task gets: 64 as published.
    round_trials: int | None = None
    #: Trials of the budget held back for each task of a round: 128 as published, else none.
    reserve: int | None = None
    #: For the default rule: rounds without a gain that retire a task, and the longest wait.
    patience: int = 8
    longest_wait: int = 12

    def __post_init__(self) -> None:
        if self.rule not in RULES:
            raise ValueError(f"there is no rule {self.rule!r}; choose one of {', '.join(RULES)}")
        require(1e-9, 1, fraction=self.fraction)
        require(2, window=self.window)
        require(self.window, widest_window=self.widest_window)
        require(0, budget=self.budget, reserve=self.reserve)
        require(1, round_trials=self.round_trials, patience=self.patience)
        require(1, longest_wait=self.longest_wait)

    def plan(self, *models: Sequence[TaskHistory]) -> list[Pick]:
        """Return the next round's tasks: the picks for each model, those in common only once."""
        choose = {"default": self._default, "published": self._published}.get(self.rule, _in_turn)
        picks: dict[str, Pick] = {}
        for tasks in models:
            own: dict[str, Pick] = {}
            quota = self._quota(tasks)
            for pick in choose([task for task in tasks if task.is_open]) if quota > 0 else ():
                own.setdefault(pick.name, pick)
                if len(own) == quota:
                    break
            picks |= {name: pick for name, pick in own.items() if name not in picks}
        return list(picks.values())

    def _quota(self, tasks: Sequence[TaskHistory]) -> int:
        is_published = self.rule == "published"
        share = math.ceil(round(len(tasks) * self.fraction, 9))
        if self.budget is None and not is_published:
            return share
        budget = _BUDGET if self.budget is None else self.budget
        reserve = (_RESERVE if is_published else 0) if self.reserve is None else self.reserve
        left = budget - sum(task.trials for task in tasks) - reserve * share
        return min(share, left // (self.round_trials or _ROUND_TRIALS))

    def _published(self, tasks: list[TaskHistory]) -> Iterable[Pick]:
        bests = [[min(best, _FAILED) for best in _bests(task)] for task in tasks]
        yield from (Pick(task.name, 0.0, "new") for task in tasks if not task.history)
        for window in range(self.window, self.widest_window + 1):
            recent = [[*own, *[0.0] * (window - len(own))][-window:] for own in bests]
            picks = [
                Pick(task.name, task.weight * (own[0] - min(own)), "gain", window)
                for task, own in zip(tasks, recent, strict=True)
            ]
            yield from sorted((p for p in picks if p.score > 0), key=lambda pick: -pick.score)

    def _default(self, tasks: list[TaskHistory]) -> Iterable[Pick]:
        total = sum(map(_time, tasks))
        live = [task for task in tasks if not is_retired(task, self.patience)]
        yield from (Pick(task.name, 0.0, "new") for task in live if not task.history)
        for task in sorted(live, key=lambda task: -task.waited):
            is_negligible = 0 < _time(task) < _NEGLIGIBLE * total
            longest_wait = self.longest_wait * (_LONGER if is_negligible else 1)
            if task.history and task.waited >= longest_wait:
                yield Pick(task.name, self._promise(task), "waited")
        picks = [Pick(t.name, self._promise(t), "gain", self.window) for t in live if t.history]
        yield from sorted(picks, key=lambda pick: -pick.score)

    def _promise(self, task: TaskHistory) -> float:
        """Estimate what a round would take off the model's time, for the cost of one trial.

        A task with no recent gain still has hope, which fades as the window must widen to find one.
        """
        recent = [best for best in _bests(task) if best < math.inf][-self.window :]
        if not recent:
            return 0.0
        # No round can gain more than is left, however much the last ones did.
        gain = min(stake(task), task.weight * (recent[0] - recent[-1])) / (self.window - 1)
        hope = _HOPE * stake(task) / (1 + _stale(task))
        return (gain / 2 + hope) / max(task.trial_s, 1e-9)


def stake(task: TaskHistory) -> float:
    """Return the most that tuning a task could still take off its model's time."""
    best = min((time for time in task.history if time is not None), default=0.0)
    return task.weight * max(best - task.limit, _LEAST_ROOM * best)


def is_retired(task: TaskHistory, patience: int) -> bool:
    """Tell whether the default rule takes a task for converged, or for always failing."""
    return _stale(task) >= patience


def _bests(task: TaskHistory) -> list[float]:
    return list(itertools.accumulate((math.inf if t is None else t for t in task.history), min))


def _time(task: TaskHistory) -> float:
    return task.weight * min((t for t in task.history if t is not None), default=0.0)


def _stale(task: TaskHistory) -> int:
    """Count the rounds since the last that gained."""
    level, stale = math.inf, 0
    for best in _bests(task):
        level, stale = (best, 0) if best < level * (1 - _GAIN) else (level, stale + 1)
    return stale


def _in_turn(tasks: list[TaskHistory]) -> Iterable[Pick]:
    waiting = sorted(tasks, key=lambda task: (bool(task.history), -task.waited))
    return (Pick(task.name, float(task.waited), "turn") for task in waiting)
