"""Which of several varying sizes a broadcast gives, when any of them may be 1 in some call.

In general the result is a new size, and every operand is stretched to it. That would keep a
transformer's kernels apart for the sake of calls that fail anyway, since a later node needs the
result to have the size of one operand. Such nodes are noted here, and the graph is built again.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tvm import tirx

from tunebook._compiler.frontend.builder.sizes import Size, factors_of, is_fixed, is_same

if TYPE_CHECKING:
    from tunebook._compiler.frontend.builder.graph import Graph

#: Pairs of sizes, by their descriptions, of which the second is either the first or 1.
Dominance = set[tuple[str, str]]


class Broadcasts:
    def __init__(self, graph: "Graph", dominance: Dominance) -> None:
        self._graph, self._known = graph, frozenset(dominance)
        #: What was known, and what this build of the graph has found since.
        self.dominance = set(dominance)
        #: For each size that a broadcast made, the sizes that it is one of.
        self._sources: dict[Any, list[Size]] = {}

    def result(self, given: Sequence[Size]) -> Size:
        """Return the size that these broadcast to. None of them is a fixed 1."""
        graph, sizes = self._graph, self._graph.sizes
        if all(is_same(size, given[0]) for size in given):
            return given[0]
        if certain := [size for size in given if not sizes.may_be_one(size)]:
            return graph.common_size(certain)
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
        self._sources[result := graph.size(result)] = sources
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
        describe = self._graph.sizes.describe
        for chosen in sources:
            if all(is_fixed(f) or _is_among(f, factors) for f in factors_of(chosen)):
                self.dominance |= {
                    (describe(chosen), describe(s)) for s in sources if s is not chosen
                }
                return


def _is_among(size: Size, sizes: Sequence[Size]) -> bool:
    return any(is_same(size, other) for other in sizes)
