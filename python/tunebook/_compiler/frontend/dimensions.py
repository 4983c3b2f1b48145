"""The sizes of a model's inputs: as its file declares them, and as the user sets them."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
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
#: For a dimension such as ``mask[1]``, the earlier dimension that it must equal.
Ties = Mapping[str, str]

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
        self, sizes: Sizes, declared: Mapping[str, Declared], given: GivenSizes, ties: Ties
    ) -> None:
        self._sizes, self._given, self._ties = sizes, given, ties
        #: For each range that a shape gave to a named dimension: its variable, by place.
        self._namesakes: dict[tuple[str, int, int], dict[str, Size]] = {}
        self._variables: dict[str, Size] = {}
        #: The lowest and the highest size of each dimension that varies.
        self.bounds: dict[str, tuple[int, int]] = {}
        named = [n for shape in declared.values() for n in shape or () if isinstance(n, str)]
        self._own = set(named)
        #: The names that a user can give a size for.
        self.names = tuple(
            dict.fromkeys(t for n in named if n != "?" for t in (*self._terms(n), n))
        )
        self._formulas: dict[Size, Size] = {}
        self._check(declared)
        self.shapes = {name: self._shape(name, shape) for name, shape in declared.items()}

    def related(self, name: str) -> list[Size]:
        """Return an input's shape, with each dependent dimension as its formula of the others."""
        return [self._formulas.get(size, size) for size in self.shapes[name]]

    def ties(self, compared: Iterable[tuple[Size, Size]]) -> Ties:
        """Return the dimensions to make one: those of a name and a range that the graph relates.

        A name alone proves nothing, since ONNX Runtime lets it stand for different sizes. But a
        model is faster if sizes that it needs to be equal are known to be.
        """
        related: dict[Size, set[Size]] = {size: {size} for size in self._variables.values()}
        for pair in compared:
            used = self._sizes.variables_in([self._sizes.expanded(size) for size in pair])
            group = set().union(*(related.get(size, {size}) for size in used))
            related |= dict.fromkeys(group, group)
        ties = dict(self._ties)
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
        problems = []
        wanted: dict[str, None] = {}
        for name, shape in declared.items():
            if (given := self._given.shapes.get(name)) is not None:
                check_shape(name, shape, given)
            elif shape is None:
                problems.append(
                    f"input {name!r} has an unknown rank: give its shape, as in --shape {name}=1x8"
                )
            elif unset := [n for n in shape if isinstance(n, str) and not self._is_given(n)]:
                example = spell([str(size).upper().replace(" ", "") for size in shape])
                problems.append(
                    f"input {name!r} has the symbolic dimensions {', '.join(unset)}: "
                    f"give its shape, as in --shape {name}={example}"
                )
                wanted |= dict.fromkeys(t for n in unset for t in self._terms(n) if n != "?")
        if not problems:
            return
        text = ";\n".join(problems)
        if names := [name for name in wanted if name not in self._given.dims]:
            options = " ".join(f"--dim {name}=SIZE" for name in names)
            text += f".\nOr set them in every input at once: {options}, or LOW..HIGH for a range."
        raise TunebookError(text)

    def _shape(self, name: str, declared: Declared) -> list[Size]:
        if (given := self._given.shapes.get(name)) is None:
            return [self._named(n) if isinstance(n, str) else n for n in declared or ()]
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
        """Return the variable for a range that a shape gives. Its name goes to the first."""
        places = self._namesakes.setdefault((name, low, high), {})
        if first := next(iter(places), None) if self._given.trusts_names else self._ties.get(place):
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
        size = self._size(name, *limits((low, high), f"the dimension {name}"))
        # A formula can stand in for the dimension only if the inputs' shapes give all its terms.
        if not is_fixed(size) and all(
            t in self._own or t not in self.bounds for t in terms_of(name)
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
