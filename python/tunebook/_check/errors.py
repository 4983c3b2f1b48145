"""The error that ``--max-error`` limits, added up over several calls of a model.

For floats it is the root mean square of the difference from the reference, as a share of the
reference's own. For whole numbers it is the share that differs. The worst output counts, and an
output that is joined from several tensors counts by its worst part.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tunebook._check.joins import BY_VALUES, Join
from tunebook._comparing import Part, squared_errors
from tunebook._runtime.arguments import Array


class Key(NamedTuple):
    """A part of an output. Part 0 is the whole."""

    output: int
    part: int
    is_count: bool


#: For one call, each part's squared difference and squared size; for whole numbers, the count that
#: differs and the count of all.
Sums = dict[Key, tuple[float, float]]


class Expected:
    """The reference's value of one output in one call."""

    def __init__(self, place: int, values: Array, join: Join | None = BY_VALUES) -> None:
        self.place, self.values, self.join = place, values, join

    @cached_property
    def _parts(self) -> list[Part]:
        return [] if self.join is None else self.join.parts(self.values)

    def sums(self, got: Array) -> Sums:
        wanted, is_count = self.values, self.values.dtype.kind in "biu"
        if got.shape != wanted.shape:
            return {Key(self.place, 0, is_count): (math.inf, 1.0)}
        if is_count:
            return {Key(self.place, 0, True): (float(np.sum(got != wanted)), wanted.size)}
        found = squared_errors(got, wanted, self._parts)
        return {Key(self.place, part, False): sums for part, sums in enumerate(found)}


def sums_of(got: Sequence[Array], expected: Sequence[Expected]) -> Sums:
    pairs = zip(got, expected, strict=True)
    return {key: sums for array, own in pairs for key, sums in own.sums(array).items()}


@dataclass
class Errors:
    calls: list[Sums] = field(default_factory=list)

    def worst(self, deviations: float = 0.0) -> tuple[float, Key | None]:
        """Return the largest error and its part. ``deviations`` adds so many standard errors."""
        keys = dict.fromkeys(key for call in self.calls for key in call)
        return max(((self._error(key, deviations), key) for key in keys), default=(0.0, None))

    def _error(self, key: Key, deviations: float) -> float:
        gaps, sizes = np.array([call[key] for call in self.calls if key in call], float).T
        if not gaps.any():
            return 0.0
        if not (np.isfinite(gaps).all() and sizes.any()):
            return math.inf
        ratio, count = gaps.sum() / sizes.sum(), len(gaps)
        if count > 1:  # the standard error of a ratio of sums
            variance = np.square(gaps - ratio * sizes).sum() * count / (count - 1)
            ratio += deviations * math.sqrt(variance) / sizes.sum()
        return float(ratio) if key.is_count else math.sqrt(ratio)
