"""Stores float32 weights in 16 bits where that loses nothing.

The weights of a float16 or bfloat16 model are such, and so are those of a float32 model that was
exported from one. Earlier passes need know nothing of this, so long as they keep the values.
"""

import numpy as np
from tvm import tirx

from tunebook._ir.calls import Array
from tunebook._ir.statements import Expr
from tunebook._kernels.formats.table import BFLOAT16_WEIGHTS, FLOAT16_WEIGHTS, FLOAT32, Format
from tunebook._tvm.processor import Cpu

# Fewer weights than this stay in cache, and would save nothing.
_LEAST_WEIGHTS = 4096
#: How a float32 weight may be stored.
STORED_TYPES = tuple(format.weights for format in (FLOAT32, FLOAT16_WEIGHTS, BFLOAT16_WEIGHTS))


def _narrowest(weights: Array, cpu: Cpu) -> tuple[Format, Array]:
    # Some layers of a bfloat16 model fit float16 too. They keep the format of the others, so that
    # they share their kernels.
    bits = weights.view("uint32")  # a bfloat16 is the upper half of a float32
    if not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF:
        upper = np.empty_like(bits, "uint16")
        return BFLOAT16_WEIGHTS, np.right_shift(bits, 16, out=upper, casting="unsafe")
    if cpu.has_float16:
        with np.errstate(over="ignore"):
            halves = weights.astype("float16")
        if np.array_equal(halves, weights):
            return FLOAT16_WEIGHTS, halves
    return FLOAT32, weights


def narrowest(weights: Array, cpu: Cpu, least: int = _LEAST_WEIGHTS) -> tuple[Format, Array]:
    """Return the smallest float format that holds all the weights exactly, and them in its type."""
    if weights.size < least or _narrowest(weights.flat[:256], cpu)[0] is FLOAT32:
        return FLOAT32, weights
    return _narrowest(weights, cpu)


def widened(half: Expr) -> Expr:
    """Return the float32 that a stored weight stands for."""
    if str(half.dtype) == "uint16":
        return tirx.reinterpret("float32", half.astype("uint32") << tirx.const(16, "uint32"))
    return half.astype("float32")


def narrowed(weight: Expr, dtype: str) -> Expr:
    """Undo ``widened``."""
    if dtype == "uint16":
        return (tirx.reinterpret("uint32", weight) >> tirx.const(16, "uint32")).astype(dtype)
    return weight.astype(dtype)


def as_float32(stored: Array) -> Array:
    """Do to a whole array what ``widened`` does to one weight."""
    if stored.dtype == "uint16":
        return np.asarray(stored.astype("uint32") << 16).view("float32")
    return stored.astype("float32", copy=False)
