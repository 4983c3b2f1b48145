"""The knobs of a user's template: those that it names, and the samples that it draws."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm.s_tir import Schedule

from tunebook._errors import TunebookError
from tunebook._kernels.sketch import extent
from tunebook._schedules.traced import tilings

# A split starts with its innermost factor near the first, and the others near the second.
_USUAL_INNERMOST, _USUAL_MIDDLE = 16, 4
# TVM's numbers for a block that is inlined, and for one that stays where it is.
_INLINED, _AT_ROOT = -2, -1


class Declared(NamedTuple):
    """A knob, as one run of a template has declared it."""

    name: str
    values: list[Any]
    start: Any
    #: choice, split, or sample for one of TVM's own.
    kind: str


class Knobs:
    """The second argument of a template. Each method declares a knob, and returns its value.

    The template runs again for every point, so plain Python may branch on these values.
    """

    def __init__(
        self, mod: tvm.IRModule, point: Mapping[str, Any], declare: Callable[[Declared], None]
    ) -> None:
        self._point, self._declare = point, declare
        self._taken: dict[str, Any] = {}
        self._offered: dict[str, list[Any]] = {}
        #: The random variable of each sample, by its knob's name.
        self._samples: dict[str, Any] = {}
        self._schedule = _sampling(self)(mod, seed=1)
        self._copies = [self._schedule]

    def choice(self, name: str, values: Iterable[Any]) -> Any:
        """Return one of ``values``, which are numbers, strings, booleans, None or tuples of those.

        The search starts at the first. List them so that neighbours behave alike.
        """
        given = [] if isinstance(values, str) else list(values)
        if not given:
            raise TunebookError(f"the knob {name!r} needs a list of values, not {values!r}")
        by_value = {_plain(name, value): value for value in given}
        return by_value[self._take(Declared(name, [*by_value], _plain(name, given[0]), "choice"))]

    def split(
        self, name: str, loop: Any, parts: int = 2, *, max_innermost: int | None = None
    ) -> list[int]:
        """Return ``parts`` factors of a loop's extent or of a number, the outermost first."""
        ways = _splits(name, self._extent(loop), parts, max_innermost)
        return list(self._take(Declared(name, ways, _usual(ways), "split")))

    def _extent(self, loop: Any) -> int | None:
        if isinstance(loop, numbers.Integral | tvm.tirx.IntImm):
            return int(loop)
        for sch in reversed(self._copies[1:]):
            try:
                return extent(sch, loop)
            except (LookupError, RuntimeError, ValueError):
                continue  # the loop is another copy's
        return extent(self._schedule, loop)

    def _take(self, knob: Declared) -> Any:
        if not isinstance(knob.name, str):
            raise TunebookError(f"a knob's name is a string, not {knob.name!r}")
        if self._offered.setdefault(knob.name, knob.values) != knob.values:
            raise TunebookError(f"the knob {knob.name!r} is declared twice, with other values")
        self._declare(knob)
        self._taken[knob.name] = nearest_of(knob.values, self._point.get(knob.name, knob.start))
        return self._taken[knob.name]

    def _sample(self, stem: str, values: list[Any], start: Any, draw: Callable[[Any], Any]) -> Any:
        name = f"{stem}#{sum(name.startswith(stem) for name in self._samples)}"
        drawn = draw(self._take(Declared(name, values, nearest_of(values, start), "sample")))
        self._samples[name] = drawn[0] if isinstance(drawn, Sequence) else drawn
        return drawn

    def _used_by(self, sch: Schedule) -> dict[str, Any]:
        """Return the knobs' values, but for the samples that only other copies have drawn."""
        drawn = {output for step in sch.trace.insts for output in step.outputs}
        foreign = {name for name, variable in self._samples.items() if variable not in drawn}
        return {name: value for name, value in self._taken.items() if name not in foreign}


def _sampling(knobs: Knobs) -> Any:
    """Return a class of schedule whose samples are knobs. TVM's objects take no attributes."""

    class Sampling(Schedule):  # type: ignore[misc]
        def sample_perfect_tile(
            self, loop: Any, n: int, max_innermost_factor: int = 16, decision: Any = None
        ) -> Any:
            sample, size = super().sample_perfect_tile, extent(self, loop)
            if size is None:
                return sample(loop, n, max_innermost_factor, decision)
            ways = _splits("a sample", size, n, max_innermost_factor)
            start = tuple(size if f < 0 else f for f in decision) if decision else _usual(ways)
            return knobs._sample(
                "tile", ways, start, lambda way: sample(loop, n, max_innermost_factor, list(way))
            )

        def sample_categorical(self, candidates: Any, probs: Any, decision: Any = None) -> Any:
            sample, given = super().sample_categorical, [int(value) for value in candidates]
            values = sorted({value for value, p in zip(given, probs, strict=True) if p > 0})
            start = given[np.argmax(probs) if decision is None else decision]
            return knobs._sample(
                "choice", values, start, lambda value: sample(candidates, probs, given.index(value))
            )

        def sample_compute_location(self, block: Any, decision: Any = None) -> Any:
            sample = super().sample_compute_location
            depth = max(
                (len(self.get_loops(user)) for user in self.get_consumers(block)), default=0
            )
            start = _AT_ROOT if decision is None else decision
            values = list(range(_INLINED, depth))
            return knobs._sample("location", values, start, lambda place: sample(block, place))

        def copy(self) -> Any:
            copied = Sampling.__new__(Sampling)
            copied.__move_handle_from__(super().copy())
            knobs._copies.append(copied)
            return copied

    return Sampling


def _splits(name: str, size: int | None, parts: int, widest: int | None) -> list[tuple[int, ...]]:
    if size is None or size < 1 or parts < 1:
        raise TunebookError(f"{name} cannot split an extent of {size} into {parts} parts")
    is_limited = widest is not None and widest > 0 and parts > 1
    return [way for way in tilings(size, parts) if not is_limited or way[-1] <= (widest or 0)]


def _usual(ways: list[tuple[int, ...]]) -> Any:
    return nearest_of(ways, (*[_USUAL_MIDDLE] * (len(ways[0]) - 1), _USUAL_INNERMOST))


def _plain(name: str, value: Any) -> Any:
    """Return a value as a database can hold it."""
    if isinstance(value, list | tuple):
        return tuple(_plain(name, item) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, tvm.tirx.IntImm):
        return int(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise TunebookError(
        f"the knob {name!r} has a {type(value).__name__} among its values, which no database can "
        "hold; choose among names, and look the object up by its name"
    )


def nearest_of(values: Sequence[Any], wanted: Any) -> Any:
    """Return a value itself if it is on offer. It may not be, where one knob depends on another."""
    if wanted in values:
        return values[values.index(wanted)]

    def distance(value: Any) -> float:
        try:
            if isinstance(wanted, tuple):  # the outermost factor only takes up what is left
                pairs = zip(value[1:], wanted[1:], strict=True)
                return sum(n * abs(math.log(a / b)) for n, (a, b) in enumerate(pairs, 1))
            return float(abs(value - wanted))
        except (ArithmeticError, TypeError, ValueError):
            return math.inf

    return min(values, key=distance)
