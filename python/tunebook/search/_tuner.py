"""The ask and tell interface, and the bookkeeping that every tuner shares."""

import itertools
import math
import numbers
import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from tunebook.search._space import Indices, Knobs, Point, Space

Cost = float | Iterable[float] | None
Callback = Callable[["Tuner", Sequence[Mapping[str, Any]], Sequence[Cost]], object]

# Random draws before turning to a sweep, and points swept before giving up on finding a new one.
_DRAWS, _SWEEP = 200, 100_000
# A user's tuner has nothing more to offer after this many points in a row that are not new.
_REFUSALS = 10_000
# The trials that a tuner plans for when it is told of no budget.
_HORIZON = 200


class Trial(NamedTuple):
    """A point and its mean cost, which is None if it failed."""

    point: Point
    cost: float | None


@dataclass(frozen=True)
class Found:
    """The point with the lowest mean cost. Both are None if nothing succeeded."""

    point: Point | None
    cost: float | None
    trials: int
    failed: int
    #: From ``round`` only: the point's place in the model's ranking, from 1, and each group's best.
    rank: int | None = None
    groups: Mapping[Any, "Found"] = field(default_factory=dict)
    #: Every trial, in the order that they were told.
    history: tuple[Trial, ...] = field(default=(), repr=False, compare=False)


class Tuner:
    """Hands out points and learns from their costs. It never hands out one point twice.

    A tuner of your own is a subclass with a ``propose``, and perhaps a ``learn``. They may use
    ``knobs``, ``rng`` and ``best``. An ``__init__`` must pass on the options that it does not know.

    >>> class Nearby(Tuner):
    ...     def propose(self):
    ...         name = self.rng.choice(list(self.knobs))
    ...         return (self.best.point or self.draw()) | {name: self.draw()[name]}
    >>> from tunebook.search import minimize
    >>> minimize(lambda point: abs(point["x"] - 4), {"x": range(9)}, tuner=Nearby).point
    {'x': 4}
    """

    def __init__(
        self,
        knobs: Knobs,
        *,
        trials: int | None = None,
        seed: int = 0,
        allowed: Callable[[Point], bool] | None = None,
        start: Iterable[Mapping[str, Any]] = (),
        time_s: float | None = None,
        early_stopping: int | None = None,
        callbacks: Iterable[Callback] = (),
        horizon: int | None = None,
    ) -> None:
        require(0, trials=trials, time_s=time_s)
        require(1, early_stopping=early_stopping, horizon=horizon)
        self._deadline = math.inf if time_s is None else time.monotonic() + time_s
        self._patience = math.inf if early_stopping is None else early_stopping
        self._callbacks = list(callbacks)
        #: The trials that settings are scaled to.
        self._horizon = horizon or trials or _HORIZON
        self._lowest, self._since_gain, self._is_stopped = math.inf, 0, False
        self._space = Space(knobs)
        self._walk = self._space.walk()
        #: Each knob's list of values, and the seeded source of any randomness.
        self.knobs = {name: list(values) for name, values in self._space.values.items()}
        self.rng = self._rng = random.Random(seed)
        self._trials, self._allowed = trials, allowed
        self._starts = [self._space.indices(point) for point in start]
        self._sweep = itertools.product(*map(range, self._space.lengths))
        self._asked = 0
        self._pending: set[Indices] = set()
        #: The samples of each point that was told; none for a failure.
        self._results: dict[Indices, list[float]] = {}
        self._best: Found | None = None

    def ask(self, count: int = 1) -> list[Point]:
        """Return up to ``count`` new points.

        Once every earlier point has been told, an empty list means that the search is over.
        """
        if self._is_stopped or time.monotonic() >= self._deadline:
            return []
        if self._trials is not None:
            count = min(count, self._trials - self._asked)
        count = int(min(count, self._patience - self._since_gain - len(self._pending)))
        points: list[Point] = []
        while len(points) < count and (indices := self._next()) is not None:
            self._pending.add(indices)
            self._asked += 1
            points.append(self._space.point(indices))
        return points

    def tell(self, points: Sequence[Mapping[str, Any]], costs: Sequence[Cost]) -> None:
        """Report a cost, or a list of samples, for each point. None or NaN is a failure.

        Points that were not asked for are history: they guide the search and cost no trial.
        """
        if len(points) != len(costs):
            raise ValueError(f"{len(points)} points were told with {len(costs)} costs")
        told = {self._space.indices(p): samples_of(c) for p, c in zip(points, costs, strict=True)}
        for indices, samples in told.items():
            self._walk.visit(indices)
            self._since_gain += indices in self._pending
            if samples and fmean(samples) < self._lowest:
                self._lowest, self._since_gain = fmean(samples), 0
        self._results |= told
        self._best = None
        self._pending -= told.keys()
        self._learn([indices for indices, samples in told.items() if samples])
        for indices in told:
            self.learn(*self._trial(indices))
        for callback in self._callbacks:
            try:
                callback(self, points, costs)
            except StopIteration:
                self._is_stopped = True

    def propose(self) -> Mapping[str, Any] | None:
        """Return a point to try, or None to wait for results or, with none to come, to end.

        If the point has been tried already or is not allowed, this is called again.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method propose")

    def learn(self, point: Point, cost: float | None) -> None:
        """Take note of a point's mean cost, which is None for a failure.

        It is also told of points that it did not propose, such as those of an earlier run.
        """

    def draw(self) -> Point:
        """Return a random point."""
        return self._space.point(self._space.draw(self._rng))

    @property
    def best(self) -> Found:
        if self._best is None:  # a tuner may look at it for every point that it proposes
            self._best = self._best_of(list(self._results))
        return self._best

    def _best_of(self, told: Sequence[Indices]) -> Found:
        succeeded = [indices for indices in told if self._results[indices]]
        counts = len(told), len(told) - len(succeeded)
        history = tuple(map(self._trial, told))
        if not succeeded:
            return Found(None, None, *counts, history=history)
        indices = min(succeeded, key=self._mean)
        return Found(self._space.point(indices), self._mean(indices), *counts, history=history)

    def _trial(self, indices: Indices) -> Trial:
        cost = self._mean(indices) if self._results[indices] else None
        return Trial(self._space.point(indices), cost)

    def _mean(self, indices: Indices) -> float:
        return fmean(self._results[indices])

    def _next(self) -> Indices | None:
        while self._starts:
            if self._claim(indices := self._starts.pop(0)):
                return indices
        return self._propose()

    def _propose(self) -> Indices | None:
        """Return a point that has just been claimed, or None if there is none for now."""
        for _ in range(_REFUSALS):
            if self._walk.visited_count() == self._space.size or (point := self.propose()) is None:
                break
            if self._claim(indices := self._space.indices(point)):
                return indices
        return None

    def _reserve(self, point: Point) -> bool:
        """Take a point that the caller has chosen as asked for. Return whether it was new."""
        if is_new := self._walk.visit(indices := self._space.indices(point)):
            self._pending.add(indices)
            self._asked += 1
        return is_new

    def _set_prior(self, points: list[tuple[Point, float]]) -> None:
        """Take note of how fast points were on other workloads, as shares of the best there."""

    def _learn(self, succeeded: list[Indices]) -> None:
        """Take note of new results."""

    def _claim(self, indices: Indices) -> bool:
        """Mark a point as visited, and tell whether it was new and is allowed."""
        return self._walk.visit(indices) and self._permits(indices)

    def _permits(self, indices: Indices) -> bool:
        return self._allowed is None or bool(self._allowed(self._space.point(indices)))

    def _in_order(self) -> Indices | None:
        return next(filter(self._claim, itertools.islice(self._sweep, _SWEEP)), None)

    def _at_random(self) -> Indices | None:
        draws = (self._space.draw(self._rng) for _ in range(_DRAWS))
        if self._walk.visited_count() == self._space.size:
            return None
        found = next(filter(self._claim, draws), None)
        return self._in_order() if found is None else found


class Random(Tuner):
    def _propose(self) -> Indices | None:
        return self._at_random()


class Grid(Tuner):
    """Sweeps in order, but hurries through a long stretch of points that are not allowed.

    A second sweep then takes whatever the first has stepped over.
    """

    def __init__(self, knobs: Knobs, **common: Any) -> None:
        super().__init__(knobs, **common)
        self._next_number = 0

    def _propose(self) -> Indices | None:
        stride = 1
        for refused in itertools.count(1):
            if self._next_number >= self._space.size:
                break
            number, digits = self._next_number, []
            for length in reversed(self._space.lengths):
                number, digit = divmod(number, length)
                digits.append(digit)
            if self._claim(indices := tuple(reversed(digits))):
                self._next_number += 1
                return indices
            # An odd stride keeps changing the knobs that have two values.
            stride = 2 * stride + 1 if refused % _DRAWS == 0 else stride
            self._next_number += stride
        return self._in_order()


def require(least: float, most: float = math.inf, **settings: float | None) -> None:
    """Raise unless each setting that is given lies within the bounds."""
    for name, value in settings.items():
        if value is not None and not (isinstance(value, numbers.Real) and least <= value <= most):
            bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"{name} must be a number {bounds}, not {value!r}")


def samples_of(cost: Cost) -> list[float]:
    if cost is None:
        return []
    if isinstance(cost, str | bytes):
        raise TypeError(f"a cost is a number, a list of numbers or None, not {cost!r}")
    is_single = isinstance(cost, numbers.Real) or getattr(cost, "ndim", None) == 0
    given: Any = [cost] if is_single else cost
    samples = [float(sample) for sample in given]
    return samples if all(map(math.isfinite, samples)) else []
