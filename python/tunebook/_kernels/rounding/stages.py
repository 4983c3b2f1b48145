"""Rounding as plain loop nests, which is its stored form."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import te, tirx

from tunebook._ir.statements import Expr, as_expr, scalar
from tunebook._kernels.formats import rounding
from tunebook._kernels.formats.table import Format
from tunebook._kernels.operands import padded

KIND = "rounding"
#: Two schedules may differ by one step of a byte, as a value may lie halfway between two.
TOLERANCE = 5e-3


def rounded(data: te.Tensor, format: Format, padding: Sequence[int] | None = None) -> list[Any]:
    """Return the whole numbers, their steps and, for bytes, their zero points.

    Each row has a step of its own. With ``padding``, the data is images with channels last, and
    each image has one step and that border. Rows are padded to whole groups of the format.
    """
    *rows, depth = data.shape
    units = rows if padding is None else rows[:1]

    def largest(name: str, shape: Sequence[Any], value: Callable[..., Expr]) -> te.Tensor:
        axes = [te.reduce_axis((as_expr(0), size), f"r{n}") for n, size in enumerate(shape)]
        return te.compute(units, lambda *at: te.max(value(*at, *axes), axes), name)

    if format.data == "int16":
        k = te.reduce_axis((as_expr(0), depth), "k")
        wide = te.compute(data.shape, lambda *at: data(*at).astype("float64"), "wide")
        squares = te.compute(rows, lambda *at: te.sum(wide(*at, k) * wide(*at, k), k), "squares")
        longest = squares if padding is None else largest("longest", rows[1:], squares)
        steps = te.compute(
            units, lambda *at: rounding.step_for_length(te.sqrt(longest(*at)), int(depth)), "steps"
        )
        zeros = None
    else:
        within, zero = list(data.shape)[len(units) :], scalar(0, "float32")
        below = largest("below", within, lambda *at: tirx.max(-data(*at), zero))
        above = largest("above", within, lambda *at: tirx.max(data(*at), zero))
        steps = te.compute(
            units, lambda *at: rounding.step_for_range(below(*at), above(*at)), "steps"
        )
        zeros = te.compute(
            units, lambda *at: rounding.zero_point(below(*at), steps(*at), format.data), "zeros"
        )

    def element(at: list[Expr]) -> Expr:
        return tirx.if_then_else(at[-1] < depth, data(*at), scalar(0, "float32"))

    shape = [*rows, depth + -int(depth) % format.group]
    if padding is None:
        framed = te.compute(shape, lambda *at: element(list(at)), "padded")
    else:
        framed = padded(element, shape, padding, scalar(0, "float32"))

    def whole(*at: Expr) -> Expr:
        unit = at[: len(units)]
        zero = None if zeros is None else zeros(*unit)
        return rounding.whole(framed(*at), 1 / steps(*unit), zero, format.data)

    return [te.compute(framed.shape, whole, "whole"), steps, *([] if zeros is None else [zeros])]
