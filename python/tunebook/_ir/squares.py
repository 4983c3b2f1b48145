"""Transposes or sums a square of float32 in registers, with a vector for each row.

Processors gather slowly, so whole vectors are loaded and then shuffled. Shuffles within four lanes
are the cheapest.
"""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tunebook._ir.statements import Expr, as_expr, loop, scratch, store, store_vector

#: Takes a row and a column.
Load = Callable[[Expr, Expr], Expr]


def transpose(lanes: int, load: Load, put: Callable[..., None]) -> None:
    """Call ``put(column, row, value)``."""
    square, run = _loaded(lanes, load), min(lanes, 4)
    for _ in range(run.bit_length() - 1):  # interleaving transposes each block of four by four
        before, square = square, scratch([lanes, lanes], "float32")
        for row in range(lanes):
            source, side = row // run * run + row % run // 2, row % 2 * run // 2
            order = [n // run * run + side + n % run // 2 + n % 2 * lanes for n in range(lanes)]
            _put_row(square, row, _mixed(before, source, source + run // 2, order))
    for width in (run << n for n in range((lanes // run).bit_length() - 1)):
        before, square = square, scratch([lanes, lanes], "float32")
        for row in range(lanes):
            _put_row(square, row, _swapped(before, row, width))
    with loop(lanes, "unroll") as row, loop(lanes, "vectorized") as column:
        put(row, column, square[row, column])


def sum_rows(lanes: int, load: Load, put: Callable[[Expr, Expr], None]) -> None:
    """Call ``put(row, total)``."""
    square, width = _loaded(lanes, load), lanes
    while width := width // 2:
        before, square = square, scratch([width, lanes], "float32")
        for row in range(width):
            _put_row(
                square, row, _swapped(before, row, width) + _swapped(before, row + width, width)
            )
    with loop(lanes, "vectorized") as row:
        put(row, square[as_expr(0), row])


def _loaded(lanes: int, load: Load) -> Any:
    square = scratch([lanes, lanes], "float32")
    with loop(lanes, "unroll") as row, loop(lanes, "vectorized") as column:
        store(square, (row, column), load(row, column))
    return square


def _swapped(square: Any, row: int, width: int) -> Expr:
    """Return a row once blocks of this width have changed places across the diagonal."""
    lanes = int(square.shape[1])
    order = [(n & ~width | row & width) + bool(n & width) * lanes for n in range(lanes)]
    return _mixed(square, row & ~width, row | width, order)


def _mixed(square: Any, first: int, second: int, order: list[int]) -> Expr:
    return tirx.Shuffle([square[as_expr(row), _whole(square)] for row in (first, second)], order)


def _put_row(square: Any, row: int, value: Expr) -> None:
    store_vector(square, (as_expr(row), _whole(square)), value)


def _whole(square: Any) -> Expr:
    return tirx.Ramp(as_expr(0), as_expr(1), int(square.shape[1]))
