"""The sketch of last resort, which asks nothing of a kernel's form."""

import contextlib

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import find
from tunebook._kernels.sketch import Point, Sketch, extent


class OuterLoops(Sketch):
    """For kernels of any other form: run each outermost loop in parallel, where TVM agrees."""

    name = family = "outer-loops"

    def __init__(self, mod: tvm.IRModule) -> None:
        kinds = {loop.kind for loop in find(mod["main"].body, tirx.For)}
        if tirx.ForKind.VECTORIZED not in kinds:
            self.shortcoming = "its loops are no plain nests, so they are not vectorised"
        self._is_parallel = tirx.ForKind.PARALLEL in kinds
        self.knobs = {"parallel": [0, 1]}

    def guesses(self) -> list[Point]:
        return [{"parallel": 1}]

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        sch, blocks, _ = self._begin(mod, point)
        for block in blocks if point["parallel"] and not self._is_parallel else []:
            loops = [loop for loop in sch.get_loops(block) if extent(sch, loop) != 1]
            with contextlib.suppress(tvm.s_tir.ScheduleError, IndexError):
                sch.parallel(loops[0])
        return sch
