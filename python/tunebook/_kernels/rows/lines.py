"""The sketch for kernels that are bound by memory and whose sizes vary.

It makes loops like those of ``rows``, which needs fixed sizes to fuse and to peel them.
"""

from typing import Self

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage
from tunebook._ir.formulas import formulas_of
from tunebook._kernels.kind import Kind, varies
from tunebook._kernels.rows.layout import is_worth_inlining, untiled
from tunebook._kernels.rows.writer import write_lines
from tunebook._kernels.sketch import Point, try_inline
from tunebook._tvm.processor import Cpu


class Lines(Kind):
    name = family = "lines"
    serves_any_size = True

    def __init__(self, stages: list[Stage]) -> None:
        self._stages, self.shortcoming = stages, untiled(stages)
        self.knobs = {"vectors": [1, 2, 4], "parallel": [0, 1]}

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        return [cls(stages)] if varies(func) else []

    def guesses(self) -> list[Point]:
        return [{"vectors": 4, "parallel": 1}]

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        sch, blocks, _ = self._begin(mod, point)
        for stage, block in zip(self._stages, blocks, strict=True):
            if is_worth_inlining(stage, self._stages):
                try_inline(sch, block)
        self._note(sch, blocks, point)
        return sch

    @staticmethod
    def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
        write_lines(formulas_of(func), cpu, point["vectors"], bool(point["parallel"]))
