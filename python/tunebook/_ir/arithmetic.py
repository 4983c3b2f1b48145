"""Makes TVM compute a kernel's floats as IEEE 754 says, and lets its integers wrap around.

TVM's simplifier is made for indices. It assumes that no float is NaN or infinite, that floats add
exactly, and that no integer overflows. So it folds ``x == x``, ``x * 0`` and ``(x + c) - c``, and
its ``max`` and ``min`` drop a NaN.

Just before lowering, operands are therefore hidden in a bit cast to their own type. The simplifier
cannot see through that, and the code generators make no instruction of it. Kernels are scheduled
and stored without these casts, so they keep their identity in a database.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import call_name
from tunebook._ir.statements import Expr, is_variable

_ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
_EXTREMES = (tirx.Max, tirx.Min)
_BINARY = (
    *(*_ARITHMETIC, *_COMPARISONS, *_EXTREMES, tirx.Mod, tirx.FloorDiv, tirx.FloorMod),
    *(
        tirx.And,
        tirx.Or,
        tirx.BitwiseAnd,
        tirx.BitwiseOr,
        tirx.BitwiseXor,
        tirx.LShift,
        tirx.RShift,
    ),
)
_ROUNDINGS = ("round", "nearbyint", "floor", "ceil", "trunc")


def with_exact_arithmetic(func: tirx.PrimFunc, *, is_llvm: bool) -> tirx.PrimFunc:
    rewriter = _Rewriter(is_llvm)
    kinds = {
        **dict.fromkeys(_BINARY, rewriter.binary),
        tvm.ir.TensorLoad: rewriter.load,
        tvm.ir.Call: rewriter.call,
        tirx.Cast: rewriter.cast,
        tirx.Select: lambda e: rewriter.note(e, e.condition, e.true_value, e.false_value),
        **dict.fromkeys((tirx.Not, tirx.BitwiseNot), lambda e: rewriter.note(e, e.a)),
        tirx.Let: lambda e: _let(e.var, e.value, e.body) if _is_float(e.value) else e,
    }
    return func.with_body(tvm_ffi.structural_map(func.body, list(kinds.items())))


def revealed(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Take the casts out again once TVM has done simplifying. C cannot cast a literal's bits."""

    def reveal(call: Expr) -> Expr:
        is_needless = call_name(call) == "reinterpret" and _dtype(call.args[0]) == _dtype(call)
        return call.args[0] if is_needless else call

    return func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, reveal)))


def _dtype(expr: Expr) -> str:
    return str(getattr(expr.ty, "dtype", ""))


def _is_float(expr: Expr) -> bool:
    return _dtype(expr) in ("float16", "float32", "float64")


def _is_integer(expr: Expr) -> bool:
    """Vectors do not count: only our own kernels have them before lowering."""
    return _dtype(expr).removeprefix("u") in ("int8", "int16", "int32", "int64")


def _op_name(expr: Expr) -> str:
    return call_name(expr) if isinstance(expr, tvm.ir.Call) else ""


def _hidden(expr: Expr, dtype: str | None = None) -> Expr:
    """``tirx.reinterpret`` would leave out a cast to the same type."""
    return tvm.ir.Call("tirx.reinterpret", [expr], ret_ty=dtype or _dtype(expr))


def _never_zero_literal(expr: Expr) -> Expr:
    """Hide a float that is a literal zero, or could become one when a loop is unrolled."""
    is_safe = isinstance(expr, (tvm.ir.TensorLoad, tvm.ir.Var, *_ARITHMETIC))
    return expr if is_safe or (isinstance(expr, tirx.FloatImm) and expr.value) else _hidden(expr)


def _unless_small(expr: Expr) -> Expr:
    """Hide an integer near the end of its type, which TVM's own arithmetic would overflow."""
    is_large = isinstance(expr, tirx.IntImm) and abs(expr.value) >> (int(expr.ty.dtype.bits) - 2)
    return _hidden(expr) if is_large else expr


def _compared(kind: type, a: Expr, b: Expr) -> Expr:
    """The result is hidden too, as ``not (a < b)`` is not ``b <= a`` for a NaN."""
    if kind is tirx.NE:  # TVM's is false for a NaN
        return tirx.Not(_compared(tirx.EQ, a, b))
    outcome = tirx.Cast("int32", kind(_hidden(_hidden(a)), _hidden(b)))
    return tirx.NE(_hidden(outcome), tirx.const(0, "int32"))


def _let(var: Expr, value: Expr, body: Expr) -> Expr:
    """TVM's code generator fails on a named vector if it can see a comparison inside."""
    return tirx.Let(var, _hidden(value), body)


def _named(value: Expr, body: Any) -> Expr:
    """Compute a value once for several uses, unless it is as cheap to repeat it."""
    if isinstance(value, tvm.ir.TensorLoad | tvm.ir.Var):
        return body(value)
    var = tirx.Var("t", _dtype(value))
    return _let(var, value, body(var))


def _is_nan(value: Expr) -> Expr:
    return _named(value, lambda v: _compared(tirx.NE, v, v))


def _bits(expr: Expr) -> int:
    """Return how many bits, with the sign, an integer needs at most."""
    if isinstance(expr, tirx.IntImm):
        return int(expr.value).bit_length() + 1
    source = expr.value if isinstance(expr, tirx.Cast) and _is_integer(expr.value) else expr
    return int(source.ty.dtype.bits) + _dtype(source).startswith("u")


def _size(expr: Expr) -> int:
    nodes: list[Any] = []
    tvm_ffi.structural_walk(expr, (tvm.ir.Expr, nodes.append))
    return len(nodes)


class _Rewriter:
    """Visits children first. Integers that come from data wrap, and indices are left alone."""

    def __init__(self, is_llvm: bool) -> None:
        self._is_llvm = is_llvm
        self._data: set[Expr] = set()
        #: For each bound on a float that now passes NaN on, its kind, its value and its limit.
        self._bounds: dict[Expr, tuple[type, Expr, Expr]] = {}

    def data(self, expr: Expr) -> Expr:
        self._data.add(expr)
        return expr

    def note(self, expr: Expr, *operands: Expr) -> Expr:
        return self.data(expr) if any(operand in self._data for operand in operands) else expr

    def load(self, load: Expr) -> Expr:
        return load if is_variable(load.source) else self.data(load)

    def call(self, call: Expr) -> Expr:
        name = _op_name(call)
        if name == "isnan" and _is_float(call.args[0]):
            return self.data(_is_nan(call.args[0]))
        if name == "reinterpret" and _is_integer(call) and _is_float(call.args[0]):
            return self.data(_hidden(self._saturating(call.args[0]), _dtype(call)))
        return self.note(call, *call.args)

    def cast(self, cast: Expr) -> Expr:
        value, dtype = cast.value, _dtype(cast)
        if _is_float(value) and _is_integer(cast):
            return self.data(tirx.Cast(dtype, self._saturating(value)))
        if value not in self._data or not (_is_integer(cast) and _is_integer(value)):
            return self.note(cast, value)
        (old, new), signs = (int(e.ty.dtype.bits) for e in (value, cast)), _dtype(value)[0]
        always_fits = new > old and (signs == "u" or dtype[0] == "i")
        return self.data(cast if always_fits else _hidden(cast))

    def binary(self, expr: Expr) -> Expr:
        kind, a, b = type(expr), expr.a, expr.b
        if _is_float(a):
            return self.data(self._on_floats(kind, a, b))
        if kind not in (tirx.Add, tirx.Sub, tirx.Mul):
            if not _is_integer(a) or (a not in self._data and b not in self._data):
                return self.note(expr, a, b)
            result = kind(_unless_small(a), _unless_small(b))
            return self.data(_hidden(result) if kind is tirx.LShift else result)
        # Data that is added to a loop's index is an offset, and vector loads must see that sum.
        is_data = [side in self._data for side in (a, b) if not isinstance(side, tirx.IntImm)]
        wraps = _dtype(expr).startswith("uint") or (is_data and all(is_data))
        if not wraps or not _is_integer(expr):
            return expr
        needed = _bits(a) + _bits(b) if kind is tirx.Mul else max(_bits(a), _bits(b)) + 1
        always_fits = _dtype(expr).startswith("int") and needed <= int(expr.ty.dtype.bits)
        return self.data(expr if always_fits else self._wrapping(kind, a, b))

    def _on_floats(self, kind: type, a: Expr, b: Expr) -> Expr:
        if kind in _COMPARISONS:
            return _compared(kind, a, b)
        if kind in _EXTREMES:
            return self._extreme(kind, a, b)
        if kind is tirx.Sub:
            # Hiding the two sides differently keeps equal terms from cancelling.
            return kind(_hidden(_hidden(a)), _hidden(b))
        if isinstance(a, tirx.FloatImm) and isinstance(b, tirx.FloatImm):
            return kind(_hidden(a), _hidden(b))
        return kind(_never_zero_literal(a), _never_zero_literal(b))

    def _extreme(self, kind: type, a: Expr, b: Expr) -> Expr:
        """Return a maximum or a minimum that is NaN if either operand is."""

        def or_second(first: Expr, second: Expr) -> Expr:
            # With a NaN on either side, TVM's code for LLVM gives the second. So does x86 itself.
            if self._is_llvm:
                return kind(_hidden(first), second)
            order = tirx.GT if kind is tirx.Max else tirx.LT
            return _named(second, lambda v: tirx.Select(_compared(order, first, v), first, v))

        for limit, value in ((b, a), (a, b)):
            if isinstance(limit, tirx.FloatImm) and limit.value == limit.value:
                result = or_second(limit, value)
                self._bounds[result] = kind, value, limit
                return result
        # In a reduction the first operand is the accumulator, which should not wait for a test.
        tested, other = (a, b) if _size(a) < _size(b) else (b, a)
        return _named(tested, lambda v: tirx.Select(_is_nan(v), v, or_second(v, other)))

    def _saturating(self, value: Expr) -> Expr:
        """Have the bounds on a float that becomes an integer catch NaN, as no integer is one."""
        if value in self._bounds:
            kind, bounded, limit = self._bounds[value]
            return kind(_hidden(self._saturating(bounded)), limit)
        if _op_name(value) in (*_ROUNDINGS, "reinterpret") and _is_float(value.args[0]):
            return tvm.ir.Call(value.op, [self._saturating(value.args[0])], ret_ty=value.ty)
        if isinstance(value, tirx.Add) and isinstance(value.b, tirx.FloatImm):
            return tirx.Add(self._saturating(value.a), value.b)
        return value

    def _wrapping(self, kind: type, a: Expr, b: Expr) -> Expr:
        dtype, bits = _dtype(a), int(a.ty.dtype.bits)
        if bits < 32:
            return _hidden(kind(a, b))
        if not self._is_llvm:  # unsigned integers wrap in C
            unsigned = (_hidden(tirx.Cast(f"uint{bits}", _hidden(side))) for side in (a, b))
            return _hidden(tirx.Cast(dtype, _hidden(kind(*unsigned))))
        # TVM tells LLVM that these never overflow, signed or not. At twice the width that is true,
        # and LLVM narrows the operation again.
        wide = (tirx.Cast(f"int{2 * bits}", _hidden(side, f"int{bits}")) for side in (a, b))
        return _hidden(tirx.Cast(f"int{bits}", kind(*wide)), dtype)
