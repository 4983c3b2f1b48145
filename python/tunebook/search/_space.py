"""A space of knobs, and the indices that stand for its points."""

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tunebook import _core

Point = dict[str, Any]
Knobs = Mapping[str, Iterable[Any]]
Indices = tuple[int, ...]


class Space:
    """Knobs and their values. Inside a tuner, a point is the index of each knob's value."""

    def __init__(self, knobs: Knobs) -> None:
        self.values: dict[str, list[Any]] = {}
        for name, given in knobs.items():
            values = self.values[name] = list(given)
            if not values or isinstance(given, str):
                raise ValueError(f"the knob {name!r} needs a list of values, not {given!r}")
            if len({spelling(value) for value in values}) < len(values):
                raise ValueError(f"the knob {name!r} has the same value twice")
        self._places = {
            name: {spelling(value): place for place, value in enumerate(values)}
            for name, values in self.values.items()
        }
        self.lengths = [len(values) for values in self.values.values()]
        self.size = math.prod(self.lengths)

    def walk(self) -> _core.Walk:
        return _core.Walk([v if are_tilings(v) else len(v) for v in self.values.values()])

    def point(self, indices: Sequence[int]) -> Point:
        return {name: v[i] for (name, v), i in zip(self.values.items(), indices, strict=True)}

    def indices(self, point: Mapping[str, Any]) -> Indices:
        try:
            if len(point) == len(self._places):
                return tuple(places[spelling(point[k])] for k, places in self._places.items())
        except KeyError:
            pass
        raise ValueError(f"{point!r} is not a point of this space")

    def draw(self, rng: random.Random) -> Indices:
        return tuple(rng.randrange(length) for length in self.lengths)


def spelling(value: Any) -> Any:
    """Return a hashable stand-in, the same for a tuple and for the list that JSON makes of it."""
    if isinstance(value, list | tuple):
        return tuple(map(spelling, value))
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value


def are_tilings(values: list[Any]) -> bool:
    """Tell whether the values are ways to cut one extent into the same number of factors."""
    return (
        all(isinstance(tiling, list | tuple) for tiling in values)
        and all(type(n) is int and 0 < n < 2**63 for tiling in values for n in tiling)
        and len({(len(tiling), math.prod(tiling)) for tiling in values}) == 1
    )
