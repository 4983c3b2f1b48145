"""Arithmetic on sizes, which are whole numbers or expressions of symbolic variables."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import tvm
from tvm import tirx

from tunebook._ir.analysis import find
from tunebook._ir.statements import as_expr, substituted
from tunebook._runtime.sizes import LARGEST as LARGEST

#: An ``int``, or one of TVM's integer expressions.
Size = Any


class RefusalError(Exception):
    """An operation cannot be built. The importer adds which node asked for it."""


class ShapeError(RefusalError):
    """An operation makes no sense at its operands' shapes, so it would fail in any runtime."""


def is_fixed(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def has_value(size: Size, value: int) -> bool:
    """Compare with a number. On an expression, ``==`` would build a comparison instead."""
    return isinstance(size, int) and size == value


def as_size(expr: Any) -> Size:
    return int(expr.value) if isinstance(expr, tirx.IntImm) else expr


def is_same(a: Size, b: Size) -> bool:
    """Tell whether two sizes are equal whatever their variables hold, as Relax would judge it."""
    if is_fixed(a) or is_fixed(b):
        return is_fixed(a, b) and a == b
    return bool(a.same_as(b) or tvm.sym.Analyzer().can_prove_equal(a, b))


def spell(sizes: Iterable[Any]) -> str:
    parts = ("..".join(map(str, n)) if isinstance(n, tuple | list) else str(n) for n in sizes)
    return "x".join(parts) or "a scalar"


def factors_of(size: Size) -> list[Size]:
    if isinstance(size, tirx.Mul):
        return [*factors_of(size.a), *factors_of(size.b)]
    return [as_size(size)]


class Sizes:
    """The symbolic variables of one model, and what follows from their bounds."""

    def __init__(self) -> None:
        self._analyzer = tvm.sym.Analyzer()
        self._variables: list[Any] = []
        #: The expression that an inner variable stands for, in terms of variables that have none.
        self._meanings: dict[Any, Size] = {}

    def inner(self, low: int = 0, high: int = LARGEST, meaning: Size = None) -> Any:
        """Return a variable that no input sets. Bounds go by name, so it must not share one."""
        if meaning is None:
            return self.variable(f"_size{self.mark() - len(self._meanings)}", low, high)
        variable = self.variable(f"_formula{len(self._meanings)}", low, high)
        self._meanings[variable] = self.expanded(meaning)
        return variable

    def expanded(self, size: Size) -> Size:
        """Return a size in terms of the inputs' sizes, and of those that come from data."""
        return substituted(as_expr(size), self._meanings)

    def describe(self, size: Size) -> str:
        """Return a text that stands for the same size when the model is converted again."""
        return str(self.expanded(size))

    def variable(self, name: str, low: int = 0, high: int = LARGEST) -> Any:
        variable = tirx.Var(name, "int64")
        self._analyzer.update(variable, tvm.sym.ConstIntBound(low, high))
        self._variables.append(variable)
        return variable

    def mark(self) -> int:
        """Return a point in time, to tell later which variables are older."""
        return len(self._variables)

    def variables_in(self, root: Any, since: int = 0, until: int | None = None) -> list[Any]:
        """Return the variables that an IR node uses, among those made between two marks."""
        candidates = self._variables[since:until]
        used = set(find(root, tvm.ir.Var)) if candidates else set()
        return [variable for variable in candidates if variable in used]

    def simplify(self, size: Size) -> Size:
        return size if is_fixed(size) else as_size(self._analyzer.simplify(size))

    def bounds(self, size: Size) -> tuple[int, int]:
        bound = self._analyzer.const_int_bound(as_expr(size))
        return int(bound.min_value), int(bound.max_value)

    def bounds_within(self, size: Size, most: int) -> tuple[int, int]:
        """Return a size's bounds, if no variable without an upper bound exceeds ``most``."""
        analyzer, expanded = tvm.sym.Analyzer(), self.expanded(size)
        for variable in self.variables_in(expanded):
            low, high = self.bounds(variable)
            high = high if high < LARGEST else max(low, most)
            analyzer.update(variable, tvm.sym.ConstIntBound(low, high))
        bound = analyzer.const_int_bound(expanded)
        return int(bound.min_value), int(bound.max_value)

    def proves(self, condition: Any) -> bool:
        if isinstance(condition, bool):
            return condition
        return bool(self._analyzer.can_prove(condition))

    def equal(self, a: Size, b: Size) -> bool:
        return self.proves(a <= b) and self.proves(a >= b)

    def may_be_one(self, size: Size) -> bool:
        return not (self.proves(size > 1) or self.proves(size < 1))

    def smaller(self, a: Size, b: Size) -> Size:
        if self.proves(a <= b):
            return a
        return b if self.proves(b <= a) else tirx.min(as_expr(a), as_expr(b))

    def larger(self, a: Size, b: Size) -> Size:
        if self.proves(a >= b):
            return a
        return b if self.proves(b >= a) else tirx.max(as_expr(a), as_expr(b))

    def product(self, sizes: Iterable[Size]) -> Size:
        """Multiply, keeping the factors apart so that ``quotient`` can cancel them."""
        factors = [factor for size in sizes for factor in factors_of(size)]
        number = math.prod(factor for factor in factors if is_fixed(factor))
        symbolic = [factor for factor in factors if not is_fixed(factor)]
        if not symbolic or number == 0:
            return number
        result = math.prod(symbolic[1:], start=symbolic[0])
        return result if number == 1 else result * number

    def quotient(self, dividend: Sequence[Size], divisor: Sequence[Size]) -> Size:
        """Divide one product by another. TVM's simplifier cannot cancel a product of variables."""
        above = [factor for size in dividend for factor in factors_of(size)]
        below = []
        for factor in (factor for size in divisor for factor in factors_of(size)):
            matches = (i for i, other in enumerate(above) if is_same(other, factor))
            if is_fixed(factor) or (place := next(matches, None)) is None:
                below.append(factor)
            else:
                del above[place]
        if is_fixed(*below):
            number, by = math.prod(n for n in above if is_fixed(n)), math.prod(below)
            if number % by == 0:
                return self.product([number // by, *(n for n in above if not is_fixed(n))])
        # An empty tensor leaves the quotient open, and dividing by zero would end the process.
        return self.simplify(self.product(above) // self.larger(self.product(below), 1))


def is_plain(size: Size) -> bool:
    """Tell whether a size is simple enough for TVM to reason about the loops that run over it."""
    if isinstance(size, tirx.Add | tirx.Sub | tirx.Mul):
        return is_plain(size.a) and is_plain(size.b)
    if isinstance(size, tirx.FloorDiv):
        return is_plain(size.a) and isinstance(size.b, tirx.IntImm)
    return isinstance(size, int | tirx.IntImm | tvm.ir.Var)


def common_size(sizes: Sequence[Size]) -> Size:
    """Choose among sizes that must be equal: a number if there is one, else the first."""
    return next((size for size in sizes if is_fixed(size)), sizes[0])
