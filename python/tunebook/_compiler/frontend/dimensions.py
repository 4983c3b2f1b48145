"""The sizes of a model's inputs: as its file declares them, and as the user sets them."""

import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunebook._compiler.frontend.builder.sizes import LARGEST, Size, Sizes, is_fixed, spell
from tunebook._errors import TunebookError
from tunebook._runtime.formulas import terms_of, value_of

#: A size, or the lowest and the highest size of a range.
Extent = int | tuple[int, int]
Shapes = Mapping[str, Sequence[Extent]]
Dims = Mapping[str, Extent]
#: An input's sizes, each a number or a name ("?" where it has none). None if its rank is unknown.
Declared = Sequence[int | str] | None

# Exporters write these where they know nothing of a dimension.
_PLACEHOLDER = re.compile(r"none|null|unk|unknown|dynamic|-1|[?*]", re.IGNORECASE)
# This may be a name with a hyphen in it, or a difference.
_HYPHENATED = re.compile(r"\w+(-\w+)+")


@dataclass(frozen=True)
class GivenSizes:
    """What the user said: shapes by the names of inputs, and sizes by the names of dimensions."""

    shapes: Shapes = field(default_factory=dict)
    dims: Dims = field(default_factory=dict)
    #: Whether dimensions of one name are sure to be equal, as in a PyTorch program.
    trusts_names: bool = False


@dataclass(frozen=True)
class Learned:
    """What converting the graph has shown of the inputs' dimensions, such as ``mask[1]``."""

    #: The earlier dimension that each must equal.
    ties: Mapping[str, str] = field(default_factory=dict)
    #: The one size that the graph allows for an open dimension, as for an image's channels.
    pins: Mapping[str, int] = field(default_factory=dict)


def limits(extent: Any, subject: str) -> tuple[int, int]:
    try:
        low, high = map(
            operator.index, extent if isinstance(extent, tuple | list) else [extent] * 2
        )
    except (TypeError, ValueError):
        low, high = -1, -1
    if not 0 <= low <= high <= LARGEST:
        raise TunebookError(
            f"{subject} must be a size or a range from a lowest to a highest, not {spell([extent])}"
        )
    return low, high


class InputSizes:
    """Gives each dimension of each input a number, or a variable with bounds."""

    def __init__(
        self,
        sizes: Sizes,
        declared: Mapping[str, Declared],
        given: GivenSizes,
        learned: Learned,
        in_branches: Collection[str] = (),
    ) -> None:
        """``in_branches`` are the inputs that only some branches read."""
        self._sizes, self._given, self._learned = sizes, given, learned
        self.in_branches = in_branches
        #: The variable of each open dimension, by place.
        self._open: dict[str, Size] = {}
        #: For each named dimension that no ``--dim`` sets, and its range: its variable, by place.
        self._namesakes: dict[tuple[str, int, int], dict[str, Size]] = {}
        self._variables: dict[str, Size] = {}
        #: The lowest and the highest size of each dimension that varies.
        self.bounds: dict[str, tuple[int, int]] = {}
        named = [n for shape in declared.values() for n in shape or () if isinstance(n, str)]
        self._own = set(named)
        always = (shape for name, shape in declared.items() if name not in in_branches)
        self._always = {size for shape in always for size in shape or ()}
        #: The names that a user can give a size for.
        self.names = tuple(
            dict.fromkeys(t for n in named if n != "?" for t in (*self._terms(n), n))
        )
        self._formulas: dict[Size, Size] = {}
        self._check(declared)
        self.shapes = {name: self._shape(name, shape) for name, shape in declared.items()}
        set_first = {n for name in declared if name not in in_branches for n in self.shapes[name]}
        #: The variables that have a value only in a branch.
        self.of_branches = frozenset(self._variables.values()) - set_first

    def related(self, name: str) -> list[Size]:
        """Return an input's shape, with each dependent dimension as its formula of the others."""
        return [self._formulas.get(size, size) for size in self.shapes[name]]

    def learn(self, compared: Iterable[tuple[Size, Size]], pinned: Mapping[Size, int]) -> Learned:
        pins = {place: pinned[size] for place, size in self._open.items() if size in pinned}
        return Learned(self._ties(compared), {**self._learned.pins, **pins})

    def _ties(self, compared: Iterable[tuple[Size, Size]]) -> dict[str, str]:
        """Return the dimensions to make one: those of a name and a range that the graph relates.

        A name alone proves nothing, since ONNX Runtime lets it stand for different sizes. But a
        model is faster if sizes that it needs to be equal are known to be.
        """
        related: dict[Size, set[Size]] = {size: {size} for size in self._variables.values()}
        for pair in compared:
            used = self._sizes.variables_in([self._sizes.expanded(size) for size in pair])
            group = set().union(*(related.get(size, {size}) for size in used))
            related |= dict.fromkeys(group, group)
        ties = dict(self._learned.ties)
        for places in self._namesakes.values():
            for place, size in places.items():
                first = next(p for p, other in places.items() if other in related[size])
                ties |= {place: first} if first != place else {}
        return ties

    def _terms(self, name: str) -> list[str]:
        """Return the dimensions that a name is a formula of, or else the name itself."""
        terms, known = terms_of(name), {*self._own, *self._given.dims}
        return [name] if _HYPHENATED.fullmatch(name) and not known.issuperset(terms) else terms

    def _is_given(self, name: str) -> bool:
        return name in self._given.dims or all(t in self._given.dims for t in self._terms(name))

    def _check(self, declared: Mapping[str, Declared]) -> None:
        for name in declared.keys() & self._given.shapes.keys():
            check_shape(name, declared[name], self._given.shapes[name])
        unset = [
            n for n, shape in declared.items() if shape is None and n not in self._given.shapes
        ]
        if unset:
            others = f" Do the same for {some_of(unset[1:])}." if unset[1:] else ""
            raise TunebookError(
                f"input {unset[0]!r} has an unknown rank: give its shape, as in "
                f"--shape {unset[0]}=1x8.{others}"
            )

    def _declared(self, size: int | str, place: str) -> Size:
        """Return a dimension of an input that was given no shape."""
        if isinstance(size, int):
            return size
        if self._is_given(size):
            return self._named(size)
        if place in self._learned.pins:
            return self._learned.pins[place]
        # With no size for its terms, a formula is only a name, as it is to ONNX Runtime.
        name = place if _PLACEHOLDER.fullmatch(size) else size
        return self._open.setdefault(place, self._namesake(name, place, 0, LARGEST))

    def _shape(self, name: str, declared: Declared) -> list[Size]:
        if (given := self._given.shapes.get(name)) is None:
            return [self._declared(n, f"{name}[{axis}]") for axis, n in enumerate(declared or ())]
        shape = []
        for axis, extent in enumerate(given):
            own, label = declared[axis] if declared else "?", f"{name}[{axis}]"
            ends = limits(extent, f"dimension {axis} of input {name!r}")
            is_named = isinstance(own, str) and own != "?" and own not in self._given.dims
            if is_named and ends[0] < ends[1]:
                shape.append(self._namesake(str(own), label, *ends))
            else:
                shape.append(self._size(label, *ends))
        return shape

    def _namesake(self, name: str, place: str, low: int, high: int) -> Size:
        """Return the variable of one place that has this name. The name goes to the first."""
        places = self._namesakes.setdefault((name, low, high), {})
        tied = self._learned.ties.get(place)
        if (first := next(iter(places), None) if self._given.trusts_names else tied) in places:
            return places.setdefault(place, places[first])
        size = self._size(place if name in self.bounds else name, low, high)
        if not _PLACEHOLDER.fullmatch(name):
            places[place] = size
        return size

    def _named(self, name: str) -> Size:
        if name in self._given.dims or self._terms(name) == [name]:
            return self._size(name, *limits(self._given.dims[name], f"the dimension {name}"))
        value = self._sizes.simplify(value_of(name, self._named))
        low, high = self._sizes.bounds(value)
        size = self._size(name, *limits((low, min(high, LARGEST)), f"the dimension {name}"))
        # A formula can stand in for the dimension only if the inputs' shapes give all its terms.
        if not is_fixed(size) and all(
            t in self._always or t not in self.bounds for t in terms_of(name)
        ):
            self._formulas[size] = value
        return size

    def _size(self, name: str, low: int, high: int) -> Size:
        if low == high:
            return low
        if name not in self._variables:
            self._variables[name] = self._sizes.variable(name, low, high)
            self.bounds[name] = low, high
        return self._variables[name]


def some_of(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def check_shape(name: str, declared: Declared, given: Sequence[Extent]) -> None:
    if not declared:
        return  # Some exporters write an unknown rank as that of a scalar.
    fits = all(isinstance(n, str) or n == size for n, size in zip(declared, given, strict=False))
    if len(given) != len(declared) or not fits:
        raise TunebookError(
            f"input {name!r} is {spell(declared)}, which {spell(given)} is not. "
            "Keep its rank and its fixed sizes, or export the model with those dimensions "
            "dynamic."
        )
