"""Settles a stencil's tests of position for the inside of a line, which can then run in vectors."""

from collections.abc import Mapping

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import constant, find
from tunebook._ir.statements import Expr, substituted
from tunebook._kernels.fused.definitions import analyzer_for, bounds, variables_in

# For each operation: whether it holds (or takes its first operand) when that operand is lower than
# the second, when they are equal, and when it is higher. None stands for either.
_OUTCOMES: Mapping[type, tuple[bool, bool | None, bool]] = {
    tirx.LT: (True, False, False),
    tirx.LE: (True, True, False),
    tirx.GT: (False, False, True),
    tirx.GE: (False, True, True),
    tirx.EQ: (False, True, False),
    tirx.NE: (True, False, True),
    tirx.Min: (True, None, False),
    tirx.Max: (False, None, True),
}


class Inside:
    """Rewrites formulas as they are in the middle of an axis, and notes how far that holds."""

    def __init__(self, axis: Expr, ranges: Mapping[Expr, range]) -> None:
        self._axis, self._ranges = axis, ranges
        #: The indices for which all the rewritten formulas are right.
        self.span = ranges[axis]

    def rewrite(self, formula: Expr, steps: Mapping[Expr, range]) -> Expr:
        others = {var: span for var, span in self._ranges.items() if not var.same_as(self._axis)}
        self._analyzer = analyzer_for({**others, **steps})
        return tvm_ffi.structural_map(formula, ((*_OUTCOMES, tirx.FloorMod), self._settled))

    def _settled(self, node: Expr) -> Expr:
        if str(node.a.ty.dtype) not in ("int32", "int64") or find(node, tvm.ir.TensorLoad):
            return node
        if not variables_in(node, {self._axis}):
            return node
        if isinstance(node, tirx.FloorMod):
            period = constant(node.b) or 0
            wraps = (first for first in (0, period, -period) if period > 0)
            found = (n for n in wraps if self._keep(node.a - n, period - 1 + n - node.a))
            return node if (first := next(found, None)) is None else node.a - first
        lower, equal, higher = _OUTCOMES[type(node)]
        for outcome, lead in ((lower, node.b - node.a), (higher, node.a - node.b)):
            if self._keep(lead if equal in (outcome, None) else lead - 1):
                if equal is None:
                    return node.a if outcome else node.b
                return tirx.const(outcome, "bool")
        return node

    def _keep(self, *margins: Expr) -> bool:
        """Narrow the span to where no margin is negative, if that leaves most of the axis."""
        axis, start, stop = self._axis, self.span.start, self.span.stop
        other = tirx.Var("other", str(axis.ty.dtype))
        for margin in margins:
            rise = substituted(margin, {axis: other + 1}) - substituted(margin, {axis: other})
            if not (slope := constant(self._analyzer.simplify(rise))):
                return False
            least, _ = bounds(
                self._analyzer, substituted(margin, {axis: tirx.const(0, axis.ty.dtype)})
            )
            if slope > 0:
                start = max(start, -(least // slope))
            else:
                stop = min(stop, least // -slope + 1)
        if is_most := 2 * (stop - start) > len(self._ranges[axis]):
            self.span = range(start, stop)
        return is_most
