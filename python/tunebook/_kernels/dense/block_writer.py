"""Writes the loops of one point of the blocks sketch. ``blocks`` shows them.

An epilogue may join several *sides*: equally wide ranges of the matmul's columns, such as a gate
and the values that it scales. A job then computes its panel on each side.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import constant
from tunebook._ir.formulas import Formula, ceiling, formulas_of
from tunebook._ir.statements import (
    Expr,
    Variable,
    apart,
    as_expr,
    coordinates,
    held,
    is_equal,
    loop,
    scratch,
    store,
    when,
)
from tunebook._kernels.dense.block_steps import BlockSteps, anchor_of
from tunebook._kernels.formats.table import named
from tunebook._kernels.kind import settings_of
from tunebook._kernels.rows.writer import write_lines
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu

# Fewer steps than this are not worth waking other threads for.
_LEAST_PARALLEL = 2**16
# A single row fetches its weights this many cache lines before it needs them.
_LINES_AHEAD = 64


def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
    formulas, settings = formulas_of(func), settings_of(func)
    place = anchor_of([formula.stage for formula in formulas]).index
    anchor, later, format = formulas[place], formulas[place + 1 :], named(settings["format"], cpu)
    assert format is not None, "the kind matches only where there is an instruction"
    write_lines(formulas[:place], cpu, 2, may_be_parallel=True)
    steps = BlockSteps(anchor, settings["bits"], settings["zero"], format, cpu)
    sides = _sides(anchor, later, cpu.lanes(4))
    _Writer(anchor, later[0] if sides else anchor, sides or [0], steps, cpu, point).write()
    write_lines([] if sides else later, cpu, 2, may_be_parallel=True)


def _offset(epilogue: Formula, load: Expr) -> int | None:
    column = epilogue.block.iter_vars[-1].var
    return constant(tvm.sym.Analyzer().simplify(load.indices[-1] - column))


def _sides(anchor: Formula, later: Sequence[Formula], lanes: int) -> list[int]:
    """Return the first column of each side, or nothing if the later stages are no epilogue."""
    *rows, _ = axes = anchor.stage.spatial
    if len(later) != 1 or anchor.stage.is_output:
        return []
    (last,), stage = later, later[0].stage
    if stage.reduced or len(stage.extents) != len(axes) or not stage.is_aligned(stage.write):
        return []
    reads = stage.loads(anchor.stage.write.buffer)
    has_same_rows = all(is_equal(anchor.extent(axis), last.extent(axis)) for axis in rows) and all(
        read.plain[axis] == axis for read in reads for axis in anchor.long(rows)
    )
    found = {_offset(last, load) for load in last.loads if load.source.same_as(anchor.buffer)}
    sides = sorted(first for first in found if first is not None and first % lanes == 0)
    return sides if has_same_rows and stage.extents[-1] and len(sides) == len(found) <= 2 else []


class _Writer:
    def __init__(
        self,
        anchor: Formula,
        last: Formula,
        sides: list[int],
        steps: BlockSteps,
        cpu: Cpu,
        point: Point,
    ) -> None:
        self.anchor, self.last, self.sides, self.steps = anchor, last, sides, steps
        self.cpu, self.point, self.lanes = cpu, point, cpu.lanes(4)
        *self.row_axes, column = anchor.stage.spatial
        self.rows, self.columns = anchor.count(self.row_axes), last.stage.size([column])
        self.all_vectors = -(-self.columns // self.lanes)
        is_small = None not in anchor.stage.extents and anchor.stage.size() < _LEAST_PARALLEL
        self.kind = "serial" if is_small else "parallel"

    def write(self) -> None:
        known = constant(self.rows)
        if known in (None, 1):
            with when(self.rows == 1):
                self.write_one_row()
        if known != 1:
            with when(self.rows > 1):
                self.write_rows()

    def first_columns(self, panel: Expr, vectors: int, side: Expr) -> list[Expr]:
        """Return each vector's first column. Past the last vector, that one is computed again."""
        numbers = [panel * vectors + n for n in range(vectors)]
        if self.all_vectors % vectors:
            numbers = [tirx.min(number, self.all_vectors - 1) for number in numbers]
        start = self.sides[0] + side * (self.sides[-1] - self.sides[0])
        return [held(start + number * self.lanes) for number in numbers]

    def write_one_row(self) -> None:
        """A job reads one block of columns, whose words lie in a single run."""
        steps, zero = self.steps, as_expr(0)
        vectors = steps.block_lanes // self.lanes
        lines = steps.lines(vectors)

        def add_products(sums: Any) -> None:
            columns = self.first_columns(panel, vectors, side)
            with loop(steps.segments) as segment:
                if self.point["prefetch"]:
                    for line in range(lines):
                        steps.prefetch(columns[0], segment * lines + (line + _LINES_AHEAD))
                    steps.prefetch_scales(columns[0], segment + _LINES_AHEAD // lines, vectors)
                with loop(steps.planes, "unroll") as plane:
                    weights = steps.room(1, vectors)
                    steps.unpack(weights, zero, segment, plane, columns)
                    steps.multiply(sums, weights, zero, segment, zero)

        with loop(-(-self.all_vectors // vectors), self.kind) as panel:
            results = scratch([len(self.sides), 1, vectors, self.lanes], "float32")
            with loop(len(self.sides)) as side:
                self.write_tile(results, side, zero, 1, add_products)
            self.write_epilogue(results, panel, zero, as_expr(1))

    def write_rows(self) -> None:
        height, vectors = self.point["rows"], min(self.point["vectors"], self.all_vectors)
        tiles, panels = ceiling(self.rows, height), as_expr(-(-self.all_vectors // vectors))
        chunks = ceiling(tiles, -(-self.point["chunk"] // height))
        if int(panels) < 8 * self.cpu.cores:  # more chunks give each core as many jobs
            multiple = self.cpu.cores // math.gcd(self.cpu.cores, int(panels))
            chunks = tirx.min(ceiling(chunks, multiple) * multiple, tiles)
        with loop(chunks * panels, self.kind) as job:
            chunk, panel = map(held, coordinates(job, [chunks, panels]))
            first, end = (tirx.truncdiv((chunk + n) * tiles, chunks) * height for n in (0, 1))
            self.write_job(panel, vectors, held(first), held(tirx.min(end, self.rows)))

    def write_job(self, panel: Expr, vectors: int, first: Expr, end: Expr) -> None:
        """The sides take turns, so that one side's unpacked weights stay in the first cache."""
        steps, height, sides = self.steps, self.point["rows"], len(self.sides)
        slots = steps.segments * steps.planes
        weights, rows = steps.room(slots, vectors), -(-self.point["chunk"] // height) * height
        results = scratch([sides, rows, vectors, self.lanes], "float32")
        with loop(sides) as side:
            columns = self.first_columns(panel, vectors, side)
            with loop(slots) as slot:
                steps.unpack(weights, slot, *self.in_planes(slot), columns)
            ahead, done = self.first_columns(panel + 1, vectors, side)[0], Variable(0)

            def add_products(sums: Any) -> None:
                row = held(first + done.value)
                # The first tiles take turns at fetching the next panel, a line at each step.
                turn = tirx.min(tirx.truncdiv(done.value, height), steps.lines(vectors) - 1)
                line = held(turn * steps.segments)
                with loop(slots) as slot:
                    segment, _ = self.in_planes(slot)
                    if self.point["prefetch"]:
                        steps.prefetch(ahead, line + segment)
                    steps.multiply(sums, weights, slot, segment, row)

            # The last rows take lower tiles.
            for lower in sorted({height, height // 2, 1}, reverse=True):
                if lower <= (constant(self.rows) or height):
                    with loop(held(tirx.truncdiv(end - first - done.value, lower))):
                        self.write_tile(results, side, done.value, lower, add_products)
                        done.set(done.value + lower)
        with apart("epilogue"):
            self.write_epilogue(results, panel, first, held(end - first))

    def in_planes(self, slot: Expr) -> tuple[Expr, Expr]:
        return slot // self.steps.planes, slot % self.steps.planes

    def write_tile(
        self, results: Any, side: Expr, first: Expr, height: int, add: Callable[[Any], None]
    ) -> None:
        """Put a tile's sums at ``results[side, first + row, vector, lane]``."""

        def for_each(write: Callable[..., None]) -> None:
            with (
                loop(height, "unroll") as row,
                loop(results.shape[2], "unroll") as vector,
                loop(self.lanes, "vectorized") as lane,
            ):
                write(row, vector, lane)

        sums = scratch([height, *results.shape[2:]], "float32")
        for_each(lambda *at: store(sums, at, 0))
        add(sums)
        for_each(lambda row, *at: store(results, (side, first + row, *at), sums[(row, *at)]))

    def write_epilogue(self, results: Any, panel: Expr, start: Expr, count: Expr) -> None:
        anchor, last, vectors = self.anchor, self.last, int(results.shape[2])

        def write(lanes: int) -> None:
            def result(load: Expr) -> Expr:
                if not load.source.same_as(anchor.buffer):
                    return load
                return results[as_expr(self.sides.index(_offset(last, load) or 0)), *at]

            with loop(lanes, "vectorized") as lane:
                at, own = (row, vector, lane), place | {len(place): number * self.lanes + lane}
                value = results[as_expr(0), *at]
                if last is not anchor:
                    rule = tvm.ir.TensorLoad, result
                    value = tvm_ffi.structural_map(last.block.body.value, rule, order="pre")
                last.store(own, last.at(value, own))

        whole, rest = divmod(self.columns, self.lanes)
        with loop(count) as row:
            indices = coordinates(start + row, anchor.extents(self.row_axes))
            place = dict(enumerate(map(held, indices)))
            with loop(vectors) as vector:
                number = panel * vectors + vector
                with when(number < whole):
                    write(self.lanes)
                if rest:
                    with when(number == whole):
                        write(rest)
