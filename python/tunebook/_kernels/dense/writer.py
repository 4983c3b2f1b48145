"""Writes the loops of one point of the panels sketch. ``panels`` shows them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import tirx

from tunebook._ir.analysis import constant
from tunebook._ir.formulas import Formula, Place, ceiling, formulas_of
from tunebook._ir.statements import (
    Expr,
    apart,
    coordinates,
    held,
    is_equal,
    loop,
    prefetch,
    scratch,
    store,
    when,
)
from tunebook._kernels.dense.borders import Border
from tunebook._kernels.dense.shape import PanelShape, panel_shape
from tunebook._kernels.dense.steps import Steps
from tunebook._kernels.epilogue import epilogue_of
from tunebook._kernels.register_tile import RegisterTile
from tunebook._kernels.rows.writer import write_lines
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu

# With this many panels for each core, an uneven share of them costs little.
_EVEN_ENOUGH = 8
# Fewer steps than this are not worth waking other threads for.
_LEAST_PARALLEL = 2**16


def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
    formulas = formulas_of(func)
    shape = panel_shape([formula.stage for formula in formulas], cpu)
    assert shape is not None, "inlining leaves the heaviest reduction as it was"
    anchor, later = formulas[shape.anchor.index], formulas[shape.anchor.index + 1 :]
    epilogue = epilogue_of(anchor, later, may_crop=not shape.is_ragged)
    earlier, columns = formulas[: shape.anchor.index], anchor.extent(shape.vector)
    write_lines(earlier, cpu, 2, may_be_parallel=True)
    border = Border.of(anchor, earlier) if shape.is_contraction else None
    with when(columns >= shape.lanes if shape.columns is None else True):
        _Writer(anchor, epilogue, border, shape, cpu, point).write()
    if shape.columns is None:
        with when(columns < shape.lanes):
            write_lines([anchor, *later[: bool(epilogue)]], cpu, 1, may_be_parallel=True)
    write_lines([] if epilogue else later, cpu, 2, may_be_parallel=True)


class _Writer:
    def __init__(
        self,
        anchor: Formula,
        epilogue: Formula | None,
        border: Border | None,
        shape: PanelShape,
        cpu: Cpu,
        point: Point,
    ) -> None:
        self.border, self.columns = border, anchor.extent(shape.vector)
        self.anchor, self.epilogue, self.shape, self.cpu = anchor, epilogue, shape, cpu
        self.rows, self.vectors, self.point = point["rows"], point["vectors"], point
        self.all_rows = anchor.count(shape.row_axes)
        self.blocks = ceiling(self.columns, shape.lanes)
        self.panels = ceiling(self.blocks, self.vectors)
        length = shape.anchor.extents[shape.cut]
        self.slices = 1 if length is None else length // point["depth"]
        self.depth = anchor.extent(shape.cut) if self.slices == 1 else anchor.index(point["depth"])
        self.most_tiles = -(-point["chunk"] // self.rows)
        self.step_axes = [a for a in shape.stepped if a == shape.cut or anchor.long([a])]
        self.step_extents = [
            self.depth if axis == shape.cut else anchor.extent(axis) for axis in self.step_axes
        ]

    def write(self) -> None:
        anchor, shape, cores = self.anchor, self.shape, self.cpu.cores
        tiles, batch = ceiling(self.all_rows, self.rows), anchor.count(shape.batch_axes)
        chunks = ceiling(tiles, self.most_tiles)
        # More chunks than the cache asks for give each core the same number of jobs.
        jobs = (constant(self.panels) or 1) * (constant(batch) or 1)
        if jobs < _EVEN_ENOUGH * cores:
            multiple = cores // math.gcd(cores, jobs)
            chunks = tirx.min(ceiling(chunks, multiple) * multiple, tiles)
        is_small = None not in shape.anchor.extents and shape.anchor.size() < _LEAST_PARALLEL
        extents = [*anchor.extents(shape.batch_axes), chunks, self.panels]
        with loop(batch * chunks * self.panels, "serial" if is_small else "parallel") as job:
            *outer, chunk, panel = map(self.held, coordinates(job, extents))
            self.job = dict(zip(shape.batch_axes, outer, strict=True))
            first, end = (
                self.held(
                    tirx.truncdiv((chunk + n).astype("int64") * tiles, chunks.astype("int64"))
                )
                for n in (0, 1)
            )
            self.likely_tiles = max(1, (constant(tiles) or self.vectors) // (constant(chunks) or 1))
            self.step = Steps(anchor, shape, self.vectors, lambda v: self.column(panel, v))
            widens = bool(self.point.get("widen")) and self.step.can_widen
            if widens and shape.rows is None:
                # One tile alone has nobody to share the widened weights with.
                with when(tiles > 1):
                    self.write_job(panel, first, end - first, widens)
                with when(tiles <= 1):
                    self.likely_tiles = 1
                    self.write_job(panel, first, end - first, False)
            else:
                self.write_job(panel, first, end - first, widens)

    def held(self, value: Expr) -> Expr:
        return held(self.anchor.index(value))

    def write_job(self, panel: Expr, first_tile: Expr, tiles: Expr, widens: bool) -> None:
        """With ``widens``, narrow weights are widened once for all the tiles of a slice."""
        anchor, index = self.anchor, self.anchor.index
        is_cut = self.slices > 1
        size = [(self.most_tiles if is_cut else 1) * self.rows, self.vectors, self.shape.lanes]
        self.results = scratch(size, anchor.dtype)
        with loop(index(self.slices)) as part:
            self.part = part
            self.wide = self.widened_slice() if widens else None
            with loop(tiles) as tile:
                self.tile, self.slot = tile, tile * self.rows if is_cut else index(0)
                start = self.held((first_tile + tile) * self.rows)
                left = self.held(tirx.min(self.all_rows - start, index(self.rows)))
                heights = self.heights()
                for lower, height in zip([0, *heights], heights, strict=False):
                    with when(tirx.all(left > lower, left <= height) if heights[1:] else True):
                        self.write_tile(panel, start, height)
                with when(part == self.slices - 1), apart("epilogue"):
                    self.write_epilogue(panel, start, left)

    @contextlib.contextmanager
    def steps(self, rows: Sequence[Place] = ()) -> Iterator[tuple[Sequence[Expr], Place]]:
        """Run through the present slice. Give the loops' own values, and the place of the step.

        Taps at which all these ``rows`` read only padding are left out.
        """
        border = self.border if rows else None
        with contextlib.ExitStack() as nest:
            values, step = [], dict(self.job)
            for axis, extent in zip(self.step_axes, self.step_extents, strict=True):
                if border and axis > border.last_tap:
                    nest.enter_context(when(border.is_met(rows, step)))
                    border = None
                values.append(nest.enter_context(loop(extent)))
                start = self.part * self.depth if axis == self.shape.cut else 0
                step[axis] = start + values[-1]
            yield values, step

    def widened_slice(self) -> Any:
        shape = self.shape
        inner = 1 if shape.inner is None else shape.anchor.size([shape.inner])
        wide = scratch([*self.step_extents, inner, self.vectors, shape.lanes], self.anchor.dtype)
        with self.steps() as (values, step):
            self.step.widen(wide, values, step)
        return wide

    def heights(self) -> list[int]:
        """Return the tiles that the kernel has code for. A partial one takes the next up."""
        total = self.shape.rows
        if total is None:
            return sorted({1, -(-self.rows // 2), self.rows})
        return sorted({min(total, self.rows), total % self.rows} - {0})

    def row_place(self, row: Expr) -> Place:
        indices = coordinates(row, self.anchor.extents(self.shape.row_axes))
        return self.job | dict(zip(self.shape.row_axes, indices, strict=True))

    def column(self, panel: Expr, vector: Expr) -> Expr:
        """Return a vector's first column. Past the last vector, that one is computed again."""
        block, blocks = panel * self.vectors + vector, self.shape.blocks
        if self.shape.is_ragged:
            return tirx.min(block * self.shape.lanes, self.columns - self.shape.lanes)
        return (tirx.min(block, blocks - 1) if blocks % self.vectors else block) * self.shape.lanes

    def write_tile(self, panel: Expr, start: Expr, height: int) -> None:
        anchor, shape, index = self.anchor, self.shape, self.anchor.index
        # A row past the last is computed as the last, so the loops need no test.
        last = self.all_rows - 1
        rows = [start + n if shape.rows else tirx.min(start + n, last) for n in range(height)]
        if len(shape.row_axes) == 1 and shape.rows:
            places = [self.row_place(row) for row in rows]
        else:
            places = [{a: self.held(i) for a, i in self.row_place(row).items()} for row in rows]
        sizes = height, self.vectors, shape.lanes
        tile = RegisterTile(*sizes, self.cpu, shape.format, anchor.dtype, index)
        if self.slices > 1:
            with when(self.part > 0):
                tile.fill(lambda row, *at: self.results[self.slot + row, *at])
        with when(self.part == 0):
            tile.fill(lambda *_: anchor.first_value({}))
        ahead = self.next_weights(panel)
        with self.steps(places) as (values, step):
            for later in ahead(step, values[self.step_axes.index(shape.cut)]):
                prefetch(anchor.at(anchor.loads[shape.shared or 0], later))
            if self.wide is None:
                self.step.write(tile, places, step)
            else:
                self.step.write_widened(tile, places, step, self.wide, values)
        tile.drain(
            lambda row, v, lane, total: store(self.results, (self.slot + row, v, lane), total)
        )

    def next_weights(self, panel: Expr) -> Callable[[Place, Expr], list[Place]]:
        """Return the places to prefetch at a step, given also its number within the slice.

        Inside a model, weights come from memory. The tiles of one slice take turns at fetching the
        vectors of the next, so that it is in cache when its first tile starts. Where there are
        many tiles, each fetches only a part of a vector's weights, as memory could not keep up.
        """
        shape, tile = self.shape, self.tile
        if not self.point["prefetch"] or shape.shared is None or shape.is_ragged:
            return lambda *_: []
        # Vectors that share a block of weights share their cache lines too.
        together = shape.vectors_in_block(self.cpu)
        streams = -(-self.vectors // together)
        each, parts = -(-streams // self.likely_tiles), self.likely_tiles // streams
        parts = 1 << max(parts, 1).bit_length() - 1
        first = (panel + (self.part == self.slices - 1).astype(panel.ty.dtype)) * self.vectors
        blocks = (first + (tile * each + n) % streams * together for n in range(each))
        columns = [self.held(tirx.truncmod(block, shape.blocks) * shape.lanes) for block in blocks]
        start = (self.part + 1) % self.slices * parts + tile // streams % parts
        start = self.held(start * self.depth)
        return lambda step, number: [
            {**step, shape.vector: column, shape.cut: (start + number) // parts}
            for column in columns
        ]

    def write_epilogue(self, panel: Expr, start: Expr, count: Expr) -> None:
        anchor, shape, index = self.anchor, self.shape, self.anchor.index
        last = self.epilogue or anchor
        # The epilogue may drop the columns that only filled the last block of weights.
        whole, rest = divmod(last.stage.size([shape.vector]), shape.lanes)
        if shape.is_ragged:
            whole, rest = self.blocks, 0
        is_even = not rest and is_equal(whole, self.panels * self.vectors)
        with loop(count) as row:
            place = {axis: self.held(i) for axis, i in self.row_place(start + row).items()}

            def write(vector: Expr, lanes: int) -> None:
                with loop(index(lanes), "vectorized") as lane:
                    first = (panel * self.vectors + vector) * shape.lanes
                    first = self.column(panel, vector) if shape.is_ragged else first
                    at = {**place, shape.vector: first + lane}
                    result = self.results[self.slot + row, vector, lane]
                    last.store(
                        at, last.value(at, anchor.buffer, result) if self.epilogue else result
                    )

            with loop(index(self.vectors)) as vector:
                block = panel * self.vectors + vector
                with when(True if is_even else block < whole):
                    write(vector, shape.lanes)
                if rest:
                    with when(block == whole):
                        write(vector, rest)
