"""Quantising, dequantising, and the products of integer tensors."""

from typing import Any

import numpy as np
from tvm import te, tirx

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.kernels import reduction_axis
from tunebook._compiler.frontend.builder.sizes import has_value, is_fixed
from tunebook._compiler.frontend.builder.tensor import WIDER, Tensor
from tunebook._compiler.frontend.onnx.files import dtype_of
from tunebook._compiler.frontend.onnx.node import MICROSOFT, Node, converts
from tunebook._compiler.frontend.onnx.operators.convolution import convolve
from tunebook._compiler.frontend.onnx.operators.window import Window
from tunebook._ir.calls import BYTES
from tunebook._ir.statements import as_expr, scalar
from tunebook._kernels.formats.quantized import QuantizedWeights

_NARROW_LIMITS = {"int4": (-8, 7), "uint4": (0, 15)}


def _is_single(setting: Tensor) -> bool:
    return all(has_value(size, 1) for size in setting.shape)


def spread(setting: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """Shape a scale or a zero point, of the tensor, an axis or blocks, to broadcast over ``x``."""
    if _is_single(setting):
        return arrays.reshape(setting, [])
    if not block:
        return arrays.along(setting, x.axis(axis), x.rank)
    blocks = arrays.arange(x.graph, x.shape[x.axis(axis)]).apply("floor_divide", block)
    return arrays.take(setting, blocks, axis)


def rounded(x: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    """Round values that were divided by their scale, add the zero point, and saturate."""
    whole = x.apply("round")
    whole = whole + zero.astype(x.dtype) if zero else whole
    limits = _NARROW_LIMITS.get(dtype) or arrays.limits(dtype)
    return whole.clip(*limits).astype(WIDER.get(dtype, dtype))


def centred(x: Tensor, zero: Tensor | None) -> Tensor:
    is_zero = zero is None or (zero.is_constant and not zero.array.any())
    return x.astype("int32") if is_zero or not zero else x.astype("int32") - zero.astype("int32")


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,  # float32 at the least
    saturate: int = 1,  # for the 8-bit floats alone
) -> Tensor:
    dtype = zero.stored_dtype if zero else dtype_of(output_dtype) if output_dtype else "uint8"
    x = x.astype("float32")
    steps = spread(scale.astype("float32"), x, axis, block_size)
    return rounded(x / steps, zero and spread(zero, x, axis, block_size), dtype)


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,  # one of the floats that are computed as float32
) -> Tensor:
    steps = spread(scale, x, axis, block_size)
    y = centred(x, zero and spread(zero, x, axis, block_size)).astype(steps.dtype) * steps
    if y.is_constant and x.dtype in BYTES and x.rank > 1 and x.array.size:
        block = list(x.shape)
        if not _is_single(scale):
            block = [1] * x.rank if block_size else block
            block[x.axis(axis)] = block_size or 1
        counts = [-(-size // length) for size, length in zip(x.shape, block, strict=True)]
        zeros, scales = (
            np.broadcast_to(array.reshape(counts if array.size > 1 else -1), counts).astype("f4")
            for array in (zero.array if zero else np.zeros(1), scale.array)
        )
        y.quantized = QuantizedWeights(x.array, zeros, scales, tuple(block))
    return y


def _reach(x: Tensor) -> Tensor:
    """Return the largest of ``-x`` and the largest of ``x``.

    Both are found in each row while it is in cache, so that memory is passed over once.
    """
    x = x if x.rank else arrays.reshape(x, [1])
    along = reduction_axis(x.shape[-1])

    def reach(*at: Any) -> Any:
        sign = (2 * at[-1] - 1).astype(x.dtype)
        return te.max(x[(*at[:-1], along.var)] * sign, along)

    rows = x.graph.compute([*x.shape[:-1], 2], reach, "range")
    return arrays.reduce("max", rows, range(rows.rank - 1), keep=False)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ends, nothing, most = _reach(x), scalar(0, x.dtype), scalar(255, x.dtype)

    def side(place: int) -> Any:
        return tirx.max(ends[(as_expr(place),)], nothing)

    def step() -> Any:
        span = side(0) + side(1)
        return tirx.Select(span == nothing, scalar(1, x.dtype), span / most)

    def origin() -> Any:
        whole = tirx.min(tirx.nearbyint(side(0) / step()), most)
        return whole.astype("int32").astype("uint8")

    scale, zero = x.graph.compute([], step, "scale"), x.graph.compute([], origin, "zero_point")
    return rounded(x / scale, zero, "uint8"), scale, zero


def per_row(setting: Tensor | None, a: Tensor) -> Tensor | None:
    """Shape a setting of a matmul's left operand, of which a vector holds one for each row."""
    return spread(setting, a, -2) if setting and setting.rank == 1 else setting


def per_column(setting: Tensor | None) -> Tensor | None:
    return arrays.reshape(setting, []) if setting and _is_single(setting) else setting


@converts("MatMulInteger")
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    left, right = centred(a, per_row(a_zero, a)), centred(b, per_column(b_zero))
    # Only constant weights get integer kernels. Floats are faster, where they hold every sum.
    is_short = is_fixed(depth := a.shape[-1]) and depth * 255**2 <= 2**24
    dtype = "float32" if is_short and not (right.is_constant and right.rank == 2) else "int32"
    return arrays.matmul(left.astype(dtype), right.astype(dtype)).astype("int32")


@converts("ConvInteger")
def integer_conv(
    node: Node, x: Tensor, weights: Tensor, zero: Tensor | None, weight_zero: Tensor | None
) -> Tensor:
    filters = centred(weights, weight_zero and spread(weight_zero, weights, 0))
    window, groups = Window.of(node, filters.shape[2:]), node.attribute("group", 1)
    return convolve(centred(x, zero and spread(zero, x, 1)), filters, window, groups)
