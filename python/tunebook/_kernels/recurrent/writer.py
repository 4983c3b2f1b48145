"""Writes a recurrent kernel's loops. A task takes a few units through a whole phase of a step."""

from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import constant
from tunebook._ir.formulas import Formula, Place, formulas_of
from tunebook._ir.statements import Expr, Variable, loop, loops, scalar, scratch, store
from tunebook._kernels.formats.rounding import step_for_length, whole
from tunebook._kernels.formats.table import FLOAT32, Format
from tunebook._kernels.own_rounding import format_to_write
from tunebook._kernels.recurrent.stages import BLOCK, DEPTH, DIRECTION, GATE, ROW, STEP, UNIT
from tunebook._kernels.register_tile import RegisterTile
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu


def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
    phases, format = list[_Phase](), format_to_write(func, cpu)
    for formula in formulas_of(func):
        if formula.stage.reduced:
            phases.append((_Phase if format is FLOAT32 else _NarrowPhase)(formula, format, cpu))
        elif phases:
            phases[-1].finishes.append(formula)
        else:  # it sets an initial state
            with loops(formula.extents(formula.stage.spatial)) as at:
                formula.store(dict(enumerate(at)), formula.value(dict(enumerate(at))))
    steps, directions = phases[0].matmul.extents([STEP, DIRECTION])
    together = (constant(directions) or 1) if point.get("together") else 1
    kind = "parallel" if point["parallel"] else "serial"
    with loop(directions // together) as direction, loop(steps) as step:
        for phase in phases:
            phase.prepare(step, direction, together)
            blocks = phase.matmul.stage.size([UNIT]) // point["units"]
            with loop(together * blocks, kind) as task:
                place = {STEP: step, DIRECTION: direction + task // blocks}
                phase.write_task(place, task % blocks * point["units"], point)


class _Tile(NamedTuple):
    """The sequences from ``top`` on, by all gates of the vectors of units from ``first`` on."""

    place: Place
    top: Expr
    rows: int
    first: Expr
    parts: int
    lanes: int

    def row(self, row: Any) -> Place:
        return self.place | {ROW: self.top + row}

    def column(self, vector: Expr, lane: Expr) -> Place:
        unit = self.first + vector % self.parts * self.lanes + lane
        return self.place | {GATE: vector // self.parts, UNIT: unit}


class _Phase:
    def __init__(self, matmul: Formula, format: Format, cpu: Cpu) -> None:
        self.matmul, self.format, self.cpu, self.finishes = matmul, format, cpu, list[Formula]()

    def prepare(self, step: Expr, first_direction: Expr, directions: int) -> None:
        """Do once what all the tasks of a step need."""

    def write_task(self, place: Place, first: Expr, point: Point) -> None:
        """Take the units from ``first`` on through the phase, for every sequence."""
        matmul = self.matmul
        rows, lanes = point["rows"], min(BLOCK, self.cpu.lanes(matmul.stage.write.item_bytes))
        parts = point["units"] // lanes
        vectors = matmul.stage.size([GATE]) * parts
        with loop(matmul.extent(ROW) // rows) as number:
            sums = scratch([rows, vectors, lanes], matmul.dtype)
            self.multiply(_Tile(place, number * rows, rows, first, parts, lanes), vectors, sums)
            with loop(rows) as row, loop(parts) as part:
                for finish in self.finishes:
                    with loop(lanes, "vectorized") as lane:

                        def own(load: Any) -> Expr:
                            if not load.source.same_as(matmul.buffer):
                                return load
                            return sums[row, load.indices[-2] * parts + part, lane]

                        unit = first + part * lanes + lane
                        at = place | {ROW: number * rows + row, ROW + 1: unit}
                        value = tvm_ffi.structural_map(finish.value(at), (tvm.ir.TensorLoad, own))
                        finish.store(at, value)

    def multiply(self, where: _Tile, vectors: int, sums: Any) -> None:
        matmul, (state, weight) = self.matmul, self.matmul.factors
        tile = RegisterTile(where.rows, vectors, where.lanes, self.cpu, dtype=matmul.dtype)
        tile.fill(lambda *_: 0)
        with loop(matmul.extent(DEPTH)) as k:
            tile.multiply_add(
                lambda row, _: matmul.at(state, where.row(row) | {DEPTH: k}),
                lambda *at: matmul.at(weight, where.column(*at) | {DEPTH: k}),
            )
        tile.drain(lambda *at: store(sums, at[:3], at[3]))


class _NarrowPhase(_Phase):
    """Its weights are whole numbers with steps, and it rounds each sequence's state to int16."""

    def __init__(self, matmul: Formula, format: Format, cpu: Cpu) -> None:
        super().__init__(matmul, format, cpu)
        rows = matmul.extents([DIRECTION, ROW])
        self.states = scratch([*rows, matmul.extent(UNIT)], "int16", is_shared=True)
        self.steps = scratch(rows, "float32", is_shared=True)

    def prepare(self, step: Expr, first_direction: Expr, directions: int) -> None:
        matmul, (state, _) = self.matmul, self.matmul.factors
        depth, width = (matmul.stage.size([axis]) for axis in (DEPTH, UNIT))
        with loop(directions) as number, loop(matmul.extent(ROW)) as row:
            direction = first_direction + number

            def entry(k: Expr) -> Expr:
                """The units that pad a state may hold anything."""
                value = matmul.at(state, {STEP: step, DIRECTION: direction, ROW: row, DEPTH: k})
                return tirx.Select(k < depth, value, 0.0) if depth < width else value

            # No square of a float32 overflows or vanishes in float64.
            squares, total = scratch([BLOCK], "float64"), Variable(0, "float64")
            with loop(BLOCK, "vectorized") as lane:
                store(squares, lane, 0)
            with loop(width // BLOCK) as block, loop(BLOCK, "vectorized") as lane:
                value = entry(block * BLOCK + lane).astype("float64")
                store(squares, lane, squares[lane] + value * value)
            with loop(BLOCK) as lane:
                total.set(total.value + squares[lane])
            store(self.steps, (direction, row), step_for_length(tirx.sqrt(total.value), depth))
            scale = Variable(scalar(1, "float32") / self.steps[direction, row], "float32").value
            with loop(width // BLOCK) as block, loop(BLOCK, "vectorized") as lane:
                k = block * BLOCK + lane
                store(self.states, (direction, row, k), whole(entry(k), scale, None, "int16"))

    def multiply(self, where: _Tile, vectors: int, sums: Any) -> None:
        matmul, (_, weight), direction = self.matmul, self.matmul.factors, where.place[DIRECTION]
        stored, weight_step = weight.a.value, weight.b
        tile = RegisterTile(where.rows, vectors, where.lanes, self.cpu, self.format, "int32")
        tile.fill(lambda *_: 0)
        with loop(-(-matmul.stage.size([DEPTH]) // 2)) as pair:
            tile.multiply_add(
                lambda row, _: self.states[direction, where.top + row, 2 * pair],
                lambda *at: matmul.at(stored, where.column(*at) | {DEPTH: 2 * pair}),
            )

        def put(row: Expr, vector: Expr, lane: Expr, acc: Expr) -> None:
            total = acc.astype("float32") * matmul.at(weight_step, where.column(vector, lane))
            store(sums, (row, vector, lane), total * self.steps[direction, where.top + row])

        tile.drain(put)
