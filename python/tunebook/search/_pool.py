"""The candidates that a model-led tuner chooses among, and their features."""

import math
import numbers
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook import _core
from tunebook.search._space import Indices, Space, are_tilings

Array = NDArray[Any]

# Draws that fill the pool at first, draws added for each proposal, and the most that it keeps.
_FIRST, _EACH, _LARGEST = 1500, 32, 1500
_NEIGHBOURS = 96
# A knob with more values than this is only ever seen as ordered.
_MOST_CATEGORIES = 32
# A factor is best at neither end. Over a span of 1, a model sees a slope and tries the corners.
_TILING_SPAN = 2


class Encoder:
    """Turns points into rows of small numbers. Columns of one aspect belong together."""

    def __init__(self, space: Space) -> None:
        self._tables: list[tuple[int, Array]] = []
        aspects: list[int] = []
        #: For each aspect, whether it only tells values apart, with no order among them.
        self.is_category: list[bool] = []
        for knob, values in enumerate(space.values.values()):
            blocks = [block for block in _aspects(values) if np.ptp(block, axis=0).any()]
            for block in blocks:
                aspects += [len(self.is_category)] * block.shape[1]
                self.is_category.append(block.shape[1] > 1)
            if blocks:
                self._tables.append((knob, np.hstack(blocks).astype("float32")))
        #: For each column, the number of its aspect.
        self.aspects = np.array(aspects, dtype=int)

    def encode(self, points: Sequence[Indices] | Array) -> Array:
        indices = np.asarray(points)
        return np.hstack([table[indices[:, knob]] for knob, table in self._tables])


def _aspects(values: list[Any]) -> list[Array]:
    count = len(values)
    if count > 1 and are_tilings(values):
        logs = np.log(np.array(values, dtype=float))
        return [_TILING_SPAN * level[:, None] / max(np.ptp(level), 1) for level in logs.T]
    blocks = [np.linspace(0, 1, count)[:, None]]
    if count > 2 and all(isinstance(value, numbers.Integral) for value in values):
        # Vectors, warps and cache lines all come in powers of two.
        blocks.append(np.array([[0.5 * (value & (value - 1) == 0)] for value in values]))
    if 2 < count <= _MOST_CATEGORIES:
        blocks.append(np.eye(count) / math.sqrt(2))
    return blocks


class Pool:
    """Allowed points that have not been tried: some from anywhere, most from near the best."""

    def __init__(
        self, space: Space, walk: _core.Walk, permits: Callable[[Indices], bool], seed: int
    ) -> None:
        self._space, self._walk, self._permits = space, walk, permits
        self._rng = random.Random(seed)
        self._seen: set[Indices] = set()
        self._centres: set[Indices] = set()
        self.points = np.empty((0, len(space.lengths)), dtype=int)

    def grow(self, leaders: Sequence[Indices]) -> None:
        space, rng = self._space, self._rng
        if len(self._seen) == space.size:
            return
        if space.size <= _FIRST:
            self._add(np.ndindex(*space.lengths))
            return
        self._add([space.draw(rng) for _ in range(_EACH // 2 if self._seen else _FIRST)])
        for centre in leaders:
            if centre not in self._centres:
                self._centres.add(centre)
                self._add(map(tuple, self._walk.neighbours(centre, _NEIGHBOURS, 0)))
        if leaders:
            self._add([self._varied(rng.choice(leaders)) for _ in range(_EACH)])

    def _varied(self, centre: Indices) -> Indices:
        point, lengths = list(centre), self._space.lengths
        for knob in self._rng.choices(range(len(point)), k=self._rng.randint(2, 4)):
            point[knob] = self._rng.randrange(lengths[knob])
        return tuple(point)

    def _add(self, points: Iterable[Indices]) -> None:
        new = [point for point in dict.fromkeys(points) if point not in self._seen]
        self._seen.update(new)
        if allowed := list(filter(self._permits, new)):
            self.points = np.vstack([self.points, np.array(allowed)])

    def take_best(self, scores: Array) -> Indices | None:
        """Visit and return the new point with the highest score, and drop the worst if full."""
        order = np.argsort(-scores, kind="stable")
        for place, row in enumerate(order):
            # The caller may have ruled a point out since it joined the pool.
            if self._walk.visit(point := tuple(self.points[row].tolist())) and self._permits(point):
                kept = order[place + 1 :]
                self._seen.difference_update(map(tuple, self.points[kept[_LARGEST:]].tolist()))
                self.points = self.points[kept[:_LARGEST]]
                return point
        self.points = self.points[:0]
        return None
