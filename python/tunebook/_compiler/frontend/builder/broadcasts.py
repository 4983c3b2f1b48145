"""Finds the size of a broadcast's result, when its operands' sizes vary and any may be 1.

In general the result is a new size, and stretching every operand to it prevents fusion. But a later
node often requires the result to have one operand's size. That is recorded here, and the next
conversion of the graph uses that operand's size directly.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tunebook._compiler.frontend.builder.sizes import (
    Size,
    Sizes,
    common_size,
    factors_of,
    is_fixed,
    is_same,
)

#: Pairs ``(a, b)`` of described sizes, where ``b`` is known to be either ``a`` or 1.
Dominance = set[tuple[str, str]]


class Broadcasts:
    def __init__(self, sizes: Sizes, dominance: Dominance) -> None:
        self._sizes, self._known = sizes, frozenset(dominance)
        #: The pairs from earlier conversions, and those that this conversion has found.
        self.dominance = set(dominance)
        #: For each size that a broadcast made, its operands' sizes. It equals one of them.
        self._sources: dict[Any, list[Size]] = {}

    def result(self, given: Sequence[Size], new_variable: Callable[[Size], Size]) -> Size:
        """Return the size that the given sizes broadcast to. None of them is a fixed 1."""
        sizes = self._sizes
        if all(is_same(size, given[0]) for size in given):
            return given[0]
        if certain := [size for size in given if not sizes.may_be_one(size)]:
            return common_size(certain)
        options: dict[str, Size] = {}
        for source in (source for size in given for source in self._sources.get(size, [size])):
            if not any(sizes.equal(source, other) for other in options.values()):
                options[sizes.describe(source)] = source
        for name in list(options):
            if any((other, name) in self._known for other in options):
                del options[name]
        result, *others = sources = [options[name] for name in sorted(options)]
        if not others:
            return result
        for other in others:
            result = tirx.Select(other == 1, result, other)
        self._sources[result := new_variable(result)] = sources
        return result

    def note_equal(self, these: Sequence[Size], those: Sequence[Size]) -> None:
        """Learn from a node that needs the products of two lists of sizes to be equal."""
        if not self._sources:
            return
        sides = [[f for size in side for f in factors_of(size)] for side in (these, those)]
        for own, others in (sides, sides[::-1]):
            for size in own:
                if size in self._sources and not _is_among(size, others):
                    self._note(self._sources[size], others)

    def _note(self, sources: Sequence[Size], factors: Sequence[Size]) -> None:
        describe = self._sizes.describe
        for chosen in sources:
            if all(is_fixed(f) or _is_among(f, factors) for f in factors_of(chosen)):
                self.dominance |= {
                    (describe(chosen), describe(s)) for s in sources if s is not chosen
                }
                return


def _is_among(size: Size, sizes: Sequence[Size]) -> bool:
    return any(is_same(size, other) for other in sizes)
