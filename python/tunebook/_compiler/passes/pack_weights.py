"""Stores constant weights in the order that a register tile reads them.

Output channels are cut into blocks of one vector, and each block is contiguous along the reduction.
The layout depends on the vector width alone, so a tuner is still free to choose any register tile.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx, topi
from tvm.target import Target

from tunebook._compiler.passes.calls import (
    Array,
    array_of,
    dtype_of,
    is_weights,
    op_name,
    rewrite,
    shape_of,
)
from tunebook._compiler.passes.flow import Flow, sizes_of
from tunebook._compiler.passes.operands import Operand, chosen_operand
from tunebook._compiler.passes.packing import ANCHOR, blocked, cropped
from tunebook._compiler.passes.winograd import by_winograd
from tunebook._schedules.sketch import divisors
from tunebook._tvm.processor import Cpu, cpu_of
from tunebook._tvm.statements import as_expr, scalar

#: For each convolution, the layouts of data, weights and result in which it can be packed.
_LAYOUTS = {
    "nn.conv1d": ("NWC", "OIW", "NWC"),
    "nn.conv2d": ("NHWC", "OIHW", "NHWC"),
    "nn.conv3d": ("NDHWC", "OIDHW", "NDHWC"),
}


def is_packable(call: Any) -> bool:
    return (
        op_name(call) in ("matmul", *_LAYOUTS)
        and is_weights(call.args[1])
        and dtype_of(call.args[0]) == dtype_of(call) == "float32"
        and bool(shape_of(call.args[0]))
        and shape_of(call) is not None
    )


def pack_weights(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    cpu, flow = cpu_of(target), Flow(mod)
    lanes = cpu.lanes(4)
    # The steps of an unrolled loop share their weights.
    pack_matrix = functools.cache(lambda matrix: relax.const(blocked(_array(matrix).T, lanes)))

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        if not is_packable(call):
            return None
        if op_name(call) in _LAYOUTS:
            return _convolution(builder, var, call, cpu, mod, flow)
        data, weights = (shape_of(arg) or [] for arg in call.args)
        if len(weights) != 2 or data[-1] != weights[0]:
            return None
        return _matmul(builder, call, pack_matrix(call.args[1]), lanes)

    return rewrite(mod, rule)


def _array(weights: Any) -> Array:
    array = array_of(weights)
    assert array is not None
    return array


def _matmul(builder: relax.BlockBuilder, call: Any, weights: Any, lanes: int) -> Any:
    columns = _array(call.args[1]).shape[1]

    def matmul(data: te.Tensor, packed: te.Tensor) -> te.Tensor:
        k = te.reduce_axis((0, data.shape[-1]), "k")

        def element(*index: Any) -> Any:
            *rows, j = index
            return te.sum(data[(*rows, k)] * packed[j // lanes, k, j % lanes], k)

        shape = (*data.shape[:-1], packed.shape[0] * lanes)
        return cropped(te.compute(shape, element, "matmul"), columns)

    return builder.call_te(matmul, call.args[0], weights, primfunc_attrs=ANCHOR)


def _widened_groups(weights: Array, groups: int, lanes: int) -> tuple[Array, int]:
    """Join groups, with zeros between them, until no vector of filters spans two."""
    filters, depth, *window = weights.shape
    each = filters // groups
    joined = next(n for n in divisors(groups) if n == groups or n * each % lanes == 0)
    if joined == 1:
        return weights, groups
    wide = np.zeros((groups // joined, joined, each, joined, depth, *window), "float32")
    parts = weights.reshape(groups // joined, joined, each, depth, *window)
    for place in range(joined):
        wide[:, place, :, place] = parts[:, place]
    return wide.reshape(filters, joined * depth, *window), groups // joined


def _read_through(
    operand: Operand, held: Mapping[Any, te.Tensor], sizes: list[int], padding: list[int]
) -> te.Tensor:
    """Return a padded image whose pixels come straight from the tensors that hold them."""
    rank = len(padding) // 2
    before, after = [0, *padding[:rank], 0], [0, *padding[rank:], 0]

    def element(*at: Any) -> Any:
        moved = [i - width for i, width in zip(at, before, strict=True)]
        tests = [tirx.all(moved[a] >= 0, moved[a] < sizes[a]) for a in range(1, rank + 1)]
        value = operand.element(held, moved)
        return (
            tirx.if_then_else(tirx.all(*tests), value, scalar(0, "float32"))
            if any(padding)
            else value
        )

    shape = [as_expr(sum(parts)) for parts in zip(sizes, before, after, strict=True)]
    return te.compute(shape, element, "padded")


def _convolution(
    builder: relax.BlockBuilder, var: Any, call: Any, cpu: Cpu, mod: tvm.IRModule, flow: Flow
) -> Any:
    attrs, weights, lanes = call.attrs, _array(call.args[1]), cpu.lanes(4)
    layouts = str(attrs.data_layout), str(attrs.kernel_layout), str(attrs.out_layout)
    if layouts != _LAYOUTS[op_name(call)]:
        return None
    filters, depth, *window = weights.shape
    groups, rank = int(attrs.groups), len(window)
    strides, dilation, padding = (
        [int(n) for n in values] for values in (attrs.strides, attrs.dilation, attrs.padding)
    )
    is_depthwise = depth == 1 and groups == filters
    if not is_depthwise:
        weights, groups = _widened_groups(weights, groups, lanes)
        depth = weights.shape[1]
    if (window, groups, strides, dilation) == ([3, 3], 1, [1, 1], [1, 1]) and not is_depthwise:
        replacement = by_winograd(builder, mod, flow, var, call, weights, cpu)
        if replacement is not None:
            return replacement

    sizes_in = sizes_of(call.args[0]) or []
    operand = chosen_operand(mod, flow, var, call, lanes, pads=any(padding))

    def convolve(*tensors: te.Tensor) -> te.Tensor:
        image, packed = tensors[0], tensors[-1]
        held = dict(zip(operand.sources, tensors, strict=False))
        if call.args[0] not in held:
            image = _read_through(operand, held, sizes_in, padding)
        elif any(padding):
            before, after = (0, *padding[:rank], 0), (0, *padding[rank:], 0)
            image = topi.nn.pad(image, before, after, name="padded")
        sizes = dict(zip(("rz", "ry", "rx")[-rank:], window, strict=True))
        sizes |= {} if is_depthwise else {"rc": depth}
        taps = [te.reduce_axis((0, as_expr(size)), name) for name, size in sizes.items()]

        def element(n: Any, *at: Any) -> Any:
            *places, o = at
            steps = zip(places, strides, taps, dilation, strict=False)
            pixel = n, *(place * stride + tap * gap for place, stride, tap, gap in steps)
            if is_depthwise:
                return te.sum(image[(*pixel, o)] * packed[(*taps, o)], taps)
            channel = taps[-1] if groups == 1 else o // (filters // groups) * depth + taps[-1]
            return te.sum(image[(*pixel, channel)] * packed[(o // lanes, *taps, o % lanes)], taps)

        channels = filters if is_depthwise else packed.shape[0] * lanes
        shape = *list(call.ty.shape.values)[:-1], channels
        return cropped(te.compute(shape, lambda *at: element(*at), "convolution"), filters)

    if is_depthwise:
        packed = np.ascontiguousarray(np.moveaxis(weights[:, 0], 0, -1))
    else:
        packed = blocked(np.moveaxis(weights, 1, -1), lanes)
    name = "depthwise_" * is_depthwise + op_name(call).removeprefix("nn.")
    return builder.call_te(
        convolve,
        *operand.sources,
        relax.const(packed),
        primfunc_name_hint=name,
        primfunc_attrs=ANCHOR,
    )
