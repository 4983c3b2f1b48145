"""Emits the bindings of a Relax function, and keeps track of its symbolic sizes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tvm
import tvm_ffi
from tvm import relax, tirx

from tunebook._compiler.frontend.builder.broadcasts import Broadcasts, Dominance
from tunebook._compiler.frontend.builder.sizes import (
    LARGEST,
    ShapeError,
    Size,
    Sizes,
    has_value,
    is_fixed,
    is_plain,
    spell,
)
from tunebook._ir.statements import as_expr

_Result = TypeVar("_Result")


def tensor_type(shape: Sequence[Size], dtype: str) -> Any:
    return relax.TensorType([as_expr(size) for size in shape], dtype)


class Emitter:
    """The part of a ``Graph`` that works on Relax expressions and sizes, and not on tensors."""

    def __init__(self, dominance: Dominance) -> None:
        self.builder = relax.BlockBuilder()
        self.sizes = Sizes()
        self.broadcasts = Broadcasts(self.sizes, dominance)
        #: The pairs of sizes that each call checks for equality.
        self.compared: list[tuple[Size, Size]] = []
        #: The name for the variables that are bound next.
        self.label = "value"
        #: Expressions that have been given a variable of their own, and that variable.
        self.named_sizes: list[tuple[Size, Size]] = []
        #: The variables of inputs that only a branch reads, while they have no value yet.
        self.unset: frozenset[Size] = frozenset()
        #: How many blocks lie around what is emitted next: that of ``main``, branches and loops.
        self.depth = 0
        #: For variables that every call compares with a number, that number.
        self.pinned: dict[Size, int] = {}
        #: The results of ``once``. A branch or a loop's body has its own.
        self.made: dict[tuple[Any, ...], Any] = {}

    def once(self, make: Callable[..., _Result], *arguments: Any) -> _Result:
        """Return ``make(*arguments)``, which is emitted only for the first node that asks."""
        keys = (tvm_ffi.StructuralKey(a) if isinstance(a, tvm.ir.Expr) else a for a in arguments)
        if (key := (make, *keys)) not in self.made:
            self.made[key] = make(*arguments)
        result: _Result = self.made[key]
        return result

    def bind(self, expr: Any) -> Any:
        # TVM merges a variable with its alias, and keeps the alias's name.
        is_alias = isinstance(expr, tvm.ir.Var)
        return self.builder.emit(expr, str(expr.name) if is_alias else self.label)

    def size(self, size: Size) -> Size:
        """Return a size that is fit for a shape: a complex expression gets a variable."""
        size = size if is_plain(size) and isinstance(size, tirx.Mul) else self.sizes.simplify(size)
        if is_plain(size):
            return size
        for expression, variable in self.named_sizes:
            if tvm_ffi.structural_equal(expression, size):
                return variable
        low, high = self.sizes.bounds(size)
        variable = self.sizes.inner(max(low, 0), min(high, LARGEST), size)
        self._match([size], [variable])
        self.named_sizes.append((size, variable))
        return variable

    def _match(self, sizes: Sequence[Size], pattern: Sequence[Size]) -> None:
        """Give values to the pattern's new variables, and compare the rest when the model runs."""
        # If TVM can see the sizes, it substitutes them for the pattern's and drops the comparison.
        shape = relax.ShapeExpr([as_expr(size) for size in sizes])
        kind = relax.ShapeType(ndim=len(sizes))
        hidden = self.bind(relax.op.call_pure_packed("vm.builtin.copy", shape, ty_args=kind))
        self.builder.match_cast(hidden, relax.ShapeType([as_expr(size) for size in pattern]))

    def _compare(self, pairs: Sequence[tuple[Size, Size]]) -> None:
        """Have each call check that these sizes are equal."""
        if pairs:
            self._match(*zip(*pairs, strict=True))
            self.compared += pairs
        for own, size in pairs if self.depth <= 1 else ():
            if isinstance(own, tvm.ir.Var) and is_fixed(size):
                self.pinned[own] = size

    def _differ(self, a: Size, b: Size) -> bool:
        return self.sizes.proves(a < b) or self.sizes.proves(a > b)

    def broadcast_shape(self, *shapes: Sequence[Size]) -> list[Size]:
        """Return the shape that operands broadcast to."""
        result = []
        for axis in range(-max(map(len, shapes)), 0):
            sizes = [s[axis] for s in shapes if len(s) >= -axis and not has_value(s[axis], 1)]
            result.append(self.broadcasts.result(sizes or [1], self.size))
            if any(self._differ(n, result[-1]) and not self.sizes.may_be_one(n) for n in sizes):
                raise ShapeError(f"{' and '.join(map(spell, shapes))} do not broadcast")
        return result
