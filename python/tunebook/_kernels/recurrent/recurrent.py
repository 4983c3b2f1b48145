"""The kind of kernel for recurrent layers: its knobs and its first guesses."""

import itertools
from typing import Self

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage
from tunebook._ir.formulas import formulas_of
from tunebook._kernels import register_tile
from tunebook._kernels.kind import Kind, settings_of
from tunebook._kernels.own_rounding import format_to_write
from tunebook._kernels.recurrent import layer, writer
from tunebook._kernels.recurrent.stages import BLOCK, DEPTH, DIRECTION, GATE, KIND, ROW, UNIT
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu

# A step with fewer multiplications than this is not worth waking other threads for.
_LEAST_PARALLEL_WORK = 2**16
# With more recurrent weights than this, the directions run one after the other, so that one's
# weights may stay in cache from step to step. With fewer they share each waking of the threads.
_MOST_WEIGHTS_TOGETHER = 2**17


class Recurrent(Kind):
    name = family = KIND
    serves_any_size = True
    layer = staticmethod(layer.layer)

    def __init__(self, func: tirx.PrimFunc, cpu: Cpu) -> None:
        self._matmuls = [formula.stage for formula in formulas_of(func) if formula.stage.reduced]
        stage, self._cpu, self._format = self._matmuls[0], cpu, format_to_write(func, cpu)
        self._lanes, batch = min(BLOCK, cpu.lanes(stage.write.item_bytes)), stage.extents[ROW]
        self.knobs = {
            # The register tile: sequences by hidden units, with all their gates.
            "rows": [n for n in range(1, 7) if n == 1 or (batch and batch % n == 0)],
            "units": [n for n in (2, 4, 8, BLOCK) if n >= self._lanes],
            "parallel": [0, 1],
        } | ({"together": [0, 1]} if stage.size([DIRECTION]) > 1 else {})

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        return [cls(func, cpu)] if settings_of(func) else []

    def guesses(self) -> list[Point]:
        gates = max(stage.size([GATE]) for stage in self._matmuls)
        weights = sum(stage.size([DIRECTION, GATE, UNIT, DEPTH]) for stage in self._matmuls)
        work = weights * self._matmuls[0].size([ROW]) // len(self._matmuls)

        def loads(tile: tuple[int, int]) -> tuple[bool, float]:
            """Return whether a tile spills, and its loads for each multiply-add."""
            rows, vectors = tile[0], gates * tile[1] // self._lanes
            spills = not register_tile.fits(rows, vectors, self._cpu, self._format)
            return spills, 1 / rows + 1 / vectors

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
        writer.write(func, point, cpu)
