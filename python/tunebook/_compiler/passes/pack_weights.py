"""Stores constant weights in the order that a register tile reads them.

Output channels are cut into blocks of one vector, and each block is contiguous along the reduction.
The layout depends on the vector width alone, so a tuner is still free to choose any register tile.
"""

import functools
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, topi
from tvm.target import Target

from tunebook._compiler.passes import winograd
from tunebook._compiler.passes.calls import (
    Array,
    array_of,
    dtype_of,
    is_weights,
    op_name,
    rewrite,
    shape_of,
)
from tunebook._compiler.passes.packing import ANCHOR, blocked, cropped
from tunebook._tvm.processor import cpu_of


def is_packable(call: Any) -> bool:
    return (
        op_name(call) in ("nn.conv2d", "matmul")
        and is_weights(call.args[1])
        and dtype_of(call.args[0]) == dtype_of(call) == "float32"
        and bool(shape_of(call.args[0]))
        and shape_of(call) is not None
    )


def pack_weights(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    lanes = cpu_of(target).lanes(4)
    # The steps of an unrolled loop share their weights.
    pack_matrix = functools.cache(lambda matrix: relax.const(blocked(_array(matrix).T, lanes)))

    def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
        if not is_packable(call):
            return None
        if op_name(call) == "nn.conv2d":
            return _convolution(builder, call, lanes)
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


def _convolution(builder: relax.BlockBuilder, call: Any, lanes: int) -> Any:
    attrs, weights = call.attrs, _array(call.args[1])
    layouts = str(attrs.data_layout), str(attrs.kernel_layout), str(attrs.out_layout)
    if layouts != ("NHWC", "OIHW", "NHWC"):
        return None
    filters, depth, height, width = weights.shape
    groups, out_shape = int(attrs.groups), list(call.ty.shape.values)
    strides, dilation = [int(n) for n in attrs.strides], [int(n) for n in attrs.dilation]
    top, left, bottom, right = (int(n) for n in attrs.padding)
    is_depthwise = depth == 1 and groups == filters
    if groups > 1 and not is_depthwise and filters // groups % lanes:
        return None  # one vector would span two groups
    if (height, width, groups, strides, dilation) == (3, 3, 1, [1, 1], [1, 1]):
        tile = winograd.best_tile(shape_of(call), depth, lanes)
        if tile:
            return winograd.convolve(builder, call, weights, (top, left), tile, lanes)

    def convolve(image: te.Tensor, packed: te.Tensor) -> te.Tensor:
        if top or left or bottom or right:
            image = topi.nn.pad(image, (0, top, left, 0), (0, bottom, right, 0), name="padded")
        sizes = {"ry": height, "rx": width} | ({} if is_depthwise else {"rc": depth})
        taps = [
            te.reduce_axis((0, tvm.tirx.const(size, "int64")), name) for name, size in sizes.items()
        ]

        def element(n: Any, y: Any, x: Any, o: Any) -> Any:
            pixel = (
                n,
                y * strides[0] + taps[0] * dilation[0],
                x * strides[1] + taps[1] * dilation[1],
            )
            if is_depthwise:
                return te.sum(image[(*pixel, o)] * packed[(*taps, o)], taps)
            channel = taps[2] if groups == 1 else o // (filters // groups) * depth + taps[2]
            return te.sum(image[(*pixel, channel)] * packed[(o // lanes, *taps, o % lanes)], taps)

        channels = filters if is_depthwise else packed.shape[0] * lanes
        return cropped(te.compute((*out_shape[:3], channels), element, "convolution"), filters)

    if is_depthwise:
        packed = np.ascontiguousarray(weights[:, 0].transpose(1, 2, 0))
    else:
        packed = blocked(weights.transpose(0, 2, 3, 1), lanes)
    name = "depthwise_conv2d" if is_depthwise else "conv2d"
    return builder.call_te(
        convolve, call.args[0], relax.const(packed), primfunc_name_hint=name, primfunc_attrs=ANCHOR
    )
