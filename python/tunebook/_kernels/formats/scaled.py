"""Follows float tensors that are only integers, scaled and shifted by constants."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm_ffi
from tvm import relax

from tunebook._ir.calls import BYTES, Array, array_of, dtype_of, op_name
from tunebook._ir.flow import sizes_of

# A longer sum would read more bytes than the floats that it stands for.
_MOST_TERMS = 3


@dataclass(frozen=True)
class Term:
    """Stands for ``(values - zero) * scale``. The constants broadcast over the values."""

    values: Any
    zero: Array
    scale: Array


@dataclass(frozen=True)
class Scaled:
    """The sum of some terms and a shift, clipped to two bounds."""

    terms: tuple[Term, ...]
    shift: Array
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def of(values: Any, zero: Any = 0.0, scale: Any = 1.0) -> "Scaled":
        term = Term(values, np.asarray(zero, "float64"), np.asarray(scale, "float64"))
        return Scaled((term,), np.zeros(()))

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    @property
    def quantized(self) -> Term | None:
        """The term, if this is no more than bytes with one zero point and one positive scale."""
        term = self.terms[0]
        is_alone = len(self.terms) == 1 and not self.is_clipped and not self.shift.any()
        is_uniform = term.zero.size == term.scale.size == 1 and bool(term.scale > 0)
        return term if is_alone and is_uniform and dtype_of(term.values) in BYTES else None

    def times(self, factor: Array) -> "Scaled | None":
        terms = tuple(replace(term, scale=term.scale * factor) for term in self.terms)
        if not self.is_clipped:
            return Scaled(terms, self.shift * factor)
        if factor.size > 1 or not factor > 0:
            return None
        return Scaled(
            terms, self.shift * factor, self.low * factor.item(), self.high * factor.item()
        )

    def floats(self, builder: relax.BlockBuilder) -> Any:
        """Emit the first term, rounded just as dequantising rounds it."""
        term = self.terms[0]
        result = builder.emit(relax.op.astype(term.values, "float32"))
        if term.zero.any():
            result = builder.emit(relax.op.subtract(result, _constant(term.zero)))
        return builder.emit(relax.op.multiply(result, _constant(term.scale)))

    def rounded(self, builder: relax.BlockBuilder, zero: Array, limits: Any, dtype: str) -> Any:
        """Emit ``clip(round(self) + zero, *limits)``, with one multiply-add for each term."""
        low, high = limits
        if self.is_clipped:
            low, high = np.clip(np.round([self.low, self.high]) + zero.item(), low, high).tolist()
        shift = self.shift + zero - sum(term.zero * term.scale for term in self.terms)
        first, *others = self.terms
        is_same = not others and (first.scale == 1).all() and not shift.any()
        is_whole_range = (low, high) == (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if is_same and is_whole_range and dtype_of(first.values) == dtype:
            return first.values
        emit, op, result = builder.emit, relax.op, _constant(shift)
        for term in self.terms:
            floats = emit(op.astype(term.values, "float32"))
            result = emit(op.add(emit(op.multiply(floats, _constant(term.scale))), result))
        result = emit(op.maximum(result, relax.const(low, "float32")))
        result = emit(op.minimum(result, relax.const(high, "float32")))
        return emit(op.astype(emit(op.astype(emit(op.round(result)), "int32")), dtype))


def _constant(value: Array) -> Any:
    """A number of rank 0 would be written into the kernel, and no two layers would share one."""
    return relax.const(np.atleast_1d(value).astype("float32"))


def finite_constant(expr: Any) -> Array | None:
    value = array_of(expr)
    is_finite = value is not None and np.isfinite(value).all()
    return value.astype("float64") if value is not None and is_finite else None


def followed(call: Any, known: dict[Any, Scaled]) -> Scaled | None:
    """Return what a call gives, if that is scaled integers. ``known`` has the earlier variables."""
    name, dtype = op_name(call), dtype_of(call)
    if dtype not in ("int32", "float32") or not sizes_of(call):
        return None
    if name == "astype":
        source = call.args[0]
        if dtype_of(source) == "int32" and dtype == "float32":
            return known.get(source) or Scaled.of(source)
        return Scaled.of(source) if dtype_of(source) in BYTES else None
    if name == "nn.relu" and dtype == "float32" and call.args[0] in known:
        return _clipped(known[call.args[0]], 0, math.inf)
    if name not in ("add", "subtract", "multiply", "divide", "maximum", "minimum"):
        return None
    left, right = call.args
    if name in ("add", "multiply", "maximum", "minimum") and left not in known:
        left, right = right, left
    if left not in known or not tvm_ffi.structural_equal(left.ty, call.ty):
        return None
    before, value = known[left], finite_constant(right)
    if dtype == "int32":
        (term,) = before.terms
        is_centred = name == "subtract" and value is not None and not term.zero.any()
        return Scaled.of(term.values, value) if is_centred else None
    if value is not None:
        return _with_constant(name, before, value)
    if name != "add" or right not in known or not tvm_ffi.structural_equal(right.ty, call.ty):
        return None
    terms = before.terms + known[right].terms
    is_plain = len(terms) <= _MOST_TERMS and not (before.is_clipped or known[right].is_clipped)
    return Scaled(terms, before.shift + known[right].shift) if is_plain else None


def _with_constant(name: str, before: Scaled, value: Array) -> Scaled | None:
    if name == "multiply":
        return before.times(value)
    if name == "divide":
        if not value.all():
            return None
        # Dividing, and not multiplying by the inverse, leaves a scale that cancels at exactly 1.
        quotient = before.times(1 / value)
        terms = tuple(replace(term, scale=term.scale / value) for term in before.terms)
        return quotient and replace(quotient, terms=terms)
    if name in ("add", "subtract"):
        shift = before.shift + (value if name == "add" else -value)
        return None if before.is_clipped else replace(before, shift=shift)
    if value.size > 1:
        return None
    bounds = (value.item(), math.inf) if name == "maximum" else (-math.inf, value.item())
    return _clipped(before, *bounds)


def _clipped(before: Scaled, low: float, high: float) -> Scaled:
    low, high = np.clip([before.low, before.high], low, high).tolist()
    return replace(before, low=low, high=high)
