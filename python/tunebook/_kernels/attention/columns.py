"""Rounds each column of a small matrix to int16, with a column in each lane.

The rows are the reduction of a matmul. Two neighbouring rows share each lane of a vector, as the
dot-product instructions want them, so ``pairs[pair, 2 * column + n]`` is row ``2 * pair + n``.
"""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tunebook._ir.statements import Expr, as_expr, loop, scalar, scratch, store, store_vector
from tunebook._kernels.formats.rounding import whole

# Each column is scaled to this Euclidean length, or less if a value would not fit. Rounding adds at
# most 12 to that of 512 rows. By the Cauchy-Schwarz inequality no dot product then reaches 2**31.
_LENGTH, _LARGEST = 46_000.0, 32_767.0
#: A peak is at least this, so that its factor is finite. Smaller data gradually loses precision.
LEAST_PEAK = 1e-33

#: Takes a row and a column.
Matrix = Callable[[Expr, Expr], Expr]
#: Takes a pair of rows and a place along it, and returns a buffer and an index into that.
Destination = Callable[[Expr, Expr], tuple[Any, tuple[Expr, ...]]]


def larger(value: Expr, peak: Expr) -> Expr:
    """Return a maximum in one instruction. It passes over a value that is NaN."""
    return tirx.Select(value > peak, value, peak)


class Columns:
    """Some vectors of columns, and the factors that they are multiplied by before rounding."""

    def __init__(self, vectors: int, lanes: int) -> None:
        self._vectors, self._lanes = vectors, lanes
        self._factors = self._by_column()

    def _by_column(self) -> Any:
        return scratch([self._vectors * self._lanes], "float32")

    def _across(self, write: Callable[[Expr], None]) -> None:
        with loop(self._vectors, "unroll") as vector, loop(self._lanes, "vectorized") as lane:
            write(vector * self._lanes + lane)

    def measure(self, matrix: Matrix, rows: Any, put_scale: Callable[[Expr, Expr], None]) -> None:
        """Set the factors from the columns' lengths. A column that is not finite gets NaN."""
        peaks, inverses, squares = self._by_column(), self._by_column(), self._by_column()
        self._across(lambda c: store(peaks, c, LEAST_PEAK))
        with loop(rows) as row:
            self._across(lambda c: store(peaks, c, larger(tirx.abs(matrix(row, c)), peaks[c])))
        # The squares of the values themselves could overflow or vanish.
        self._across(lambda c: store(inverses, c, 1 / peaks[c]))
        self._across(lambda c: store(squares, c, 0))
        with loop(rows) as row:

            def add(c: Expr) -> None:
                share = matrix(row, c) * inverses[c]
                store(squares, c, squares[c] + share * share)

            self._across(add)
        self.fit(peaks, lambda c: squares[c], put_scale)

    def fit(
        self, peaks: Any, squares: Callable[[Expr], Expr], put_scale: Callable[[Expr, Expr], None]
    ) -> None:
        """Set the factors from bounds on each column's values and on its squared length.

        That length is in units of the peak. ``put_scale`` is given what undoes a column's factor.
        """
        tops = self._by_column()

        def fit(c: Expr) -> None:
            store(tops, c, tirx.min(_LENGTH / tirx.sqrt(squares(c)), _LARGEST))
            store(self._factors, c, tops[c] / peaks[c])
            # A tiny scale for zeros would lead to subnormal numbers, which are slow.
            put_scale(c, tirx.Select(squares(c) == 0, scalar(0, "float32"), peaks[c] / tops[c]))

        self._across(fit)

    def round(self, matrix: Matrix, rows: Any, destination: Destination) -> None:
        """Store the pairs. An odd last row is paired with zeros."""
        rows = as_expr(rows)
        with loop(rows // 2) as pair:
            self._round_pair(matrix, pair, 2, destination)
        with loop(rows % 2):
            self._round_pair(matrix, rows // 2, 1, destination)

    def _round_pair(self, matrix: Matrix, pair: Expr, count: int, to: Destination) -> None:
        lanes, zero, one = self._lanes, as_expr(0), as_expr(1)
        with loop(self._vectors, "unroll") as vector:
            words = scratch([lanes], "uint32")
            with loop(lanes, "vectorized") as lane:
                c = vector * lanes + lane
                low, *high = (
                    whole(matrix(2 * pair + n, c), self._factors[c], None, "uint32")
                    for n in range(count)
                )
                word = low & scalar(0xFFFF, "uint32")
                store(words, lane, word | high[0] << scalar(16, "uint32") if high else word)
            buffer, (*outer, first) = to(pair, 2 * lanes * vector)
            halves = tirx.reinterpret(f"int16x{2 * lanes}", words[tirx.Ramp(zero, one, lanes)])
            store_vector(buffer, (*outer, tirx.Ramp(first, one, 2 * lanes)), halves)
