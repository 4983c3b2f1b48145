"""The sketch for stencils and chains of them, in any number of dimensions.

A job makes one tile of the result. Each other stage has a knob for where it is computed, which
trades memory traffic against work that is done twice. The space follows Halide's schedules
(Ragan-Kelley et al., PLDI 2013): inlining, sliding windows, overlapping tiles and whole stages.
"""

import math
from collections.abc import Sequence
from typing import Self

from tvm import tirx

from tunebook._ir.analysis import Stage
from tunebook._kernels.fused.chain import (
    INLINE,
    LINE,
    TILE,
    WHOLE,
    Group,
    Link,
    chain_of,
    halos_of,
    plan,
    sources_of,
)
from tunebook._kernels.fused.definitions import (
    definitions_of,
    lanes_for,
    parallel_values,
    read_definitions,
)
from tunebook._kernels.fused.stencil_writer import GroupWriter
from tunebook._kernels.kind import Kind
from tunebook._kernels.sketch import Point, at_most
from tunebook._tvm.processor import Cpu

# A stencil's window has at most this many elements, and its lines at least this many.
_LARGEST_WINDOW, _SHORTEST_LINE = 1024, 16
# Inlining may multiply the loads of a chain by this much, or bring them up to this many.
_MOST_GROWTH, _FEW_LOADS = 3, 64
_JOBS_PER_CORE = 4


class Stencils(Kind):
    name = family = "stencils"

    def __init__(self, chain: list[Link], cpu: Cpu, parallel: list[int]) -> None:
        self._chain, self._cpu, self._planned = chain, cpu, dict[tuple[int, ...], list[int]]()
        self.leads = sum(any(edge.halos for edge in link.edges) for link in chain) > 1
        *outer, columns = self._extents = max(chain, key=lambda own: math.prod(own.shape)).extents
        self.knobs = {"columns": _sizes(64, min(columns, 2**15))}
        if outer:
            self.knobs["rows"] = _sizes(4, min(max(outer), 512))
        if outer and len(halos_of(chain) - {-1}) > 1:
            self.knobs["lines"] = _sizes(4, min(outer[-1], 256))
        self.knobs |= {"vectors": [1, 2, 4, 8], "prefetch": [0, 1], "parallel": parallel}
        places = [INLINE, LINE, TILE, WHOLE] if outer else [INLINE, TILE, WHOLE]
        self.knobs |= {f"stage{n}": places for n, own in enumerate(chain) if not own.is_output}

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        shifting = [stage for stage in stages if _may_shift(stage)]
        if not shifting or any(stage.size(stage.reduced) > _LARGEST_WINDOW for stage in stages):
            return []
        if len(shifting) == 1 and shifting[0].reduced and _is_layer(shifting[0]):
            return []
        definitions = definitions_of(func)
        if not definitions or not all(own.shape for own in definitions):
            return []
        chain = chain_of(definitions)
        heaviest = max(definitions, key=lambda own: own.work)
        if not halos_of(chain) or heaviest.shape[-1] < _SHORTEST_LINE:
            return []
        return [cls(chain, cpu, parallel_values(definitions))]

    def guesses(self) -> list[Point]:
        knobs, (*outer, columns) = self.knobs, self._extents
        jobs = _JOBS_PER_CORE * self._cpu.cores
        wanted = {"columns": 1024 if outer else min(1024, columns // jobs), "lines": 32}
        wanted |= {"rows": min(128, max(outer, default=0) // jobs), "vectors": 4, "parallel": 1}
        wanted |= {"prefetch": 1}
        usual = {knob: at_most(knobs[knob], wanted[knob]) for knob in wanted if knob in knobs}
        stages = {f"stage{n}": n for n in range(len(self._chain)) if f"stage{n}" in knobs}
        ahead = LINE if outer else TILE
        usual |= {knob: INLINE if self._is_free(n) else ahead for knob, n in stages.items()}
        kept = [knob for knob in stages if usual[knob] != INLINE]
        changes: list[Point] = [
            {},
            {"prefetch": 0},
            {"vectors": 2},
            {"columns": at_most(knobs["columns"], usual["columns"] // 2)},
            {"columns": at_most(knobs["columns"], usual["columns"] * 4)},
            dict.fromkeys(kept[::-2], INLINE),
            dict.fromkeys(kept, TILE) | ({"rows": at_most(knobs["rows"], 16)} if outer else {}),
        ]
        points = [self.settled(usual | change) for change in changes]
        points = [points[0], *filter(self.allowed, points[1:])]
        return [point for n, point in enumerate(points) if point not in points[:n]]

    def _is_free(self, number: int) -> bool:
        """Tell whether inlining a stage adds no loads."""
        link = self._chain[number]
        taps = sum(e.taps for user in self._chain for e in user.edges if e.producer == number)
        return taps <= 1 or (link.is_cheap and sum(edge.taps for edge in link.edges) <= 1)

    def _places(self, point: Point) -> list[int]:
        wanted = _wanted(self._chain, point)
        if wanted not in self._planned:
            self._planned[wanted] = plan(self._chain, wanted)[0]
        return self._planned[wanted]

    def settled(self, point: Point) -> Point:
        places = {f"stage{n}": place for n, place in enumerate(self._places(point))}
        return {knob: places.get(knob, value) for knob, value in point.items()}

    def allowed(self, point: Point) -> bool:
        places, loads = self._places(point), list[int]()
        inlined: dict[int | None, int] = {}
        for number, (link, place) in enumerate(zip(self._chain, places, strict=True)):
            loads.append(sum(edge.taps * inlined.get(edge.producer, 1) for edge in link.edges))
            if place == INLINE:
                inlined[number] = loads[-1]
        total = sum(count for count, place in zip(loads, places, strict=True) if place != INLINE)
        plain = sum(edge.taps for link in self._chain for edge in link.edges)
        return total <= max(_MOST_GROWTH * plain, _FEW_LOADS)

    @staticmethod
    def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
        definitions = read_definitions(func)
        chain, widths = chain_of(definitions), (point["vectors"], lanes_for(definitions, cpu))
        places, groups = plan(chain, _wanted(chain, point))
        is_parallel = bool(point["parallel"])
        for group in groups:
            sources, sizes = sources_of(definitions, chain, group), _tile(chain, group, point)
            writer = GroupWriter(definitions, places, group, sources, sizes, *widths)
            writer.write(prefetches=bool(point["prefetch"]), may_be_parallel=is_parallel)


def _wanted(chain: Sequence[Link], point: Point) -> tuple[int, ...]:
    return tuple(point.get(f"stage{number}", WHOLE) for number in range(len(chain)))


def _sizes(least: int, extent: int) -> list[int]:
    """Return the powers of two from ``least`` to the first that covers the extent."""
    return [least << n for n in range(max(0, (extent - 1) // least).bit_length() + 1)]


def _tile(chain: Sequence[Link], group: Group, point: Point) -> list[int]:
    """Return a tile's sizes, evened out so that the last tile is nearly full too."""
    extents, halos, sizes = chain[group.stored[0]].extents, halos_of(chain), []
    for dim, extent in enumerate(extents):
        from_end = dim - len(extents)
        knob = "columns" if from_end == -1 else "rows" if dim == group.sliding else "lines"
        most = point.get(knob, 1) if knob != "lines" or from_end in halos else 1
        size = -(-extent // -(-extent // most))
        sizes.append(min(extent, size + -size % 32) if from_end == -1 else size)
    return sizes


def _may_shift(stage: Stage) -> bool:
    """A quick test, which spares most kernels of a model a closer look."""
    shifted = (read for read in stage.reads if None in read.plain)
    return any(
        len(stage.loads(read.buffer)) > 1 or not read.strides.keys().isdisjoint(stage.reduced)
        for read in shifted
    )


def _is_layer(stage: Stage) -> bool:
    """Tell whether a window is a network's convolution or pool, which other kinds are made for."""
    return len(stage.spatial) > 3 or (len(stage.spatial) == 3 and len(stage.reduced) < 3)
