"""Keeps weights of 2, 4 or 8 bits packed, in a matmul whose other operand is float.

Each lane has a 32-bit word of neighbouring weights. A kernel shifts one field after another into
the top of a float's mantissa, which is cheaper than converting it, and then scales that float.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.target import Target

from tunebook._ir.calls import Array, calls, dtype_of, op_name, rewrite, shape_of
from tunebook._ir.flow import Flow
from tunebook._ir.kernel_calls import ANCHOR
from tunebook._ir.statements import Expr, as_expr, scalar
from tunebook._kernels.dense import operators
from tunebook._kernels.formats.packing import Packed, blocked
from tunebook._kernels.formats.quantized import QuantizedWeights, quantized_weights
from tunebook._tvm.processor import cpu_of

_MANTISSA_BITS, _EXPONENT_OF_ONE = 23, 127


def pack_blocks(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    if not any(op_name(call) == "call_tir" and quantized_weights(mod, call) for call in calls(mod)):
        return mod
    flow, cpu = Flow(mod), cpu_of(target)

    def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
        if op_name(call) != "matmul" or dtype_of(call) != "float32" or call.args[1].ty.ndim != 2:
            return None
        weights = quantized_weights(mod, flow.value(call.args[1]))
        if weights is None or (shape_of(call.args[0]) or [None])[-1] != len(weights.values):
            return None
        lanes = cpu.block_lanes(weights.values.shape[1])
        if (packed := _packed(weights.transposed((1, 0)), lanes)) is None:
            return None
        formula = functools.partial(_matmul, packed)
        return builder.call_te(
            formula,
            call.args[0],
            *packed.constants,
            primfunc_name_hint="block_matmul",
            primfunc_attrs=ANCHOR,
        )

    return rewrite(mod, rule)


def _matmul(packed: Packed, data: te.Tensor, *tensors: te.Tensor) -> te.Tensor:
    *rows, depth = data.shape
    whole, source = int(np.prod(packed.steps)), data
    if whole > int(depth):
        data = te.compute(
            (*rows, as_expr(whole)),
            lambda *at: tirx.if_then_else(at[-1] < depth, source[at], scalar(0, "float32")),
            "padded",
        )
    return operators.matmul(data, packed, tensors)


def _packed(weights: QuantizedWeights, lanes: int) -> Packed | None:
    """Pack weights that are ``[output channel, input channel]``, unless their blocks are odd."""
    (channels, depth), lowest = weights.values.shape, int(weights.values.min())
    bits = next(n for n in (2, 4, 8) if int(weights.values.max()) - lowest < 2**n)
    fields, length = 32 // bits, weights.block[1]
    length = length if length < depth else -(-depth // fields) * fields
    if length % fields:
        return None
    blocks = -(-depth // length)
    values = np.zeros((channels, blocks * length), "uint8")
    np.subtract(weights.values, np.int16(lowest), out=values[:, :depth], casting="unsafe")
    octets = np.zeros((channels, blocks * length * bits // 8), "uint8")
    for place in range(8 // bits):
        octets |= values[:, place :: 8 // bits] << np.uint8(place * bits)
    words = octets.view("<u4").reshape(channels, blocks, length // fields)

    rows = np.arange(channels) // weights.block[0]
    scale = _smallest(weights.scale[rows], "float16")
    zero = weights.zero[rows] - np.float32(lowest)
    common = float(zero.flat[0]) if (zero == zero.flat[0]).all() else None
    arrays = [words, scale] + ([_smallest(zero, "uint8")] if common is None else [])

    def weight(tensors: Sequence[te.Tensor], block: Expr, axes: Sequence[Expr], lane: Expr) -> Expr:
        part, word, place = axes
        step = tensors[1][block, part, lane].astype("float32")
        origin = tensors[2][block, part, lane].astype("float32") if common is None else common
        offset = step * (-(2.0**bits) - origin)
        return _biased(tensors[0][block, part, word, lane], place, bits) * step + offset

    constants = [relax.const(blocked(array, lanes)) for array in arrays]
    return Packed(constants, channels, lanes, (blocks, length // fields, fields), weight)


def _smallest(setting: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        narrow = setting.astype(dtype)
    return narrow if np.array_equal(narrow, setting) else setting


def _biased(word: Expr, place: Expr, bits: int) -> Expr:
    """Return a word's field plus ``2**bits``, as a float32."""
    start, top = place.astype("int32") * bits, _MANTISSA_BITS - bits
    # One of the two shifts is by nothing, once the loop over fields is unrolled. They are worked
    # out with a sign, since TVM's analysis of ranges fails on an unsigned difference.
    right, left = (tirx.max(shift, 0).astype("uint32") for shift in (start - top, top - start))
    moved = (word >> right) << left
    mask, exponent = (2**bits - 1) << top, (_EXPONENT_OF_ONE + bits) << _MANTISSA_BITS
    return tirx.reinterpret("float32", moved & scalar(mask, "uint32") | scalar(exponent, "uint32"))
