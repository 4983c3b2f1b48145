"""Writes the statements that find the steps of rows and round them, a vector of rows at a time."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tunebook._ir.squares import transpose
from tunebook._ir.statements import (
    Expr,
    Variable,
    as_expr,
    loop,
    scalar,
    scratch,
    store,
    when,
)
from tunebook._kernels.formats import rounding

#: Takes a row's number within its group, and returns a function from an entry to its value.
Rows = Callable[[Expr], Callable[[Expr], Expr]]

# Within these bounds, a float32 sum of squares has neither overflowed nor lost its terms.
_LEAST_SQUARES, _MOST_SQUARES = 1e-30, 1e38


def _runs(depth: int, width: int, write: Callable[[Expr, Expr], None]) -> None:
    """Call ``write(entry, lane)`` for each entry, in vectors of ``width`` and a shorter one."""
    count, rest = divmod(depth, width)
    if count:
        with loop(count) as step, loop(width, "vectorized") as lane:
            write(step * width + lane, lane)
    if rest:
        with loop(rest, "vectorized") as lane:
            write(count * width + lane, lane)


def reduced(rows: Rows, depth: int, lanes: int, term: Any, combine: Any) -> Any:
    """Return a vector with each of ``lanes`` rows reduced, from zero, by ``combine``."""
    partial, totals = scratch([lanes, lanes], "float32"), scratch([lanes], "float32")
    # Several results in turn hide the time that each step of a long row waits for the last.
    chains = next(n for n in (4, 2, 1) if n == 1 or depth >= 4 * n * lanes)
    with loop(lanes) as row:
        value, own = rows(row), scratch([chains * lanes], "float32")
        _runs(chains * lanes, chains * lanes, lambda lane, _: store(own, lane, 0))
        _runs(depth, chains * lanes, lambda k, n: store(own, n, combine(own[n], term(value(k)))))
        with loop(lanes, "vectorized") as lane:
            total = own[lane]
            for chain in range(1, chains):
                total = combine(total, own[chain * lanes + lane])
            store(partial, (row, lane), total)
    _runs(lanes, lanes, lambda row, _: store(totals, row, 0))
    transpose(
        lanes,
        lambda row, lane: partial[row, lane],
        lambda _, row, value: store(totals, row, combine(totals[row], value)),
    )
    return totals


def measure(rows: Rows, depth: int, lanes: int, dtype: str) -> list[Any]:
    """Return vectors that say how large each of ``lanes`` rows is, for ``scales_of``.

    The largest of several rows' entries serves for all those rows together.
    """
    if dtype != "int16":
        # A NaN needs to reach only one of the two, and the plain comparison is much faster.
        def plain_max(a: Expr, b: Expr) -> Expr:
            return tirx.Select(b > a, b, a)

        below = reduced(rows, depth, lanes, lambda x: -x, plain_max)
        return [below, reduced(rows, depth, lanes, lambda x: x, tirx.max)]
    squares = reduced(rows, depth, lanes, lambda x: x * x, lambda a, b: a + b)
    steps = scratch([lanes], "float32")
    with loop(lanes, "vectorized") as row:
        store(steps, row, rounding.step_for_length(tirx.sqrt(squares[row]), depth))
    with (
        loop(lanes) as row,
        when(tirx.Not(tirx.And(squares[row] > _LEAST_SQUARES, squares[row] < _MOST_SQUARES))),
    ):
        value, wide = rows(row), scratch([lanes], "float64")
        _runs(lanes, lanes, lambda lane, _: store(wide, lane, 0))

        def add(k: Expr, lane: Expr) -> None:
            entry = value(k).astype("float64")
            store(wide, lane, wide[lane] + entry * entry)

        _runs(depth, lanes, add)
        total = sum((wide[as_expr(lane)] for lane in range(1, lanes)), wide[as_expr(0)])
        store(steps, row, rounding.step_for_length(tirx.sqrt(total), depth))
    return [steps]


def scales_of(measures: list[Expr], dtype: str) -> list[Expr]:
    """Return the step and, for bytes, the zero point."""
    if dtype == "int16":
        return measures
    step = rounding.step_for_range(*measures)
    return [step, rounding.zero_point(measures[0], step, dtype)]


def round_row(
    value: Callable[[Expr], Expr] | None,
    sizes: tuple[int, int],
    scales: list[Expr],
    put: Callable[[Expr, Expr], None],
    dtype: str,
    vector_bytes: int,
) -> None:
    """Round a row, given the inverse of its step and its zero point. With no ``value``, it is 0.

    ``sizes`` are the row's entries, and their number with the zeros that follow them.
    """
    depth, length = sizes if value else (0, sizes[1])
    scale, *zero = (Variable(number, "float32").value for number in scales)
    width = vector_bytes // (2 if dtype == "int16" else 1)

    def whole(entry: Expr) -> Expr:
        return rounding.whole(entry, scale, zero[0] if zero else None, dtype)

    if value:
        _runs(depth, width, lambda k, _: put(k, whole(value(k))))
    filler = zero[0].astype("int32").astype(dtype) if zero else scalar(0, dtype)
    _runs(length - depth, width, lambda k, _: put(depth + k, filler))


def round_rows(
    rows: Rows,
    count: Expr,
    sizes: tuple[int, int],
    put: Callable[[Expr, list[Expr]], Callable[[Expr, Expr], None]],
    dtype: str,
    lanes: int,
) -> None:
    """Round ``count`` rows, at most ``lanes``, each with its own step.

    ``put`` takes a row and its scales, and returns a function that stores its entries.
    """
    measures = measure(lambda row: rows(tirx.min(row, count - 1)), sizes[0], lanes, dtype)
    scales = scratch([len(measures) + 1, lanes], "float32")
    with loop(lanes, "vectorized") as row:
        found = scales_of([own[row] for own in measures], dtype)
        for number, scale in enumerate(found):
            store(scales, (number, row), scale)
        store(scales, (len(found), row), 1 / scales[as_expr(0), row])
    with loop(count) as row:
        step, *zero, inverse = (scales[as_expr(n), row] for n in range(len(measures) + 1))
        round_row(rows(row), sizes, [inverse, *zero], put(row, [step, *zero]), dtype, 4 * lanes)
