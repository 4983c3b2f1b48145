"""Large transposes that change the last axis, a square at a time in registers.

Fused into its neighbours, such a transpose would have them load one element at a time.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import tvm
from tvm import relax, tirx, topi
from tvm.target import Target

from tunebook._ir.analysis import Stage
from tunebook._ir.calls import dtype_of, op_name, rewrite, shape_of
from tunebook._ir.formulas import formulas_of
from tunebook._ir.kernel_calls import ALONE
from tunebook._ir.squares import transpose
from tunebook._ir.statements import Expr, coordinates, held, loop
from tunebook._kernels.kind import Kind
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu, cpu_of

_LEAST_ELEMENTS = 2**15


def _suits(sizes: Sequence[int | None], order: Sequence[Any], cpu: Cpu) -> bool:
    """``sizes`` are the source's, and ``order`` has its axis for each axis of the result."""
    known = [size or 0 for size in sizes]
    is_large = math.prod(known) >= _LEAST_ELEMENTS and order[-1] != len(order) - 1
    return is_large and min(known[-1], known[order[-1]]) >= cpu.lanes(4)


def _order(stage: Stage) -> list[int]:
    return [stage.reads[0].plain.index(axis) for axis in stage.spatial]


class Transpose(Kind):
    name = family = "transpose"
    leads = True

    def __init__(self) -> None:
        self.knobs = {
            # Whether the squares go in the order of the result's memory, or of the source's.
            "by_result": [0, 1],
            # The squares that a job takes along the other tensor's rows.
            "squares": [1, 2, 4, 8],
            "parallel": [0, 1],
        }

    def guesses(self) -> list[Point]:
        usual = {"by_result": 0, "squares": 1, "parallel": 1}
        return [usual, usual | {"squares": 2}, usual | {"by_result": 1, "squares": 2}]

    @staticmethod
    def carve(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
        def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
            if op_name(call) != "permute_dims" or dtype_of(call) != "float32":
                return None
            sizes = shape_of(call.args[0]) or [None]
            order = [int(axis) % len(sizes) for axis in call.attrs.axes or ()]
            if not order or not _suits(sizes, order, cpu_of(target)):
                return None
            return builder.call_te(topi.transpose, call.args[0], order, primfunc_attrs=ALONE)

        return rewrite(mod, rule)

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        stage = stages[0]
        if len(stages) > 1 or len(stage.reads) != 1 or stage.reduced or not stage.spatial:
            return []
        (source,) = stage.reads
        is_permuted = len(source.plain) == len(stage.spatial) and {*source.plain} == {
            *stage.spatial
        }
        if not is_permuted or not stage.is_aligned(stage.write) or stage.write.dtype != "float32":
            return []
        sizes = [stage.extents[axis or 0] for axis in source.plain]
        return [cls()] if _suits(sizes, _order(stage), cpu) else []

    @staticmethod
    def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
        (formula,), lanes = formulas_of(func), cpu.lanes(4)
        stage = formula.stage
        # Among the result's axes, `across` is contiguous in the source and `down` in the result.
        order = [axis or 0 for axis in stage.reads[0].plain]
        across, down = order[-1], stage.spatial[-1]
        order, repeated = (list(stage.spatial), across) if point["by_result"] else (order, down)
        squares = min(point["squares"], stage.size([repeated]) // lanes)
        steps = {across: lanes, down: lanes} | {repeated: squares * lanes}
        counts = [formula.index(-(-stage.size([axis]) // steps.get(axis, 1))) for axis in order]
        kind = "parallel" if point["parallel"] else "serial"
        with loop(math.prod(counts), kind) as job, loop(formula.index(squares)) as square:
            start = dict(zip(order, coordinates(job, counts), strict=True))
            for axis, step in steps.items():  # a last, partial job overlaps the one before it
                start[axis] = tirx.min(start[axis] * step, stage.size([axis]) - step)
            start[repeated] += square * lanes
            start = {axis: held(index) for axis, index in start.items()}

            def place(row: Expr, column: Expr) -> dict[int, Expr]:
                moves = {down: formula.index(row), across: formula.index(column)}
                return start | {axis: start[axis] + move for axis, move in moves.items()}

            transpose(
                lanes,
                lambda row, column: formula.value(place(row, column)),
                lambda column, row, value: formula.store(place(row, column), value),
            )
