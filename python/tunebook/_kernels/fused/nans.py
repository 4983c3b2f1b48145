"""Finds inputs for which no formula can give NaN, so that minima need not test for one.

A minimum that passes NaN on takes three instructions, and the processor's own takes one. So a
kernel that is mostly minima is written both ways, and a look at its inputs picks the way.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import call_name, find
from tunebook._ir.statements import Expr, Variable, as_expr, loop, loops, scalar, scratch, store
from tunebook._kernels.fused.definitions import Definition

#: The lowest and the highest that a number can be. None means that it may be NaN.
Interval = tuple[float, float] | None

_LARGE, _OVERFLOW = 2.0**40, 1e37
# Shortest paths hold infinities of one sign, which are harmless where numbers are only added.
_ASSUMPTIONS = ((-math.inf, math.inf), (-_LARGE, math.inf), (-math.inf, _LARGE), (-_LARGE, _LARGE))


def _is_float(expr: Any) -> bool:
    return "float" in str(expr.ty.dtype)


def _is_extreme(expr: Any) -> bool:
    return isinstance(expr, tirx.Min | tirx.Max) and _is_float(expr)


def count_extremes(formulas: Sequence[Expr]) -> int:
    return sum(map(_is_extreme, find(formulas, (tirx.Min, tirx.Max))))


def has_extreme_of_sums(formulas: Sequence[Expr]) -> bool:
    nodes = filter(_is_extreme, find(formulas, (tirx.Min, tirx.Max)))
    return any(isinstance(node.b, tirx.Add) for node in nodes)


def with_plain_extremes(formula: Expr, one: Expr | None = None) -> Expr:
    """Rewrite minima and maxima as the selections that processors have one instruction for.

    Some processors compare on their adders. Given ``one``, sums become multiply-adds, which have
    the same value and leave the adders free.
    """

    def select(node: Expr) -> Expr:
        if not _is_extreme(node):
            return node
        a, b, order = node.a, node.b, tirx.LT if isinstance(node, tirx.Min) else tirx.GT
        if one is not None and isinstance(b, tirx.Add):
            dtype = str(b.ty.dtype)
            b = tirx.call_intrin(dtype, "tirx.fma", b.a, one.astype(dtype), b.b)
        return tirx.Select(order(a, b), a, b)

    return tvm_ffi.structural_map(formula, ((tirx.Min, tirx.Max), select))


def safe_inputs(stages: Sequence[Definition]) -> Interval:
    """Return a wide interval of inputs for which no minimum or maximum meets NaN, if there is one.

    The stages are in order. Whatever they load and none of them makes is an input.
    """
    formulas = [formula for stage in stages for formula in stage.updates]
    extremes = list(filter(_is_extreme, find(formulas, (tirx.Min, tirx.Max))))
    takes_maxima = any(isinstance(node, tirx.Max) for node in extremes)
    for assumed in _ASSUMPTIONS:
        if assumed == (-_LARGE, math.inf) and takes_maxima:
            continue
        known: dict[Any, Interval] = {}
        for stage in stages:
            known |= dict.fromkeys(stage.buffers)
            if len(stage.buffers) == 1:
                known[stage.buffers[0]] = _result(stage, known, assumed)
        if all(_interval(node, known, assumed) for node in extremes):
            return assumed
    return None


def _result(stage: Definition, known: Mapping[Any, Interval], inputs: Interval) -> Interval:
    (update,) = stage.updates
    if not stage.steps:
        return _interval(update, known, inputs)
    if not isinstance(update, tirx.Add | tirx.Min | tirx.Max):
        return None
    first, term = (_interval(x, known, inputs) for x in (stage.inits[0], update.b))
    if first is None or term is None or not stage.is_own(update.a):
        return None
    if isinstance(update, tirx.Add):  # twice the terms allows for any rounding
        return _hull(
            [a + n * b for a in first for b in term for n in (1, 2 * stage.window)], *first
        )
    return _hull([*first, *term])


def _hull(numbers: Sequence[float], *more: float) -> Interval:
    if any(map(math.isnan, numbers)):
        return None
    low, high = min(*numbers, *more), max(*numbers, *more)
    return -math.inf if low < -_OVERFLOW else low, math.inf if high > _OVERFLOW else high


def _interval(expr: Expr, known: Mapping[Any, Interval], inputs: Interval) -> Interval:
    if not _is_float(expr):
        return -(2.0**64), 2.0**64
    if str(expr.ty.dtype) not in ("float32", "float64"):
        return None
    if isinstance(expr, tvm.ir.TensorLoad):
        return known.get(expr.source, inputs)
    if isinstance(expr, tirx.FloatImm):
        return _hull([expr.value] * 2)
    name = call_name(expr) if isinstance(expr, tvm.ir.Call) else type(expr).__name__
    if name in ("Add", "Sub", "Mul", "Min", "Max"):
        operands = [expr.a, expr.b]
    elif name == "Select":
        operands = [expr.true_value, expr.false_value]
    elif name in ("Cast", "fabs", "sqrt"):
        operands = [expr.value] if name == "Cast" else list(expr.args)
    else:
        return None
    parts = [part for x in operands if (part := _interval(x, known, inputs))]
    if len(parts) < len(operands):
        return None
    a, b, largest = parts[0], parts[-1], max(abs(end) for part in parts for end in part)
    if name in ("Add", "Sub"):
        return _hull([x + y if name == "Add" else x - y for x in a for y in b])
    if name == "Mul" and tvm_ffi.structural_equal(*operands):
        return _hull([0, largest * largest])
    if name == "Mul":
        return _hull([x * y for x in a for y in b]) if largest < math.inf else None
    if name == "sqrt":
        return (0, 2 * math.sqrt(a[1])) if a[0] >= 0 else None
    return (0, largest) if name == "fabs" else _hull([*a, *b])


class Scan:
    """Writes loops that tell whether all the floats that they read lie in an interval."""

    def __init__(self, interval: tuple[float, float], lanes: int) -> None:
        self._low, self._high = interval
        self._lanes, self._strays = lanes, scratch([lanes], "int32")
        with loop(lanes, "vectorized") as lane:
            store(self._strays, lane, 0)

    def add_all(self, buffer: Any) -> None:
        *outer, size = [int(size) for size in buffer.shape] or [1]
        with loops(outer) as at:
            self.add_line(buffer, at, as_expr(0), size)

    def add_line(self, buffer: Any, outer: Sequence[Expr], first: Expr, count: int) -> None:
        if "float" not in (dtype := str(buffer.dtype)):
            return
        width, index = min(self._lanes, 1 << count.bit_length() - 1), str(first.ty.dtype)
        with (
            loop(scalar(-(-count // width), index)) as step,
            loop(scalar(width, index), "vectorized") as lane,
        ):
            last = first + tirx.min(step * width, count - width) + lane
            x = buffer[(*outer, last)[: len(buffer.shape)]]
            above, below = x >= tirx.const(self._low, dtype), x <= tirx.const(self._high, dtype)
            is_inside = below if self._low == -math.inf else above
            if math.isfinite(self._low) and math.isfinite(self._high):
                is_inside = tirx.all(above, below)
            stray = tirx.Select(is_inside, tirx.const(0, "int32"), tirx.const(-1, "int32"))
            store(self._strays, lane, self._strays[lane] | stray)

    def is_clean(self) -> Expr:
        found = Variable(0, "int32")
        with loop(self._lanes) as lane:
            found.set(found.value + self._strays[lane])
        return found.value == 0

    def hidden_one(self) -> Expr:
        """Return what is 1 after a clean scan, though LLVM cannot tell."""
        return Variable(self._strays[0] + 1, "int32").value
