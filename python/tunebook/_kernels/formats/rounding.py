"""How floats become whole numbers, so that no int32 sum can overflow, whatever the data.

Each row of data is ``step * (whole - zero)``, and each output channel of weights ``step * whole``.

In 16 bits, a row is scaled to a Euclidean length of ``DATA_LENGTH`` and a channel to twice that.
By the Cauchy-Schwarz inequality their dot product is then below 2**31. The rows of one window share
a step, so there the lengths of a channel's taps add up to that limit.

In 8 bits, a row's range becomes 0 to 255, and a channel's largest weight becomes 127.
"""

import math

import numpy as np
from tvm import tirx

from tunebook._ir.calls import Array
from tunebook._ir.statements import Expr, scalar
from tunebook._kernels.formats.table import Format

DATA_LENGTH = 2**15 - 1
#: The longest sum that any format takes. Beyond it, a sum of bytes could overflow.
LONGEST_SUM = 2**16
# A little under 255 steps, as the zero point is rounded up.
_BYTE_STEPS = 254.25
# The inverse of a step must be finite. Data below this loses precision, as float32 soon does.
_SMALLEST_STEP = 1e-37
# Adding this rounds a float32 to a whole number, and leaves that number in its lowest bits.
_ROUNDER = 1.5 * 2**23


def rounded_weights(weights: Array, format: Format) -> tuple[Array, Array]:
    """Take finite ``[output channel, ..., input channel]``. Return whole numbers, and the steps.

    The input channels are padded with zeros to whole groups of the format.
    """
    channels, depth = len(weights), weights.shape[-1]
    weights = np.pad(weights, [(0, 0)] * (weights.ndim - 1) + [(0, -depth % format.group)])
    taps = weights.reshape(channels, -1, weights.shape[-1])
    largest = np.maximum(taps.max((1, 2)), -taps.min((1, 2)))
    largest[largest == 0] = 1
    taps /= largest[:, None, None]  # squares of these neither overflow nor all vanish
    most = np.iinfo(format.weights).max
    scales = np.full(channels, most, "float32")
    if format.data == "int16":
        lengths = np.sqrt(np.einsum("ctk,ctk->ct", taps, taps)).sum(1)
        limit = 2 * DATA_LENGTH - taps.shape[1] * _slack(depth)
        scales = np.minimum(scales, limit / np.maximum(lengths, 1))
    if format.saturates:  # 255 times the sum of a pair must fit in 16 bits
        pairs = np.abs(taps[..., 0::2] + taps[..., 1::2]).max((1, 2))
        scales = np.minimum(scales, most / np.maximum(pairs, 1))
    taps *= scales[:, None, None]
    whole = np.rint(taps, out=taps).astype(format.weights).reshape(weights.shape)
    return whole, (largest / scales).astype("float32")


def _slack(depth: int) -> float:
    """Return what rounding can add to a row's length: that of its entries, and that of its sum."""
    return math.sqrt(depth) / 2 + 1 + depth / 2**8


def step_for_length(length: Expr, depth: int) -> Expr:
    """Return the step for 16 bits. ``length`` may be float64, as it can exceed any float32."""
    share = scalar(1 / (DATA_LENGTH - _slack(depth)), str(length.ty.dtype))
    return _usable((length * share).astype("float32"))


def step_for_range(below: Expr, above: Expr) -> Expr:
    """Return the step for 8 bits, given how far a row reaches below zero and above it."""
    share = scalar(1 / _BYTE_STEPS, "float32")
    return _usable(below * share + above * share)


def _usable(step: Expr) -> Expr:
    """An infinite step becomes NaN, as it would give infinities of any sign."""
    return tirx.max(step + (step - step), scalar(_SMALLEST_STEP, "float32"))


def flushed(step: Expr) -> Expr:
    """Return 0 for the step of a row of zeros, as its products would be slow subnormal numbers."""
    return tirx.Select(step <= scalar(_SMALLEST_STEP, "float32"), scalar(0, "float32"), step)


def zero_point(below: Expr, step: Expr, dtype: str) -> Expr:
    """Return the byte that stands for zero, as a float."""
    return tirx.ceil(below / step) + scalar(int(np.iinfo(dtype).min), "float32")


def whole(value: Expr, scale: Expr, zero: Expr | None, dtype: str) -> Expr:
    """Round ``value * scale + zero``, which must fit the type. A NaN gives any number."""
    rounder = scalar(_ROUNDER, "float32")
    shifted = value * scale + (rounder if zero is None else zero + rounder)
    return tirx.reinterpret("int32", shifted).astype(dtype)
