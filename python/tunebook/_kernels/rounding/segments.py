"""Rounds data to signed bytes in short *segments*, each with its own step and zero point."""

from collections.abc import Callable

from tvm import tirx

from tunebook._ir.formulas import ceiling
from tunebook._ir.statements import Expr, as_expr, held, loop, scratch, store, when
from tunebook._kernels.formats import rounding
from tunebook._kernels.rounding.rows import measure, reduced, round_row, scales_of
from tunebook._tvm.processor import Cpu

# Fewer elements are not worth other threads.
_LEAST_PARALLEL = 2**13


class Segments:
    """Writes the rounding where it is made. An element is ``step * (whole - zero)``.

    ``value`` takes a place among all the ``count * length`` elements.
    """

    def __init__(
        self, value: Callable[[Expr], Expr], count: Expr, length: int, factor: float, cpu: Cpu
    ) -> None:
        self._value, self._count, self._length = value, count, length
        self._factor, self._lanes = factor, cpu.lanes(4)
        groups = ceiling(count, self._lanes)
        self._room = tirx.max(groups, 1) * self._lanes
        self.whole = scratch([self._room * length], "int8", is_shared=True)
        self._scales = scratch([3 * self._room], "float32", is_shared=True)
        is_large = count * length >= _LEAST_PARALLEL
        for kind, test in ("parallel", is_large), ("serial", tirx.Not(is_large)):
            with when(test), loop(groups, kind) as group:
                self._round(held(group * self._lanes))

    def scales(self, segment: Expr) -> list[Expr]:
        """Return the step, ``step * zero``, and ``factor`` times the rounded segment's sum."""
        return [self._scales[number * self._room + segment] for number in range(3)]

    def _round(self, first: Expr) -> None:
        """Round as many segments as a vector has lanes. Those past the last repeat the last."""
        length, lanes = self._length, self._lanes

        def source(n: Expr) -> Callable[[Expr], Expr]:
            start = held(tirx.min(first + n, self._count - 1) * length)
            return lambda k: self._value(start + k)

        def whole(n: Expr) -> Callable[[Expr], Expr]:
            return lambda k: self.whole[(first + n) * length + k]

        measures, found = measure(source, length, lanes, "int8"), scratch([3, lanes], "float32")
        steps, zeros, inverses = map(as_expr, range(3))
        with loop(lanes, "vectorized") as n:
            step, zero = scales_of([own[n] for own in measures], "int8")
            for number, scale in enumerate((rounding.flushed(step), zero, 1 / step)):
                store(found, (number, n), scale)
        with loop(lanes) as n:

            def put(k: Expr, entry: Expr) -> None:
                store(self.whole, (first + n) * length + k, entry)

            scales = [found[inverses, n], found[zeros, n]]
            round_row(source(n), (length, length), scales, put, "int8", min(4 * lanes, length))
        totals = reduced(whole, length, lanes, lambda x: x.astype("float32"), lambda a, b: a + b)
        with loop(lanes, "vectorized") as n:
            step, zero = found[steps, n], found[zeros, n]
            total = (totals[n] - length * zero) * self._factor * step
            for number, scale in enumerate((step, step * zero, total)):
                store(self._scales, number * self._room + first + n, scale)
