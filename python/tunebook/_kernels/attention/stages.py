"""Attention as plain loop nests, which is its stored form, and how the writers read those back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import te, tirx

from tunebook._ir.analysis import constant, find
from tunebook._ir.formulas import formulas_of
from tunebook._ir.statements import Expr, as_expr, coordinates, held, scalar
from tunebook._kernels.kind import settings_of

KIND = "attention"

#: Takes a head and two indices into that head's matrix.
Element = Callable[[Expr, Expr, Expr], Expr]


def plain_attention(
    extents: Sequence[Any],
    operands: Sequence[Element],
    adjust: Callable[[Expr, Expr, Expr, Expr], Expr],
    gives_zeros: bool,
) -> te.Tensor:
    """Return the results by head, query and entry.

    ``extents`` count the heads, the queries, the keys, and the entries of a key and of a value.
    ``operands`` are the queries, the transposed keys and the values. ``adjust`` takes a score, its
    head, its query and its key, and returns what the softmax is to see. With ``gives_zeros``, a
    query that may see no key gives zeros, and not NaN.
    """
    heads, queries, keys, size, value_size = map(as_expr, extents)
    shapes = (heads, queries, size), (heads, size, keys), (heads, keys, value_size)
    query, key, value = (
        te.compute(shape, operand, name)
        for shape, operand, name in zip(shapes, operands, ("query", "key", "value"), strict=True)
    )
    e = te.reduce_axis((as_expr(0), size), "e")
    j, k, n = (te.reduce_axis((as_expr(0), keys), name) for name in "jkn")
    square, rows, zero = (heads, queries, keys), (heads, queries), scalar(0, "float32")
    scores = te.compute(square, lambda h, q, c: te.sum(query[h, q, e] * key[h, e, c], e), "scores")
    adjusted = te.compute(square, lambda *at: adjust(scores[at], *at), "adjusted")
    highest = te.compute(rows, lambda h, q: te.max(adjusted[h, q, j], j), "highest")
    weights = te.compute(
        square, lambda *at: te.exp(adjusted[at] - shift(highest[at[:2]])), "weights"
    )
    total = te.compute(rows, lambda h, q: te.sum(weights[h, q, k], k), "total")
    shape = heads, queries, value_size
    sums = te.compute(shape, lambda h, q, c: te.sum(weights[h, q, n] * value[h, n, c], n), "sums")

    def normalized(h: Expr, q: Expr, c: Expr) -> Expr:
        mean = sums[h, q, c] / total[h, q]
        return tirx.Select(total[h, q] == 0, zero, mean) if gives_zeros else mean

    return te.compute(shape, normalized, "normalized")


def shift(highest: Expr) -> Expr:
    """Return what is taken off the scores. Until a query has seen a key, any number will do."""
    return tirx.Select(
        tirx.EQ(highest.astype("float32"), scalar(-math.inf, "float32")), 0.0, highest
    )


class Stages:
    """The sizes of an attention kernel, and the formulas for its operands and its result."""

    def __init__(self, func: tirx.PrimFunc) -> None:
        formulas, settings = formulas_of(func), settings_of(func)
        self.by_name = {formula.name: formula for formula in formulas}
        self.result = formulas[-1]
        self.heads, self.queries, self.keys, size = self.by_name["scores"].extents(range(4))
        self.size, self.value_size = constant(size) or 0, self.by_name["sums"].stage.size([2])
        #: For each axis of the result, the axis of the heads' results that it is.
        self.order: list[int] = settings["order"]
        #: So many neighbouring heads have the same keys and values.
        self.group: int = settings.get("group", 1)
        self._gives_zeros: bool = settings["gives_zeros"]

    def may_skip(self, block: int) -> bool:
        """Tell whether a mask could hide whole blocks of keys, in a way that bounds can show."""
        adjusted, scores = self.by_name["adjusted"], self.by_name["scores"].buffer
        sides = [load for load in adjusted.loads if not load.source.same_as(scores)]
        # A quotient jumps where its divisor passes zero, so its extremes are not at the ends.
        divisors = find([d.b for d in find(adjusted.block.body, tirx.Div)], tvm.ir.TensorLoad)
        return (
            any(2 in adjusted.axes_in(side) for side in sides)
            and not any(load.source.same_as(scores) for load in divisors)
            and (constant(self.keys) or math.inf) > block
        )

    def is_seen(self, total: Expr) -> Expr:
        """Tell whether a query's result is its sum over its total weight, or else zero."""
        return total != 0 if self._gives_zeros else self.keys > 0


class Head:
    """One head's matrices. Making it writes statements that find where those start."""

    def __init__(self, stages: Stages, number: Expr) -> None:
        self.number = number
        self._stages, names = stages, ("query", "key", "value", "adjusted")
        #: By query and entry, by entry and key, and by key and entry.
        self.query, self.key, self.value, self._adjusted = (
            stages.by_name[name].given_first(number) for name in names
        )
        leading = [stages.order.index(axis) for axis in range(len(stages.order) - 2)]
        self._leading = list(map(held, coordinates(number, stages.result.extents(leading))))

    def adjust(self, score: Expr, query: Expr, key: Expr) -> Expr:
        return self._adjusted(query, key, self._stages.by_name["scores"].buffer, score)

    def put(self, query: Expr, entry: Expr, value: Expr) -> None:
        stages, at = self._stages, [*self._leading, query, entry]
        place = {axis: at[source] for axis, source in enumerate(stages.order)}
        result = stages.result.value(place, stages.by_name["normalized"].buffer, value)
        stages.result.store(place, result)
