"""Stores constant float weights in the order that a register tile reads them."""

import functools
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, topi
from tvm.target import Target

from tunebook._compiler.passes.lower_take import takes_rows
from tunebook._ir.calls import (
    Array,
    array_of,
    calls,
    dtype_of,
    op_name,
    rewrite,
    shape_of,
    values_of,
)
from tunebook._ir.flow import Flow, sizes_of
from tunebook._ir.kernel_calls import ANCHOR, INJECTIVE
from tunebook._ir.statements import scalar
from tunebook._kernels.dense import operators
from tunebook._kernels.dense.operators import LAYOUTS, Window, is_packable
from tunebook._kernels.formats import halves
from tunebook._kernels.formats.packing import Packed, pack
from tunebook._kernels.operands import chosen_operand, padded
from tunebook._tvm.processor import Cpu, cpu_of


def pack_weights(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    cpu, flow = cpu_of(target), Flow(mod)
    matrices = [call.args[1] for call in calls(mod) if operators.is_dense_matmul(call)]

    @functools.cache  # the steps of an unrolled loop share their weights
    def pack_matrix(matrix: Any) -> Packed:
        weights = values_of(matrix)
        return _packed(weights.reshape(weights.shape[-2:]).T, cpu)

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        if operators.is_dense_matmul(call):
            return _matmul(builder, call.args[0], pack_matrix(call.args[1]))
        if op_name(call) in LAYOUTS and is_packable(call):
            return _convolution(builder, var, call, cpu, mod, flow)
        if takes_rows(mod, call) and (tied := _tied(call.args[1][0], matrices)) is not None:
            return _rows(builder, call.args[1][1], pack_matrix(tied), dtype_of(call) or "")
        return None

    return rewrite(mod, rule)


def _packed(weights: Array, cpu: Cpu) -> Packed:
    """Pack weights that are ``[output channel, ..., input channel]``."""
    format, stored = halves.narrowest(weights, cpu)
    return pack(stored, format, cpu.block_lanes(len(stored)))


def _matmul(builder: relax.BlockBuilder, data: Any, packed: Packed) -> Any:
    def matmul(data: te.Tensor, *tensors: te.Tensor) -> te.Tensor:
        return operators.matmul(data, packed, tensors)

    return builder.call_te(matmul, data, *packed.constants, primfunc_attrs=ANCHOR)


def _tied(table: Any, matrices: list[Any]) -> Any:
    """Return the matrix whose columns are the table's rows, as in a language model's last layer."""
    turned = [m for m in matrices if shape_of(m) == (shape_of(table) or [])[::-1]]
    rows = array_of(table) if turned and dtype_of(table) in halves.STORED_TYPES else None
    if rows is None:
        return None
    bits = halves.as_float32(rows).view("uint32")
    return next((m for m in turned if np.array_equal(values_of(m).view("uint32").T, bits)), None)


def _rows(builder: relax.BlockBuilder, indices: Any, packed: Packed, dtype: str) -> Any:
    """Look rows of a table up among packed weights, so that the library holds them once."""

    def take(indices: te.Tensor, *tensors: te.Tensor) -> te.Tensor:
        def element(*at: Any) -> Any:
            row = indices(*at[:-1])
            # A row that only fills the last block must be out of range, as it was in the table.
            row = tvm.tirx.Select(row < packed.channels, row, row + packed.lanes)
            weight = packed.weight(tensors, row // packed.lanes, at[-1:], row % packed.lanes)
            return halves.narrowed(weight, dtype)

        return te.compute((*indices.shape, *packed.steps), element, "take")

    return builder.call_te(take, indices, *packed.constants, primfunc_attrs=INJECTIVE)


def _convolution(
    builder: relax.BlockBuilder, var: Any, call: Any, cpu: Cpu, mod: tvm.IRModule, flow: Flow
) -> Any:
    weights, groups, lanes = values_of(call.args[1]), int(call.attrs.groups), cpu.lanes(4)
    if (window := Window.of(call, weights)) is None:
        return None
    padding, rank, packed = window.padding, len(window.sizes), None
    if operators.is_depthwise(weights, groups):
        constants = [relax.const(np.ascontiguousarray(np.moveaxis(weights[:, 0], 0, -1)))]
    else:
        weights, groups = operators.widened_groups(weights, groups, lanes)
        packed = _packed(np.moveaxis(weights, 1, -1), cpu)
        constants = list(packed.constants)

    sizes = sizes_of(call.args[0]) or []
    operand = chosen_operand(mod, flow, var, call, lanes, pads=any(padding))

    def convolve(*tensors: te.Tensor) -> te.Tensor:
        image, held = tensors[0], dict(zip(operand.sources, tensors, strict=False))
        if call.args[0] not in held:
            element = functools.partial(operand.element, held)
            image = padded(element, sizes, padding, scalar(0, "float32"))
        elif any(padding):
            before, after = (0, *padding[:rank], 0), (0, *padding[rank:], 0)
            image = topi.nn.pad(image, before, after, name="padded")
        if packed is None:
            return operators.depthwise(image, window, tensors[-1])
        return operators.convolution(
            image, window, (groups, weights.shape[1]), packed, tensors[-1:]
        )

    name = "depthwise_" * (packed is None) + op_name(call).removeprefix("nn.")
    return builder.call_te(
        convolve, *operand.sources, *constants, primfunc_name_hint=name, primfunc_attrs=ANCHOR
    )
