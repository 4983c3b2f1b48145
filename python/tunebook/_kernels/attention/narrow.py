"""Attention whose two matmuls are in int16. The softmax between them stays in float32.

A first parallel loop rounds each head's keys and values, block by block. The jobs of ``writer``
then round their queries, and each block's weights. Both sides of every sum are scaled by their
lengths, so no sum can overflow.

Each key and each query has a scale. Each key's value is first divided by its largest entry, and
that key's weights are multiplied by it, so a huge value that is masked costs the others no bits.

A softmax turns a score's absolute error into a weight's relative one. So where keys and queries are
very long, or not finite, a block's scores are computed in float32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tunebook._ir.formulas import ceiling
from tunebook._ir.squares import transpose
from tunebook._ir.statements import (
    Expr,
    Variable,
    coordinates,
    held,
    in_vectors,
    loop,
    scalar,
    scratch,
    store,
    when,
)
from tunebook._kernels.attention.columns import LEAST_PEAK, Columns, larger
from tunebook._kernels.attention.stages import Head, Stages
from tunebook._kernels.attention.writer import Job, load_transposed, write_jobs
from tunebook._kernels.formats.table import Format
from tunebook._kernels.register_tile import RegisterTile
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu

# A minimax fit of 2**x from -1/2 to 1/2, within 7.5e-5. Rounding the weights costs as much.
_POWER_OF_TWO = (0.99992807, 0.69326099, 0.24261112, 0.05517167)
# The standard deviation of a score's rounding error is at most 19,000 times the scales of its query
# and its key. This limit on their product keeps it under 1e-3.
_COARSEST = 1e-3 / 19_000
_LOG2_E = 1 / math.log(2)


def write(stages: Stages, kind: str, point: Point, cpu: Cpu, format: Format) -> None:
    rounded = _Rounded(stages, point["keys"], cpu.lanes(4))
    with loop(stages.heads * rounded.blocks, kind) as number:
        head, block = map(held, coordinates(number, [stages.heads, rounded.blocks]))
        rounded.write(Head(stages, head), block * point["keys"], number)
    write_jobs(stages, kind, point, cpu, functools.partial(_NarrowJob, rounded, format))


class _Rounded:
    """The keys and values in int16, with their scales. The first axis counts all heads' blocks."""

    def __init__(self, stages: Stages, block: int, lanes: int) -> None:
        self._stages, self._block, self._lanes = stages, block, lanes
        self._vectors = -(-stages.value_size // lanes)
        self.blocks = ceiling(stages.keys, block)
        count, entries = tirx.max(stages.heads * self.blocks, 1), self._vectors * lanes

        def by_block(dtype: str, *shape: int) -> Any:
            return scratch([count, *shape], dtype, is_shared=True)

        # Rows are padded so that a column does not fall into a few sets of the cache.
        self.keys = by_block("int16", -(-stages.size // 2), 2 * (block + lanes))
        self.values = by_block("int16", block // 2, 2 * (entries + lanes))
        self.key_scales, self.value_peaks = by_block("float32", block), by_block("float32", block)
        self.entry_scales = by_block("float32", entries)
        self.largest_key_scales = by_block("float32")

    def write(self, head: Head, start: Expr, number: Expr) -> None:
        count = held(tirx.min(self._stages.keys - start, self._block))
        self._round_keys(head, start, count, number)
        self._round_values(head, start, count, number)

    def _round_keys(self, head: Head, start: Expr, count: Expr, number: Expr) -> None:
        size, lanes = self._stages.size, self._lanes
        vectors = math.gcd(self._block // lanes, 2)
        with loop(ceiling(count, vectors * lanes)) as group:
            left, floats = group * vectors * lanes, scratch([size, vectors * lanes], "float32")

            def load(key: Expr, entry: Expr) -> Expr:
                return head.key(entry, start + tirx.min(left + key, count - 1))

            load_transposed(floats, size, vectors, lanes, load)
            columns = Columns(vectors, lanes)
            columns.measure(
                lambda *at: floats[at],
                size,
                lambda key, scale: store(self.key_scales, (number, left + key), scale),
            )
            columns.round(
                lambda *at: floats[at],
                size,
                lambda pair, place: (self.keys, (number, pair, 2 * left + place)),
            )
        largest = _largest(lambda key: self.key_scales[number, key], ceiling(count, lanes), lanes)
        store(self.largest_key_scales, number, largest)

    def _round_values(self, head: Head, start: Expr, count: Expr, number: Expr) -> None:
        size, lanes = self._stages.value_size, self._lanes
        floats = scratch([self._block, self._vectors * lanes], "float32")
        inverses = scratch([self._block], "float32")
        with loop(ceiling(count, lanes)) as group:
            top, partial = group * lanes, scratch([lanes, lanes], "float32")
            with loop(lanes) as n:
                key, row = held(start + tirx.min(top + n, count - 1)), top + n
                if size % lanes:
                    last = size // lanes * lanes
                    in_vectors(lanes, lanes, lambda e: store(floats, (row, last + e), 0))
                in_vectors(size, lanes, lambda e: store(floats, (row, e), head.value(key, e)))
                in_vectors(lanes, lanes, lambda lane: store(partial, (n, lane), 0))
                with loop(self._vectors) as vector, loop(lanes, "vectorized") as lane:
                    value = tirx.abs(floats[row, vector * lanes + lane])
                    store(partial, (n, lane), larger(value, partial[n, lane]))
            peaks = scratch([lanes], "float32")
            in_vectors(lanes, lanes, lambda n: store(peaks, n, LEAST_PEAK))
            transpose(
                lanes,
                lambda *at: partial[at],
                lambda _, n, value: store(peaks, n, larger(value, peaks[n])),
            )
            with loop(lanes, "vectorized") as n:
                store(self.value_peaks, (number, top + n), peaks[n])
                store(inverses, top + n, 1 / peaks[n])

        vectors = math.gcd(self._vectors, 4)
        with loop(self._vectors // vectors) as group:
            left, columns = group * vectors * lanes, Columns(vectors, lanes)

            def share(key: Expr, entry: Expr) -> Expr:
                return floats[key, left + entry] * inverses[key]

            columns.measure(
                share, count, lambda e, scale: store(self.entry_scales, (number, left + e), scale)
            )
            columns.round(
                share, count, lambda pair, place: (self.values, (number, pair, 2 * left + place))
            )


class _NarrowJob(Job):
    def __init__(self, rounded: _Rounded, format: Format, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rounded, self.format = rounded, format
        self.pairs, width = -(-self.stages.size // 2), self.vectors * self.lanes
        self.query_pairs = scratch([self.pairs, 2 * width], "int16")
        self.weight_pairs = scratch([self.block // 2, 2 * width], "int16")
        self.query_scales, self.weight_scales = self.by_query(), self.by_query()
        self.largest_query_scale = Variable(0, "float32")

    def number(self, start: Expr) -> Expr:
        return held(self.head.number * self.rounded.blocks + start // self.block)

    def tile(self, rows: int) -> RegisterTile:
        tile = RegisterTile(rows, self.vectors, self.lanes, self.cpu, self.format, "int32")
        tile.fill(lambda *_: 0)
        return tile

    def load_queries(self) -> None:
        super().load_queries()
        columns, size = Columns(self.vectors, self.lanes), self.stages.size
        columns.measure(
            lambda *at: self.queries[at], size, functools.partial(store, self.query_scales)
        )
        columns.round(lambda *at: self.queries[at], size, lambda *at: (self.query_pairs, at))
        largest = _largest(lambda q: self.query_scales[q], self.vectors, self.lanes)
        self.largest_query_scale.set(largest)

    def write_scores(self, start: Expr, count: Expr) -> None:
        number = self.number(start)
        coarsest = self.rounded.largest_key_scales[number] * self.largest_query_scale.value
        with when(coarsest <= _COARSEST):
            self.write_narrow_scores(number, count)
        with when(tirx.Not(coarsest <= _COARSEST)):
            super().write_scores(start, count)

    def write_narrow_scores(self, number: Expr, count: Expr) -> None:
        rows, rounded = self.rows, self.rounded
        # A tile may reach into a row's padding. Those scores are never read.
        with loop(ceiling(count, rows)) as step:
            top, tile = step * rows, self.tile(rows)
            with loop(self.pairs) as pair:
                tile.multiply_add(
                    lambda row, _: rounded.keys[number, pair, 2 * (top + row)],
                    lambda *at: self.query_pairs[pair, 2 * self.query(*at)],
                )

            def put(row: Expr, vector: Expr, lane: Expr, acc: Expr) -> None:
                q, key = self.query(vector, lane), top + row
                scale = rounded.key_scales[number, tirx.min(key, count - 1)] * self.query_scales[q]
                store(self.scores, (key, q), acc.astype("float32") * scale)

            tile.drain(put)

    def weigh(self, start: Expr, count: Expr, shifts: Any, total: Any) -> None:
        scores, number = self.scores, self.number(start)
        weights, peaks, sums = (self.by_query() for _ in range(3))

        def weigh(key: Expr, q: Expr) -> None:
            store(weights, q, _short_exp(scores[key, q] - shifts[q]))
            store(total, q, total[q] + weights[q])
            store(weights, q, weights[q] * self.rounded.value_peaks[number, key])
            store(peaks, q, larger(weights[q], peaks[q]))
            store(sums, q, sums[q] + weights[q])
            store(scores, (key, q), weights[q])

        self.across(lambda q: store(peaks, q, LEAST_PEAK))
        self.across(lambda q: store(sums, q, 0))
        with loop(count) as key:
            self.across(lambda q: weigh(key, q))
        # No weight is negative, so their squares add up to at most their peak times their sum.
        columns = Columns(self.vectors, self.lanes)
        columns.fit(
            peaks, lambda q: sums[q] / peaks[q], functools.partial(store, self.weight_scales)
        )
        columns.round(lambda *at: scores[at], count, lambda *at: (self.weight_pairs, at))

    def add_values(self, start: Expr, count: Expr, first: Expr, rows: int) -> None:
        rounded, number, tile = self.rounded, self.number(start), self.tile(rows)
        with loop(ceiling(count, 2)) as pair:
            tile.multiply_add(
                lambda row, _: rounded.values[number, pair, 2 * (first + row)],
                lambda *at: self.weight_pairs[pair, 2 * self.query(*at)],
            )

        def put(row: Expr, vector: Expr, lane: Expr, acc: Expr) -> None:
            q, entry = self.query(vector, lane), first + row
            new = (
                acc.astype("float32") * rounded.entry_scales[number, entry] * self.weight_scales[q]
            )
            store(self.results, (entry, q), self.results[entry, q] * self.decay[q] + new)

        tile.drain(put)


def _largest(scale: Callable[[Expr], Expr], vectors: Any, lanes: int) -> Expr:
    """Return the largest of some vectors of scales, or NaN if any is."""
    by_lane, largest = scratch([lanes], "float32"), Variable(0, "float32")
    in_vectors(lanes, lanes, lambda lane: store(by_lane, lane, 0))
    with loop(vectors) as vector, loop(lanes, "vectorized") as lane:
        store(by_lane, lane, tirx.max(by_lane[lane], scale(vector * lanes + lane)))
    with loop(lanes) as lane:
        largest.set(tirx.max(largest.value, by_lane[lane]))
    return largest.value


def _short_exp(x: Expr) -> Expr:
    """Return ``exp(x)`` for an x that is not positive. It is zero below -87.7, and keeps NaN."""
    bounded, whole, rest = (tirx.Var(name, "float32") for name in ("bounded", "whole", "rest"))
    # Adding this leaves the float32 exponent of the nearest power of two in the lowest bits.
    rounder = scalar(1.5 * 2**23 + 127, "float32")
    value = scalar(_POWER_OF_TWO[-1], "float32")
    for coefficient in reversed(_POWER_OF_TWO[:-1]):
        value = value * rest + coefficient
    value *= tirx.reinterpret("float32", tirx.reinterpret("int32", whole) << 23)
    value = tirx.Let(rest, bounded * _LOG2_E + (rounder - whole), value)
    value = tirx.Let(whole, bounded * _LOG2_E + rounder, value)
    return tirx.Let(bounded, tirx.max(x, scalar(-88, "float32")), value)
