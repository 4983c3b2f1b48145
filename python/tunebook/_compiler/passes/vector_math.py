"""Replaces float32 ``exp``, ``erf``, ``tanh`` and ``sigmoid`` with formulas that vectorise.

TVM calls the C library once for each lane of these. The formulas are minimax fits, within a
relative error of 5e-7 everywhere; results of ``exp`` below 2e-38 become zero. Infinities and NaN
come out as the C library gives them.

This is a step of building, after scheduling, so a kernel keeps its identity in a database.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import call_name, find

Expr = Any

_EXP = (1.0, 0.999999707, 0.499991495, 0.166676362, 0.0418979311, 0.00829031476)
_ERF = (
    (1.12837915, 0.189667117, 0.0526681238, 0.00373835908, 0.000285062567, 2.06647214e-06),
    (1.0, 0.501420888, 0.113819081, 0.0149143033, 0.00115737945, 3.82700282e-05),
)
_TANH = (
    (0.999999979, 0.133810291, 0.00349559208, 2.06091427e-05, 1.33547363e-08),
    (1.0, 0.467143447, 0.0258769975, 0.000328564108, 7.77659079e-07),
)
# Adding this rounds a float32 to a whole number, and leaves that number in its lowest bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# ln 2 in two parts. The first has few bits, so that its multiples are exact.
_LN2 = (0.693359375, -2.12194440e-4)


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


def _let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """Name a value, since TVM's passes would walk a shared expression once for each use."""
    var = tirx.Var("t", "float32")
    return tirx.Let(var, value, body(var))


def _clamp(x: Expr, low: float, high: float) -> Expr:
    # In this order a NaN passes through, even where stock TVM builds the kernel.
    return tirx.Min(_number(high), tirx.Max(_number(low), x))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    value = _number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = value * x + _number(coefficient)
    return value


def _exp(x: Expr) -> Expr:
    """exp(x) = 2 exp(r) 2^(n-1). Halving the power keeps the largest results finite."""

    def scaled(t: Expr, rounded: Expr) -> Expr:
        r = _let(rounded - _number(_ROUNDER), lambda n: n * -_LN2[1] + (n * -_LN2[0] + t))
        bits = tirx.shift_left(tirx.reinterpret("int32", rounded) + 126, 23)
        doubled = _let(r, lambda v: _polynomial(v, [2 * c for c in _EXP]))
        return doubled * tirx.reinterpret("float32", bits)

    return _let(
        _clamp(x, -87.3, 89.0),
        lambda t: _let(t * _number(1.44269504) + _number(_ROUNDER), lambda n: scaled(t, n)),
    )


def _s_curve(x: Expr, limit: float, fraction: tuple[Sequence[float], Sequence[float]]) -> Expr:
    """An odd function that is 1 beyond ``limit``, as x P(x^2) / Q(x^2)."""
    p, q = fraction
    value = _let(
        _clamp(x, -limit, limit),
        lambda t: _let(t * t, lambda s: t * _polynomial(s, p) / _polynomial(s, q)),
    )
    return _clamp(value, -1.0, 1.0)


_FORMULAS: dict[str, Callable[[Expr], Expr]] = {
    "exp": _exp,
    "erf": lambda x: _s_curve(x, 3.9, _ERF),
    "tanh": lambda x: _s_curve(x, 9.0, _TANH),
    "sigmoid": lambda x: _number(1) / (_number(1) + _exp(-x)),
}


def _without_division(x: Expr) -> Expr:
    """Dividing is slow, and an argument's last bit matters no more than the formula's error."""
    is_scaled = isinstance(x, tirx.Div) and isinstance(x.b, tirx.FloatImm) and abs(x.b.value) > 1e-9
    return x.a * _number(1 / x.b.value) if is_scaled else x


def _replace(call: Expr) -> Expr:
    name = call_name(call)
    if (name not in _FORMULAS and name != "pow") or str(call.ty.dtype) != "float32":
        return call
    # LLVM works a constant out itself, and TVM's simplifier can fail on a formula of constants.
    if not find(call.args, tirx.Var) and not find(call.args, tvm.ir.TensorLoad):
        return call
    if name != "pow":
        return _FORMULAS[name](_without_division(call.args[0]))
    base, power = call.args
    is_cube = isinstance(power, tirx.FloatImm) and power.value == 3
    return _let(base, lambda v: v * v * v) if is_cube else call


def _rounded(cast: Expr) -> Expr:
    """Round a float that has been clipped to small bounds, with one addition."""
    call = cast.value
    if str(cast.ty.dtype) != "int32" or str(call.ty.dtype) != "float32":
        return cast
    if not isinstance(call, tvm.ir.Call) or call_name(call) not in ("nearbyint", "round"):
        return cast
    (upper,) = call.args
    if not isinstance(upper, tirx.Min) or not isinstance(upper.a, tirx.Max):
        return cast
    if not all(isinstance(b, tirx.FloatImm) and abs(b.value) < 2**21 for b in (upper.b, upper.a.b)):
        return cast
    return tirx.reinterpret("int32", upper + _number(_ROUNDER)) - _ROUNDER_BITS


def with_vector_math(func: tirx.PrimFunc) -> tirx.PrimFunc:
    # TVM rounds to bfloat16 by repeating the operand, and cannot build a named value twice.
    if any(str(cast.ty.dtype) == "bfloat16" for cast in find(func.body, tirx.Cast)):
        return func
    body = tvm_ffi.structural_map(func.body, (tvm.ir.Call, _replace))
    return func.with_body(tvm_ffi.structural_map(body, (tirx.Cast, _rounded)))
