"""The sketch for kernels that are bound by memory and whose sizes vary.

It makes loops like those of ``rows``, which needs fixed sizes to fuse and to peel them.
"""

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage
from tunebook._kernels import written
from tunebook._kernels.rows.rows import untiled
from tunebook._kernels.sketch import Point, Sketch


def sketches(mod: tvm.IRModule, stages: list[Stage] | None, target: Target) -> list[Sketch]:
    return [Lines(stages)] if stages and written.varies(mod) else []


class Lines(Sketch):
    name = family = "lines"
    serves_any_size = True

    def __init__(self, stages: list[Stage]) -> None:
        self._stages, self.shortcoming = stages, untiled(stages)
        self.knobs = {"vectors": [1, 2, 4], "parallel": [0, 1]}

    def guesses(self) -> list[Point]:
        return [{"vectors": 4, "parallel": 1}]

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        sch, blocks, _ = self._begin(mod, point)
        written.plan(sch, self._stages, blocks, self.name, point)
        return sch
