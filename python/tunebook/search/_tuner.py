"""The ask and tell interface, and the bookkeeping that every tuner shares."""

import abc
import itertools
import math
import numbers
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tunebook.search._space import Indices, Knobs, Point, Space

Cost = float | Iterable[float] | None

# Random draws before turning to a sweep, and points swept before giving up on finding a new one.
_DRAWS, _SWEEP = 200, 100_000


@dataclass(frozen=True)
class Found:
    """The point with the lowest mean cost. Both are None if nothing succeeded."""

    point: Point | None
    cost: float | None
    trials: int
    failed: int


class Tuner(abc.ABC):
    """Hands out points and learns from their costs. It never hands out one point twice."""

    def __init__(
        self,
        knobs: Knobs,
        *,
        trials: int | None = None,
        seed: int = 0,
        allowed: Callable[[Point], bool] | None = None,
        start: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        if trials is not None and trials < 0:
            raise ValueError(f"trials must not be negative, but is {trials}")
        self._space = Space(knobs)
        self._walk = self._space.walk()
        self._rng = random.Random(seed)
        self._trials, self._allowed = trials, allowed
        self._starts = [self._space.indices(point) for point in start]
        self._sweep = itertools.product(*map(range, self._space.lengths))
        self._asked = 0
        self._pending: set[Indices] = set()
        #: The samples of each point that was told; none for a failure.
        self._results: dict[Indices, list[float]] = {}

    def ask(self, count: int = 1) -> list[Point]:
        """Return up to ``count`` new points.

        Once every earlier point has been told, an empty list means that the search is over.
        """
        if self._trials is not None:
            count = min(count, self._trials - self._asked)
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
        told = {self._space.indices(p): _samples(c) for p, c in zip(points, costs, strict=True)}
        for indices in told:
            self._walk.visit(indices)
        self._results |= told
        self._pending -= told.keys()
        self._learn([indices for indices, samples in told.items() if samples])

    @property
    def best(self) -> Found:
        succeeded = [indices for indices, samples in self._results.items() if samples]
        counts = len(self._results), len(self._results) - len(succeeded)
        if not succeeded:
            return Found(None, None, *counts)
        indices = min(succeeded, key=self._mean)
        return Found(self._space.point(indices), self._mean(indices), *counts)

    def _mean(self, indices: Indices) -> float:
        return fmean(self._results[indices])

    def _next(self) -> Indices | None:
        while self._starts:
            if self._claim(indices := self._starts.pop(0)):
                return indices
        return self._propose()

    @abc.abstractmethod
    def _propose(self) -> Indices | None:
        """Return a point that has just been claimed, or None if there is none for now."""

    def _learn(self, succeeded: list[Indices]) -> None:  # noqa: B027 (some tuners learn nothing)
        """Take note of new results."""

    def _claim(self, indices: Indices) -> bool:
        """Mark a point as visited, and tell whether it was new and is allowed."""
        if not self._walk.visit(indices):
            return False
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
    def _propose(self) -> Indices | None:
        return self._in_order()


def _samples(cost: Cost) -> list[float]:
    if cost is None:
        return []
    if isinstance(cost, str | bytes):
        raise TypeError(f"a cost is a number, a list of numbers or None, not {cost!r}")
    is_single = isinstance(cost, numbers.Real) or getattr(cost, "ndim", None) == 0
    given: Any = [cost] if is_single else cost
    samples = [float(sample) for sample in given]
    return samples if all(map(math.isfinite, samples)) else []
