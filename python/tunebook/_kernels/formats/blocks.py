"""Packs weights of 2, 4 or 8 bits that have a scale for each block.

Each lane has a 32-bit word of neighbouring weights, which are its *fields*. A float32 kernel shifts
one field after another into the top of a mantissa, which is cheaper than converting it. For an
integer kernel, four neighbours lie in the four bytes of a word, so that one shift and one mask give
an operand of a dot-product instruction.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from tunebook._ir.calls import Array
from tunebook._ir.statements import Expr, scalar
from tunebook._kernels.formats.packing import Packed, blocked
from tunebook._kernels.formats.quantized import QuantizedWeights

_MANTISSA_BITS, _EXPONENT_OF_ONE = 23, 127
#: An integer kernel needs blocks that are a multiple of this long.
SHORTEST_BLOCK = 16
_ROUNDED_BLOCK = 32
# If a matrix's largest scale lies between these, float16 is exact enough for all its scales.
_HALF_SCALES = 2**-12, 2**15


@dataclass(frozen=True)
class Blocks:
    """The layout of one matrix. Its tensors are the words, the scales and any zero points."""

    constants: Sequence[Any]
    channels: int
    lanes: int
    bits: int
    #: The blocks of an output channel, and the weights of a block.
    count: int
    length: int
    #: What was taken off each value, and off each zero point, to leave none negative.
    lowest: int
    #: The zero point of all blocks, unless each has its own.
    zero: float | None
    is_for_integers: bool

    def packed(self, notes: dict[str, str]) -> Packed:
        fields = 32 // self.bits
        steps = self.count, self.length // fields, fields
        return Packed(self.constants, self.channels, self.lanes, steps, self._weight, notes)

    def value(self, words: te.Tensor, block: Expr, depth: Expr, lane: Expr) -> Expr:
        """Return the whole number of one weight, as the model has it."""
        fields = 32 // self.bits
        word = words[block, depth // self.length, depth % self.length // fields, lane]
        field = word >> self._start(depth % fields).astype("uint32")
        return (field & scalar(2**self.bits - 1, "uint32")).astype("int32") + self.lowest

    def _start(self, place: Expr) -> Expr:
        """Return the lowest bit of a field."""
        place = place.astype("int32")
        return place % 4 * 8 + place // 4 * self.bits if self.is_for_integers else place * self.bits

    def _weight(
        self, tensors: Sequence[te.Tensor], block: Expr, axes: Sequence[Expr], lane: Expr
    ) -> Expr:
        part, word, place = axes
        step = tensors[1][block, part, lane].astype("float32")
        origin = tensors[2][block, part, lane].astype("float32") if self.zero is None else self.zero
        offset = step * (-(2.0**self.bits) - origin)
        return self._biased(tensors[0][block, part, word, lane], place) * step + offset

    def _biased(self, word: Expr, place: Expr) -> Expr:
        """Return a word's field plus ``2**bits``, as a float32."""
        bits, start, top = self.bits, self._start(place), _MANTISSA_BITS - self.bits
        # One of the two shifts is by nothing, once the loop over fields is unrolled. They are
        # worked out with a sign, since TVM's analysis of ranges fails on an unsigned difference.
        right, left = (tirx.max(shift, 0).astype("uint32") for shift in (start - top, top - start))
        mask, exponent = (2**bits - 1) << top, (_EXPONENT_OF_ONE + bits) << _MANTISSA_BITS
        field = (word >> right) << left & scalar(mask, "uint32")
        return tirx.reinterpret("float32", field | scalar(exponent, "uint32"))


def in_blocks(weights: QuantizedWeights, lanes: int, *, for_integers: bool) -> Blocks | None:
    """Pack weights that are ``[output channel, input channel]``, unless their blocks are odd."""
    (channels, depth), lowest = weights.values.shape, int(weights.values.min())
    span = int(weights.values.max()) - lowest
    bits = next(n for n in (2, 4, 8) if span < 2**n)
    fields, length = 32 // bits, weights.block[1]
    multiple = SHORTEST_BLOCK if for_integers else fields
    length = length if length < depth else -(-depth // multiple) * multiple
    if length % multiple:
        return None
    count = -(-depth // length)
    values = np.zeros((channels, count * length), "uint8")
    np.subtract(weights.values.view("uint8"), np.uint8(lowest % 256), out=values[:, :depth])
    # Neighbours are shifted into place a byte at a time, or four bytes at a time.
    units = values.view("<u4") if for_integers else values
    joined = units[:, :: 8 // bits].copy()
    for place in range(1, 8 // bits):
        joined |= units[:, place :: 8 // bits] << units.dtype.type(place * bits)
    words = joined.view("<u4").reshape(channels, count, length // fields)

    rows = np.arange(channels) // weights.block[0]
    scale = _smallest(weights.scale[rows], "float16")
    zeros = weights.zero[rows] - np.float32(lowest)
    zero = float(zeros.flat[0]) if (zeros == zeros.flat[0]).all() else None
    arrays = [words, scale] + ([_smallest(zeros, "uint8")] if zero is None else [])
    constants = [relax.const(blocked(array, lanes)) for array in arrays]
    return Blocks(constants, channels, lanes, bits, count, length, lowest, zero, for_integers)


def rounded_blocks(weights: Array) -> QuantizedWeights:
    """Round finite ``[output channel, input channel]`` to 8 bits, with a scale for each block."""
    channels, depth = weights.shape
    # With the channels last, NumPy works on whole rows at once.
    blocks = np.pad(weights.T, [(0, -depth % _ROUNDED_BLOCK), (0, 0)])
    blocks = blocks.reshape(-1, _ROUNDED_BLOCK, channels)
    scale = np.maximum(blocks.max(1), -blocks.min(1)) / np.float32(127)
    if _HALF_SCALES[0] < scale.max() < _HALF_SCALES[1]:
        halves = scale.astype("float16")
        scale = np.where(halves < scale, np.nextafter(halves, np.float16("inf")), halves)
    scale = np.where(scale > 0, scale, 1).astype("float32")
    blocks /= scale[:, None]
    values = np.rint(blocks, out=blocks).clip(-127, 127, out=blocks).astype("int8")
    values = values.reshape(-1, channels)[:depth].T
    return QuantizedWeights(values, np.zeros_like(scale.T), scale.T, (1, _ROUNDED_BLOCK))


def _smallest(setting: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        narrow = setting.astype(dtype)
    return narrow if np.array_equal(narrow, setting) else setting
