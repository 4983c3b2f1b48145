"""Gives a large transpose that changes the last axis a kernel of its own.

Fused into its neighbours, it would have them load one element at a time.
"""

import math
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from tunebook._compiler.passes.check_indices import SAFE_INDICES
from tunebook._ir.calls import dtype_of, op_name, rewrite, shape_of
from tunebook._ir.kernel_calls import call_kernel, handwritten
from tunebook._ir.statements import (
    Expr,
    Variable,
    as_expr,
    coordinates,
    loop,
    new_buffer,
    store,
    transpose,
    writing,
)
from tunebook._tvm.processor import Cpu, cpu_of

_LEAST_ELEMENTS = 2**15


def turn_in_registers(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    cpu = cpu_of(target)

    def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
        if (
            op_name(call) != "permute_dims"
            or call.attrs.axes is None
            or dtype_of(call) != "float32"
        ):
            return None
        sizes = [size or 0 for size in shape_of(call.args[0]) or [0]]
        order = [int(axis) % len(sizes) for axis in call.attrs.axes]
        if math.prod(sizes) < _LEAST_ELEMENTS or order[-1] == len(order) - 1:
            return None
        if min(sizes[-1], sizes[order[-1]]) < cpu.lanes(4):
            return None
        return call_kernel(builder, _kernel(sizes, order, cpu), [call.args[0]], [], "transpose")

    return rewrite(mod, rule)


def _kernel(sizes: list[int], order: list[int], cpu: Cpu) -> tirx.PrimFunc:
    source = new_buffer(sizes, "float32", "source")
    result = new_buffer([sizes[axis] for axis in order], "float32", "result")
    lanes, down, across = cpu.lanes(4), order[-1], len(sizes) - 1
    counts = [
        -(-size // lanes) if axis in (down, across) else size for axis, size in enumerate(sizes)
    ]
    with (
        writing() as builder,
        loop(math.prod(counts), "parallel" if cpu.cores > 1 else "serial") as step,
    ):
        start = coordinates(step, [as_expr(count) for count in counts])
        for axis in (down, across):  # a last, partial square overlaps the one before it
            start[axis] = tirx.min(start[axis] * lanes, sizes[axis] - lanes)
        start = [Variable(index).value for index in start]

        def place(row: Expr, column: Expr) -> list[Expr]:
            return [i + {down: row, across: column}.get(axis, 0) for axis, i in enumerate(start)]

        def put(column: Expr, row: Expr, value: Expr) -> None:
            store(result, tuple(place(row, column)[axis] for axis in order), value)

        transpose(lanes, lambda row, column: source[tuple(place(row, column))], put)
    return handwritten([source, result], builder.get()).with_attr(SAFE_INDICES, True)
