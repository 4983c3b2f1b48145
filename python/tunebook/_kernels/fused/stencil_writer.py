"""Writes the loops of the stencils sketch, for one group of stages::

parallel jobs: a tile of the result
  the stages that are computed for the whole tile
  for each line of the tile, and a few before it
    the new lines of the other stages, into their rings
    the line of the result
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tunebook._ir.analysis import item_bytes
from tunebook._ir.statements import (
    Expr,
    coordinates,
    held,
    loop,
    loops,
    prefetch,
    scalar,
    scratch,
    store,
    when,
)
from tunebook._kernels.fused import nans
from tunebook._kernels.fused.borders import Inside
from tunebook._kernels.fused.chain import (
    INLINE,
    LINE,
    TILE,
    Footprint,
    Group,
    Reach,
    long_dimensions,
)
from tunebook._kernels.fused.definitions import Definition, index_dtype
from tunebook._kernels.fused.values import Element, Expansion, Tile, TileWriter

# Windows of up to this many steps along an axis are unrolled, and so are dimensions up to this.
_UNROLLED_STEPS, _UNROLLED_SIZE = 9, 4
# Lines start at multiples of this many elements, but not of the next, or they would share the
# cache's sets.
_ALIGNED, _CONFLICTING = 16, 256
_CACHE_LINE = 64
# Scanning an input for NaN must be paid for by this many minima for each result.
_SCAN_COST = 3


@dataclass(frozen=True)
class _Part:
    """The part of a stage that a job holds."""

    buffer: Any
    #: The first index of each long dimension.
    origins: dict[int, Expr]
    #: The dimension that wraps around and its size, if the part is a ring.
    ring: tuple[int, int] | None

    def indices(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        moved = [i - self.origins[d] if d in self.origins else i for d, i in enumerate(indices)]
        if self.ring:
            dim, size = self.ring
            moved[dim] = tirx.truncmod(indices[dim], scalar(size, str(indices[dim].ty.dtype)))
        return tuple(moved)


class GroupWriter:
    """``sizes`` has a tile's size in each long dimension."""

    def __init__(
        self,
        definitions: Sequence[Definition],
        places: Sequence[int],
        group: Group,
        sources: Mapping[Any, Footprint],
        sizes: Sequence[int],
        vectors: int,
        lanes: int,
    ) -> None:
        self._definitions, self._group, self._sizes = definitions, group, sizes
        self._vectors, self._lanes = vectors, lanes
        self._dtype, self._places = index_dtype(definitions), places
        self._inlined = [own for own, at in zip(definitions, places, strict=True) if at == INLINE]
        shape = definitions[group.stored[0]].shape
        self._extents = [shape[dim] for dim in long_dimensions(shape)]
        self._parts: dict[Any, _Part] = {}
        self._starts: list[Expr] = []
        #: The buffers in memory that a job reads, with the part that it reads of each.
        self._sources = sources
        self._prefetches = self._is_plain = False
        #: The line of the result that the sliding loop has reached.
        self._line: Expr = None

    def write(self, *, prefetches: bool, may_be_parallel: bool) -> None:
        self._prefetches, safe = prefetches, self._safe_inputs()
        pairs = list(zip(self._extents, self._sizes, strict=True))
        counts = [-(-extent // size) for extent, size in pairs]
        kind = "parallel" if may_be_parallel and math.prod(counts) > 1 else "serial"
        with loop(self._index(math.prod(counts)), kind) as job:
            numbers = coordinates(job, list(map(self._index, counts)))
            # A last, partial tile overlaps the one before it, and stores the same values again.
            self._starts = [
                held(tirx.min(number * size, extent - size))
                for number, (extent, size) in zip(numbers, pairs, strict=True)
            ]
            for number, footprint in (self._members(LINE) | self._members(TILE)).items():
                self._allocate(number, footprint)
            if safe is None:
                self._write_job(None)
                return
            # A job hopes for no NaN, and starts again with exact minima if it has read one.
            scan, self._is_plain = nans.Scan(safe, self._lanes), True
            self._write_job(scan)
            self._is_plain = False
            with when(tirx.Not(scan.is_clean())):
                self._write_job(None)

    def _safe_inputs(self) -> nans.Interval:
        """Return the inputs for which minima need not test for NaN, if that is worth a scan."""
        members = [self._definitions[number] for number in sorted(self._group.members)]
        stored = [self._definitions[number] for number in self._group.stored]
        extremes = sum(own.window * nans.count_extremes(own.updates) for own in members + stored)
        if extremes < _SCAN_COST * len(self._sources) or None in self._sources.values():
            return None
        return nans.safe_inputs([*members, *stored])

    def _index(self, value: Any) -> Expr:
        return scalar(value, self._dtype)

    def _members(self, place: int) -> dict[int, tuple[Reach, ...]]:
        members = sorted(self._group.members.items())
        return {n: own.footprint or () for n, own in members if self._places[n] == place}

    def _write_job(self, scan: nans.Scan | None) -> None:
        sliding, stored = self._group.sliding, self._group.stored
        itself, rings = (Reach(1, 0, 0),) * len(self._sizes), self._members(LINE)
        for number, footprint in self._members(TILE).items():
            self._write_region([number], footprint)
        if sliding is None:
            self._write_region(stored, itself)
            self._scan(scan, None)
            return
        reaches = {number: footprint[sliding] for number, footprint in rings.items()}
        ahead = max(((high - low) // scale for scale, low, high in reaches.values()), default=0)
        start = self._starts[sliding]
        with loop(self._index(ahead + self._sizes[sliding])) as step:
            line = self._line = held(start + step - ahead)
            for number, (scale, low, high) in reaches.items():
                shape = self._definitions[number].shape
                with loop(self._index(scale)) as part:
                    new = held(scale * (line - 1) + high + 1 + part)
                    is_needed = tirx.all(new >= scale * start + low, new >= 0)
                    with when(tirx.all(is_needed, new < shape[long_dimensions(shape)[sliding]])):
                        self._write_region([number], rings[number], new)
            with when(line >= start):
                self._write_region(stored, itself, line)
                self._scan(scan, line)

    def _scan(self, scan: nans.Scan | None, line: Expr | None) -> None:
        """Scan the inputs that a line of the result has added, or those of the whole tile."""
        for buffer, footprint in self._sources.items() if scan else ():
            assert scan is not None
            assert footprint is not None
            *shape, size = map(int, buffer.shape)
            dims, spans = long_dimensions([*shape, size]), [(0, size) for size in shape]
            for long, dim in enumerate(dims[:-1]):
                first, count = self._ends(long, reach := footprint[long], range(shape[dim]))
                if line is not None and long == self._group.sliding:
                    end = tirx.min(first + count, reach.scale * line + reach.high + 1)
                    new = tirx.max(first, reach.scale * (line - 1) + reach.high + 1)
                    first = held(tirx.Select(line == self._starts[long], first, new))
                    count = held(end - first)
                spans[dim] = first, count
            columns = min(size, footprint[-1].size(self._sizes[-1]))
            wanted = footprint[-1].scale * self._starts[-1] + footprint[-1].low
            with loops([self._index(count) for _, count in spans]) as steps:
                outer = [step + first for step, (first, _) in zip(steps, spans, strict=True)]
                first = held(tirx.max(tirx.min(wanted, size - columns), 0))
                scan.add_line(buffer, outer, first, columns)

    def _allocate(self, number: int, footprint: Sequence[Reach]) -> None:
        definition, sliding = self._definitions[number], self._group.sliding
        shape, dims, origins, ring = (
            list(definition.shape),
            long_dimensions(definition.shape),
            {},
            None,
        )
        for dim, reach, start, size in zip(dims, footprint, self._starts, self._sizes, strict=True):
            shape[dim], origins[dim] = reach.size(size), held(reach.scale * start + reach.low)
        if sliding is not None and self._places[number] == LINE:
            shape[dims[sliding]] = footprint[sliding].high - self._group.members[number].oldest + 1
            ring = dims[sliding], shape[dims[sliding]]
        shape[-1] += -shape[-1] % _ALIGNED
        shape[-1] += _ALIGNED * (shape[-1] % _CONFLICTING == 0)
        for buffer in definition.buffers:
            self._parts[buffer] = _Part(scratch(shape, str(buffer.dtype)), origins, ring)

    def _ends(self, long: int, reach: Reach, within: range) -> tuple[Expr, Expr]:
        """Return the first index that the job needs of a range, and how many it needs."""
        first = reach.scale * self._starts[long] + reach.low
        size = self._index(reach.size(self._sizes[long]))
        if within.start <= reach.low and reach.low + reach.size(self._extents[long]) <= within.stop:
            return held(first), size
        begin = held(tirx.max(first, within.start))
        return begin, held(tirx.max(tirx.min(first + size, within.stop) - begin, 0))

    def _write_region(
        self, numbers: Sequence[int], footprint: Sequence[Reach], line: Expr | None = None
    ) -> None:
        """Compute what the job needs of some stages of one shape, or only one ``line`` of that."""
        shape = self._definitions[numbers[0]].shape
        dims, indices = long_dimensions(shape), []
        with contextlib.ExitStack() as nest:
            for dim, size in enumerate(shape[:-1]):
                if dim not in dims:
                    kind = "unroll" if size <= _UNROLLED_SIZE else "serial"
                    indices.append(nest.enter_context(loop(self._index(size), kind)))
                elif line is not None and dims.index(dim) == self._group.sliding:
                    indices.append(line)
                else:
                    long = dims.index(dim)
                    first, count = self._ends(long, footprint[long], range(size))
                    indices.append(held(first + nest.enter_context(loop(count))))
            self._write_line(numbers, indices, footprint[-1])

    def _write_line(self, numbers: Sequence[int], outer: list[Expr], reach: Reach) -> None:
        stages = [self._definitions[number] for number in numbers]
        shape, last = stages[0].shape, len(self._sizes) - 1
        axes = [tirx.Var("axis", self._dtype) for _ in shape]
        inside = Inside(axes[-1], dict(zip(axes, map(range, shape), strict=True)))
        buffers = [buffer for stage in stages for buffer in stage.buffers]

        def put(number: int, element: Element, value: Expr) -> None:
            buffer, indices = buffers[number], tuple(element.place[axis] for axis in axes)
            if part := self._parts.get(buffer):
                buffer, indices = part.buffer, part.indices(indices)
            store(buffer, indices, value)

        def write(expansion: Expansion, first: Expr, width: int) -> None:
            tile = Tile(dict(zip(axes, [*outer, first], strict=True)), axes[-1], 1, width)
            values = [expansion.value(stage, axes) for stage in stages]
            TileWriter(expansion, self._read, _UNROLLED_STEPS).write(values, tile, put)

        def rewrite(formula: Expr, steps: Mapping[Expr, range]) -> Expr:
            formula = inside.rewrite(formula, steps)
            return nans.with_plain_extremes(formula) if self._is_plain else formula

        settled = Expansion(self._inlined, axes, rewrite)
        for stage in stages:
            settled.value(stage, axes)
        first, count = self._ends(last, reach, inside.span)
        runs = self._runs(reach, inside.span)
        width = min(self._vectors * self._lanes, 1 << max(runs, default=1).bit_length() - 1)
        with loop(steps := tirx.truncdiv(count, width)) as step:
            self._prefetch(numbers[0], outer, step, width)
            write(settled, held(first + step * width), width)
        if any(run % width for run in runs):
            # The rest runs in single vectors, of which the last overlaps the one before it.
            lanes, done = min(self._lanes, 1 << min(runs).bit_length() - 1), steps * width
            with loop(tirx.truncdiv(count - done + (lanes - 1), lanes)) as step:
                write(settled, held(first + tirx.min(done + step * lanes, count - lanes)), lanes)
        if len(inside.span) < shape[-1]:
            left, before = self._ends(last, reach, range(inside.span.start))
            right, after = self._ends(last, reach, range(inside.span.stop, shape[-1]))
            with loop(before + after) as step:
                index = tirx.Select(step < before, left + step, right + step - before)
                write(Expansion(self._inlined, axes), held(index), 1)

    def _prefetch(self, number: int, outer: list[Expr], step: Expr, width: int) -> None:
        """Fetch a share of what the next step will read and write, so that all stages hide memory.

        Otherwise the first and the last stage wait for it, and it is idle during the others.
        """
        sliding = self._group.sliding
        turns = [*self._members(TILE if sliding is None else LINE), self._group.stored[0]]
        if not self._prefetches or number not in turns:
            return
        stored = (self._definitions[number].buffers for number in self._group.stored)
        leads = {buffer: 0 for buffers in stored for buffer in buffers}
        for buffer, footprint in self._sources.items():
            if footprint and all(reach.scale == 1 for reach in footprint):
                leads[buffer] = footprint[sliding or 0].high
        share = -(-width // len(turns))
        first = self._starts[-1] + turns.index(number) * (self._sizes[-1] // len(turns))
        for buffer, lead in leads.items():
            if len(buffer.shape) != len(outer) + 1:
                continue
            at, along = list(outer), first + step * share
            if sliding is None:
                along += self._sizes[-1]
            else:
                at[long_dimensions(self._definitions[number].shape)[sliding]] = (
                    self._line + lead + 1
                )
            for offset in range(0, share, _CACHE_LINE // item_bytes(buffer.dtype)):
                prefetch(buffer[(*at, along + offset)])

    def _runs(self, reach: Reach, within: range) -> set[int]:
        """Return the lengths that the jobs' parts of a line have inside a range, but for zero."""
        extent, size = self._extents[-1], self._sizes[-1]
        starts = (min(start, extent - size) for start in range(0, extent, size))
        firsts = (reach.scale * start + reach.low for start in starts)
        runs = (min(n + reach.size(size), within.stop) - max(n, within.start) for n in firsts)
        return {run for run in runs if run > 0}

    def _read(self, load: Expr, _: Element) -> Expr:
        part = self._parts.get(load.source)
        return load if part is None else part.buffer[part.indices(list(load.indices))]
