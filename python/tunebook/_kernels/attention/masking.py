"""Finds the blocks of keys that a mask hides from all of a job's queries, so that it skips them.

A mask may be any steps on the scores, and may come as data. So the steps are applied to bounds on a
block's scores, and it is skipped if even the higher bound would get a weight of zero. A block with
a NaN or an infinity is never skipped, since those reach the results through any mask.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tunebook._ir.formulas import ceiling
from tunebook._ir.statements import (
    Expr,
    Variable,
    as_expr,
    held,
    loop,
    repeat_while,
    scalar,
    scratch,
    store,
    when,
)
from tunebook._kernels.attention.columns import larger
from tunebook._kernels.attention.stages import Head, Stages

# A score this far below a query's highest has a weight of zero in float32.
_NO_WEIGHT = -104.0
_UNKNOWN = -1.0
# A first look at a mask takes one key in so many.
_STRIDE = 16


def unknown_peaks(stages: Stages, block: int) -> Any:
    """Return room for the largest entry of each block of each head's keys. Jobs fill it in.

    Two jobs may both find a peak unknown. They then store the same number.
    """
    count = stages.heads * ceiling(stages.keys, block)
    peaks = scratch([tirx.max(count, 1)], "float32", is_shared=True)
    with loop(count) as number:
        store(peaks, number, _UNKNOWN)
    return peaks


class Mask:
    """The mask of one job. ``queries`` are by entry and lane, and ``starts`` by vector."""

    def __init__(
        self, stages: Stages, head: Head, peaks: Any, queries: Any, starts: Any, lanes: int
    ) -> None:
        self._stages, self._head, self._peaks, self._starts = stages, head, peaks, starts
        self._queries, self._lanes, self._vectors = queries, lanes, int(starts.shape[0])
        #: For each query, the sum of its entries' sizes, once a block has needed it.
        self._lengths = scratch([self._vectors * lanes], "float32")
        store(self._lengths, 0, _UNKNOWN)

    def _across(self, write: Callable[[Expr, Expr], None]) -> None:
        """Call ``write(place, query)`` for each lane."""
        with loop(self._vectors, "unroll") as vector, loop(self._lanes, "vectorized") as lane:
            write(vector * self._lanes + lane, self._starts[vector] * self._lanes + lane)

    def first_block(self, block: int) -> Expr:
        """Return a block that the first query sees best.

        A finite penalty hides a key only beside a higher score, so the job begins there.
        """
        best, found = Variable(-math.inf, "float32"), Variable(0)
        with loop(ceiling(self._stages.keys, _STRIDE)) as step:
            key, query = step * _STRIDE, self._starts[as_expr(0)] * self._lanes
            level = Variable(self._head.adjust(scalar(0, "float32"), query, key), "float32").value
            found.set(tirx.Select(level > best.value, key, found.value))
            best.set(larger(level, best.value))
        return held(found.value // block)

    def hides(self, start: Expr, count: Expr, block: int, highest: Any) -> Expr:
        """Tell whether no key of a block can have any weight, beside the highest scores so far."""
        zero = scalar(0, "float32")
        # Most blocks that are seen show it at their first key, before anything is measured.
        is_hidden, key = Variable(True, "bool"), Variable(0)
        with repeat_while(tirx.And(is_hidden.value, key.value < count)):
            is_hidden.set(self._are_low(start + key.value, as_expr(1), lambda _: [zero], highest))
            key.set(key.value + _STRIDE)
        with when(is_hidden.value):
            number = held(self._head.number * ceiling(self._stages.keys, block) + start // block)
            self._measure(start, count, number)
            bounds = scratch([self._vectors * self._lanes], "float32")
            # The factor covers the rounding of the scores' sums.
            self._across(
                lambda q, _: store(bounds, q, self._lengths[q] * self._peaks[number] * 1.01)
            )
            is_hidden.set(self._are_low(start, count, lambda q: [bounds[q], -bounds[q]], highest))
        return is_hidden.value

    def _are_low(
        self, start: Expr, count: Expr, scores: Callable[[Expr], list[Expr]], highest: Any
    ) -> Expr:
        """Each step rises or falls with the score, so a range's two ends give its extremes."""
        width, one = self._vectors * self._lanes, scalar(1, "float32")
        # A lane's mark stays zero while its scores are finite, and low once they are adjusted.
        marks, limits = scratch([width], "float32"), scratch([width], "float32")

        def begin(q: Expr, _: Expr) -> None:
            store(marks, q, tirx.Select(scores(q)[0] < math.inf, scalar(0, "float32"), one))
            store(limits, q, larger(highest[q] + _NO_WEIGHT, tirx.min_value("float32")))

        def mark(key: Expr, q: Expr, query: Expr) -> None:
            are_low = (self._head.adjust(score, query, key) < limits[q] for score in scores(q))
            store(marks, q, tirx.Select(tirx.all(*are_low), marks[q], one))

        self._across(begin)
        with loop(count) as key:
            self._across(lambda *at: mark(start + key, *at))
        seen = Variable(0, "int32")
        with loop(width) as q:
            seen.set(seen.value | tirx.reinterpret("int32", marks[q]))
        return tirx.EQ(seen.value, scalar(0, "int32"))

    def _measure(self, start: Expr, count: Expr, number: Expr) -> None:
        """Find the queries' lengths and the block's peak, which is NaN unless all is finite."""
        stages, head, lengths = self._stages, self._head, self._lengths
        with when(lengths[as_expr(0)] == _UNKNOWN):
            self._across(lambda q, _: store(lengths, q, 0))
            with loop(stages.size) as entry:
                self._across(
                    lambda q, _: store(lengths, q, lengths[q] + tirx.abs(self._queries[entry, q]))
                )
        with when(self._peaks[number] == _UNKNOWN):
            keys = self._peak(lambda n, entry: head.key(entry, start + n), count, stages.size)
            values = self._peak(lambda n, e: head.value(start + n, e), count, stages.value_size)
            store(self._peaks, number, keys + (values - values))

    def _peak(self, element: Callable[[Expr, Expr], Expr], count: Expr, size: int) -> Expr:
        lanes = math.gcd(size, 4 * self._lanes)
        by_lane, peak = scratch([lanes], "float32"), Variable(0, "float32")
        with loop(lanes, "vectorized") as lane:
            store(by_lane, lane, 0)
        with loop(count) as n, loop(size // lanes) as step, loop(lanes, "vectorized") as lane:
            store(by_lane, lane, tirx.max(by_lane[lane], tirx.abs(element(n, step * lanes + lane))))
        with loop(lanes) as lane:
            peak.set(tirx.max(peak.value, by_lane[lane]))
        return peak.value
