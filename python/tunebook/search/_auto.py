"""The best recipe: given starts, then a Gaussian process, and Droplet to finish."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tunebook.search._droplet import Droplet
from tunebook.search._fitness import fitness
from tunebook.search._gaussian import GaussianProcess
from tunebook.search._pool import Array, Encoder, Pool
from tunebook.search._space import Indices, Knobs, Point

# The model picks this share of the horizon's trials, and Droplet the rest. Longer runs alternate.
_EXPLORING = 0.85
# The model's cost grows with the cube of its points, so it sees the best and a sample of the rest.
_BEST, _OTHERS = 64, 64
_LEADERS, _NEAREST = 4, 24
# With no good start given, aim this many standard deviations above the best, and so look further.
_MARGIN = 0.75
# The fewest results of other workloads that make a prior, and its weight in results of this one.
_FEWEST_PRIOR, _FAITH = 8, 3


class Auto(Droplet):
    """Takes the points of highest expected gain under a Gaussian process, then runs Droplet."""

    _RECOMBINATIONS = 0  # the model finds it new slopes

    def __init__(self, knobs: Knobs, **common: Any) -> None:
        super().__init__(knobs, **common)
        self._encoder = Encoder(self._space)
        self._pool = Pool(self._space, self._walk, self._permits, self._rng.getrandbits(32))
        self._model = GaussianProcess(self._encoder.aspects, self._encoder.is_category)
        self._fitted = 0
        self._prior: Callable[[Array], Array] | None = None
        self._trust = 0.0
        self._opening = 2 if self._starts else max(4, min(16, self._horizon // 6))
        self._margin = 0.0 if self._starts else _MARGIN

    def _set_prior(self, points: list[tuple[Point, float]]) -> None:
        speeds = np.array([speed for _, speed in points])
        if len(points) < _FEWEST_PRIOR or not np.ptp(speeds) or self._space.size == 1:
            return
        x = self._encoder.encode([self._space.indices(point) for point, _ in points])
        y = (speeds - speeds.mean()) / speeds.std()
        for _ in range(2):
            self._model.fit(x, y)
        self._prior = self._model.mean_of(x, y)

    def _propose(self) -> Indices | None:
        told = list(self._results)
        speeds = fitness(list(self._results.values()))
        if len(told) + len(self._pending) < self._opening:
            return self._at_random()
        if len(told) < 2 or not np.ptp(speeds):
            return None if self._pending and not told else self._at_random()
        # Speeds alone hide the differences among slow points, and ranks alone how far a leader is.
        speeds += np.searchsorted(np.sort(speeds), speeds) / len(speeds)
        order = np.argsort(-speeds, kind="stable")
        rest = np.sort(order[_BEST:])
        stride = max(1, math.ceil(len(rest) / _OTHERS))
        seen = [*order[:_BEST], *rest[::stride]]
        self._x = self._encoder.encode([*(told[row] for row in seen), *sorted(self._pending)])
        self._y = (speeds[seen] - speeds[seen].mean()) / speeds[seen].std()
        self._highest = self._y.max() + self._margin
        if self._prior is not None:
            # The prior is the model's mean, as far as this kernel's results bear it out.
            expected = self._prior(self._x[: len(seen)])
            self._level = expected.mean()
            expected -= self._level
            self._trust = max(0, (expected @ self._y + _FAITH) / (expected @ expected + _FAITH))
            self._y = self._y - self._trust * expected
        if len(told) >= self._fitted * 1.15 + 1:
            self._model.fit(self._x[: len(seen)], self._y)
            self._fitted = len(told)

        if self._asked % self._horizon >= _EXPLORING * self._horizon:
            self._centre = self._centre or self._best_unexhausted()
            return super()._propose()
        self._centre = None
        self._pool.grow([told[row] for row in order[:_LEADERS]])
        found = self._pool.take_best(self._scores(self._pool.points))
        return self._at_random() if found is None else found

    def _scores(self, points: Any) -> Array:
        rows, goal = self._encoder.encode(points), self._highest
        if self._prior is not None:
            goal = goal - self._trust * (self._prior(rows) - self._level)
        return self._model.expected_gain(self._x, self._y, rows, goal)

    def _neighbour(self, centre: Indices) -> Indices | None:
        """Of the nearest neighbours, take the one that the model likes best."""
        while nearest := self._walk.neighbours(centre, _NEAREST, self._turn):
            for row in np.argsort(-self._scores(nearest), kind="stable"):
                if self._claim(neighbour := tuple(nearest[row])):
                    return neighbour
        return None
