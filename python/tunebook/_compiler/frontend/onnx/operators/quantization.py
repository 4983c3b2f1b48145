"""Quantising, dequantising, and the products of integer tensors."""

import numpy as np

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.sizes import RefusalError, has_value
from tunebook._compiler.frontend.builder.tensor import WIDER, Tensor
from tunebook._compiler.frontend.onnx.files import dtype_of
from tunebook._compiler.frontend.onnx.node import MICROSOFT, Node, converts, one_of
from tunebook._compiler.frontend.onnx.operators.convolution import convolve
from tunebook._compiler.frontend.onnx.operators.window import Window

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
    """Round values that are in steps already, add the zero point, and saturate."""
    whole = x.apply("round")
    whole = whole + zero.astype(x.dtype) if zero else whole
    limits = _NARROW_LIMITS.get(dtype) or arrays.limits(dtype)
    return whole.clip(*limits).astype(WIDER.get(dtype, dtype))


def quantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    return rounded(x / scale, zero, dtype)


def centred(x: Tensor, zero: Tensor | None) -> Tensor:
    is_zero = zero is None or (zero.is_constant and not zero.array.any())
    return x.astype("int32") if is_zero or not zero else x.astype("int32") - zero.astype("int32")


def dequantized(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return centred(x, zero).astype(scale.dtype) * scale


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
    return quantized(x, steps, zero and spread(zero, x, axis, block_size), dtype)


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
    return dequantized(x, steps, zero and spread(zero, x, axis, block_size))


@converts("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def extreme(kind: str) -> Tensor:
        # Rows first, so that threads can share the work.
        rows = arrays.reduce(kind, x, range(x.rank)[-1:], keep=False)
        return arrays.reduce(kind, rows, range(rows.rank), keep=False).apply(f"{kind}imum", 0)

    low, high = extreme("min"), extreme("max")
    scale = high.equals(low).where(1, (high - low) / 255)
    zero = rounded(0 - low / scale, None, "uint8")
    return quantized(x, scale, zero, "uint8"), scale, zero


def per_row(setting: Tensor | None, a: Tensor) -> Tensor | None:
    """Shape a setting of a matmul's left operand, of which a vector holds one for each row."""
    return spread(setting, a, -2) if setting and setting.rank == 1 else setting


def per_column(setting: Tensor | None) -> Tensor | None:
    return arrays.reshape(setting, []) if setting and _is_single(setting) else setting


def _exact_type(weights: Tensor, summed: tuple[int, ...]) -> str:
    """Return float32, whose kernels are faster, if it holds every sum with 8-bit values."""
    if not weights.is_constant:
        return "int32"
    largest = 255 * np.abs(weights.array).sum(summed, dtype="int64").max(initial=0)
    return "float32" if largest <= 2**24 else "int32"


@converts("MatMulInteger")
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    left, right = centred(a, per_row(a_zero, a)), centred(b, per_column(b_zero))
    dtype = _exact_type(right, (-2,)) if right.rank > 1 else "int32"
    return arrays.matmul(left.astype(dtype), right.astype(dtype)).astype("int32")


@converts("ConvInteger")
def integer_conv(
    node: Node, x: Tensor, weights: Tensor, zero: Tensor | None, weight_zero: Tensor | None
) -> Tensor:
    filters = centred(weights, weight_zero and spread(weight_zero, weights, 0))
    # Winograd's method, which a float 3x3 convolution may get, is not exact.
    dtype = "int32" if filters.shape[2:] == [3, 3] else _exact_type(filters, (*range(1, x.rank),))
    return centred_conv(node, x, zero, filters.astype(dtype)).astype("int32")


def centred_conv(node: Node, x: Tensor, zero: Tensor | None, filters: Tensor) -> Tensor:
    """Convolve a quantised image, less its zero point, in the type of the filters."""
    window, groups = Window.of(node, filters.shape[2:]), node.attribute("group", 1)
    image = centred(x, zero and spread(zero, x, 1)).astype(filters.dtype)
    return convolve(image, filters, window, groups)


def _unpacked(packed: Tensor, bits: int, count: int) -> Tensor:
    """Return the first ``count`` fields of each row of bytes, lowest bits first."""
    shifts = np.arange(0, 8, one_of("bits", bits, 2, 4, 8), dtype="uint8")
    fields = (packed.array[..., None] >> shifts) & np.uint8(2**bits - 1)
    return packed.graph.constant(fields.reshape(*packed.shape[:-1], -1)[..., :count])


@converts("MatMulNBits", domain=MICROSOFT)
def block_matmul(
    node: Node,
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
    bias: Tensor | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least that will do; sums are made in float32
) -> Tensor:
    node.only(weight_prepacked=0)
    graph, blocks = a.graph, -(-K // block_size)
    values = _unpacked(arrays.reshape(packed, [N, -1]), bits, K)
    if zeros is None:
        zeros = arrays.full(graph, [N, blocks], 2 ** (bits - 1), "uint8")
    elif not zeros.is_float:
        zeros = _unpacked(arrays.reshape(zeros, [N, -1]), bits, blocks)
    block_of = (
        arrays.strided(groups, 0, 0, K) if groups else graph.constant(np.arange(K) // block_size)
    )
    scales, zeros = (
        arrays.take(arrays.reshape(t, [N, blocks]), block_of, 1) for t in (scales, zeros)
    )
    weights = (values.astype(a.dtype) - zeros.astype(a.dtype)) * scales
    y = arrays.matmul(a, arrays.transpose(weights, [1, 0]))
    return y + bias if bias else y


@converts("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    gathered, blocked = table.axis(gather_axis), table.axis(quantize_axis)
    if gathered == blocked:
        raise RefusalError("it gathers along the axis of its blocks")
    if table.stored_dtype == "uint8":
        table = _unpacked(table, bits, table.shape[-1] * 8 // bits)
        middle = arrays.full(table.graph, scales.shape, 2 ** (bits - 1), "uint8")
        zeros = _unpacked(zeros, bits, scales.shape[-1]) if zeros else middle
    values, scales = (arrays.take(t, indices, gathered) for t in (table, scales))
    axis = blocked + (indices.rank - 1) * (blocked > gathered)
    zero = zeros and spread(arrays.take(zeros, indices, gathered), values, axis, block_size)
    return dequantized(values, spread(scales, values, axis, block_size), zero)
