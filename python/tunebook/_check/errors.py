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


class Spread(NamedTuple):
    error: float
    #: The standard deviation of the single calls' errors, over their mean.
    variation: float


@dataclass
class Errors:
    calls: list[Sums] = field(default_factory=list)

    def worst(self) -> tuple[float, Key | None]:
        """Return the largest error over all calls, and the part that has it."""
        return max(((own.error, key) for key, own in self.by_part().items()), default=(0.0, None))

    def by_part(self) -> dict[Key, Spread]:
        keys = dict.fromkeys(key for call in self.calls for key in call)
        return {key: self._spread(key) for key in keys}

    def _spread(self, key: Key) -> Spread:
        gaps, sizes = np.array([call[key] for call in self.calls if key in call], float).T
        if not gaps.any():
            return Spread(0.0, 0.0)
        if not (np.isfinite(gaps).all() and sizes.any()):
            return Spread(math.inf, 0.0)
        power = 1.0 if key.is_count else 0.5
        each = (gaps[sizes > 0] / sizes[sizes > 0]) ** power
        variation = each.std(ddof=1) / each.mean() if each.size > 1 and each.any() else 0.0
        return Spread(float((gaps.sum() / sizes.sum()) ** power), float(variation))
