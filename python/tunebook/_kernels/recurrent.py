"""Recurrent layers: one kernel that loops over the steps, so its code does not grow with them.

In its plain form each step has one or two *phases*. A phase is a matmul of a state with the
recurrent weights, by step, direction, sequence, gate and unit, and then element-wise stages by
step, direction, sequence and unit. Here a task takes a few units through a whole phase.
"""

import itertools
from typing import Any, Self

import tvm
import tvm_ffi
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage, constant
from tunebook._ir.formulas import Formula, formulas_of
from tunebook._ir.statements import Expr, loop, loops, scratch, store
from tunebook._kernels import register_tile
from tunebook._kernels.kind import Kind, settings_of
from tunebook._kernels.register_tile import RegisterTile
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu

#: The hidden units are padded to blocks of this many, and the weights are stored by block.
BLOCK = 16
_STEP, _DIRECTION, _ROW, _GATE, _UNIT, _DEPTH = range(6)
# A step with fewer multiplications than this is not worth waking other threads for.
_LEAST_PARALLEL_WORK = 2**16
# With more recurrent weights than this, the directions run one after the other, so that one's
# weights may stay in cache from step to step. With fewer they share each waking of the threads.
_MOST_WEIGHTS_TOGETHER = 2**17


class Recurrent(Kind):
    name = family = "recurrent"
    serves_any_size = True

    def __init__(self, func: tirx.PrimFunc, cpu: Cpu) -> None:
        self._matmuls = [formula.stage for formula in formulas_of(func) if formula.stage.reduced]
        stage, self._cpu = self._matmuls[0], cpu
        self._lanes, batch = min(BLOCK, cpu.lanes(stage.write.item_bytes)), stage.extents[_ROW]
        self.knobs = {
            # The register tile: sequences by hidden units, with all their gates.
            "rows": [n for n in range(1, 7) if n == 1 or (batch and batch % n == 0)],
            "units": [n for n in (2, 4, 8, BLOCK) if n >= self._lanes],
            "parallel": [0, 1],
        } | ({"together": [0, 1]} if stage.size([_DIRECTION]) > 1 else {})

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        return [cls(func, cpu)] if settings_of(func) else []

    def guesses(self) -> list[Point]:
        gates = max(stage.size([_GATE]) for stage in self._matmuls)
        weights = sum(stage.size([_DIRECTION, _GATE, _UNIT, _DEPTH]) for stage in self._matmuls)
        work = weights * self._matmuls[0].size([_ROW]) // len(self._matmuls)

        def loads(tile: tuple[int, int]) -> tuple[bool, float]:
            """Return whether a tile spills, and its loads for each multiply-add."""
            rows, vectors = tile[0], gates * tile[1] // self._lanes
            return not register_tile.fits(rows, vectors, self._cpu), 1 / rows + 1 / vectors

        tiles = sorted(itertools.product(self.knobs["rows"], self.knobs["units"]), key=loads)
        usual = {
            "parallel": int(work >= _LEAST_PARALLEL_WORK),
            "together": int(weights <= _MOST_WEIGHTS_TOGETHER),
        }
        points = (usual | {"rows": rows, "units": units} for rows, units in tiles[:3])
        return [{knob: point[knob] for knob in self.knobs} for point in points]

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        sch, blocks, _ = self._begin(mod, point)
        self._note(sch, blocks, point)  # TVM schedules no loops that carry a state
        return sch

    @staticmethod
    def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
        phases: list[list[Formula]] = []
        for formula in formulas_of(func):
            if formula.stage.reduced:
                phases.append([formula])
            elif phases:
                phases[-1].append(formula)
            else:  # it sets an initial state
                with loops(formula.extents(formula.stage.spatial)) as at:
                    formula.store(dict(enumerate(at)), formula.value(dict(enumerate(at))))
        steps, directions = phases[0][0].extents([_STEP, _DIRECTION])
        together = (constant(directions) or 1) if point.get("together") else 1
        with loop(directions // together) as direction, loop(steps) as step:
            for matmul, *finishes in phases:
                blocks = matmul.stage.size([_UNIT]) // point["units"]
                kind = "parallel" if point["parallel"] and cpu.cores > 1 else "serial"
                with loop(together * blocks, kind) as task:
                    place = {_STEP: step, _DIRECTION: direction + task // blocks}
                    _write_task(matmul, finishes, place, task % blocks * point["units"], point, cpu)


def _write_task(
    matmul: Formula,
    finishes: list[Formula],
    place: dict[int, Expr],
    first: Expr,
    point: Point,
    cpu: Cpu,
) -> None:
    """Take the units from ``first`` on through one phase, for every sequence."""
    rows, lanes = point["rows"], min(BLOCK, cpu.lanes(matmul.stage.write.item_bytes))
    parts, (state, weight) = point["units"] // lanes, matmul.factors
    vectors = matmul.stage.size([_GATE]) * parts

    def column(vector: Expr, lane: Expr) -> dict[int, Expr]:
        return {_GATE: vector // parts, _UNIT: first + vector % parts * lanes + lane}

    with loop(matmul.extent(_ROW) // rows) as number:
        tile = RegisterTile(rows, vectors, lanes, cpu, dtype=matmul.dtype)
        tile.fill(lambda *_: 0)
        with loop(matmul.extent(_DEPTH)) as k:
            tile.multiply_add(
                lambda row, _: matmul.at(state, place | {_ROW: number * rows + row, _DEPTH: k}),
                lambda vector, lane: matmul.at(weight, place | column(vector, lane) | {_DEPTH: k}),
            )
        sums = scratch([rows, vectors, lanes], matmul.dtype)
        tile.drain(lambda *at: store(sums, at[:3], at[3]))
        with loop(rows) as row, loop(parts) as part:
            for finish in finishes:
                with loop(lanes, "vectorized") as lane:

                    def own(load: Any) -> Expr:
                        is_sum = load.source.same_as(matmul.buffer)
                        return sums[row, load.indices[-2] * parts + part, lane] if is_sum else load

                    at = place | {_ROW: number * rows + row, _ROW + 1: first + part * lanes + lane}
                    value = tvm_ffi.structural_map(finish.value(at), (tvm.ir.TensorLoad, own))
                    finish.store(at, value)
