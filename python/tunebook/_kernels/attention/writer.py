"""Attention in tiles, with a running softmax, so that the matrix of scores is never written out.

A job takes one head and a few vectors of queries, with a query in each lane. Keys and values are
only ever broadcast, so they are read where they lie, and the softmax needs no sum across lanes.
"""

import abc
import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tunebook._ir.formulas import ceiling
from tunebook._ir.squares import transpose
from tunebook._ir.statements import (
    Expr,
    apart,
    as_expr,
    coordinates,
    held,
    in_vectors,
    is_equal,
    loop,
    prefetch,
    scalar,
    scratch,
    store,
    when,
)
from tunebook._kernels.attention.masking import Mask, unknown_peaks
from tunebook._kernels.attention.stages import Head, Stages, shift
from tunebook._kernels.register_tile import RegisterTile
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu

_LINE = 16  # elements in a line of the cache


def write(stages: Stages, kind: str, point: Point, cpu: Cpu) -> None:
    write_jobs(stages, kind, point, cpu, _FloatJob)


def write_jobs(
    stages: Stages, kind: str, point: Point, cpu: Cpu, job_of: Callable[..., "Job"]
) -> None:
    width = point["vectors"] * cpu.lanes(4)
    groups = ceiling(stages.queries, width)
    peaks = unknown_peaks(stages, point["keys"]) if stages.may_skip(point["keys"]) else None
    with loop(stages.heads * groups, kind) as job:
        head, group = map(held, coordinates(job, [stages.heads, groups]))
        job_of(stages, Head(stages, head), group * width, point, cpu).write(peaks)


def load_transposed(
    buffer: Any, size: int, vectors: int, lanes: int, load: Callable[[Expr, Expr], Expr]
) -> None:
    """Set ``buffer[entry, row] = load(row, entry)``, for some vectors of rows."""
    whole = size // lanes * lanes
    with loop(vectors) as vector:
        left = vector * lanes
        with loop(whole // lanes) as square:
            top = square * lanes
            transpose(
                lanes,
                lambda row, entry: load(left + row, top + entry),
                lambda entry, row, value: store(buffer, (top + entry, left + row), value),
            )
        with loop(size - whole) as entry, loop(lanes, "vectorized") as row:
            store(buffer, (whole + entry, left + row), load(left + row, whole + entry))


class Job(abc.ABC):
    """One head, and the queries from ``first`` on. Its buffers have a query in each lane.

    A subclass makes the weights and multiplies them by the values, in its own number format.
    """

    def __init__(self, stages: Stages, head: Head, first: Expr, point: Point, cpu: Cpu) -> None:
        self.stages, self.head, self.first, self.cpu = stages, head, first, cpu
        self.rows, self.vectors, self.lanes = point["rows"], point["vectors"], cpu.lanes(4)
        self.block = point["keys"]
        self.count = held(tirx.min(stages.queries - first, self.vectors * self.lanes))
        self.queries, self.results = self.by_query(stages.size), self.by_query(stages.value_size)
        self.scores = self.by_query(self.block + self.rows)
        # For each query: its highest score so far, the sum of its weights on that scale, and by
        # how much the last block lowered the weights before it.
        self.highest, self.total, self.decay = (self.by_query() for _ in range(3))
        # Each vector's number among all vectors of queries. A mask is padded to whole vectors, so
        # a vector past the last query reads the one before.
        self.starts, last = scratch([self.vectors], "int64"), (stages.queries - 1) // self.lanes
        with loop(self.vectors, "unroll") as vector:
            store(self.starts, vector, tirx.min(first // self.lanes + vector, last))

    @abc.abstractmethod
    def weigh(self, start: Expr, count: Expr, shifts: Any, total: Any) -> None:
        """Make the weights ``exp(scores - shifts)``, and add them to ``total``."""

    @abc.abstractmethod
    def add_values(self, start: Expr, count: Expr, first: Expr, rows: int) -> None:
        """Decay ``rows`` entries of the results, and add the block's weighted values to them."""

    def by_query(self, *shape: int) -> Any:
        return scratch([*shape, self.vectors * self.lanes], "float32")

    def across(self, write: Callable[[Expr], None]) -> None:
        """Write a statement for each query."""
        with loop(self.vectors, "unroll") as vector, loop(self.lanes, "vectorized") as lane:
            write(self.query(vector, lane))

    def query(self, vector: Expr, lane: Expr) -> Expr:
        return vector * self.lanes + lane

    def write(self, peaks: Any) -> None:
        """With the ``peaks`` that all jobs share, it skips the blocks that a mask hides."""
        stages = self.stages
        self.load_queries()
        with loop(stages.value_size) as entry:
            self.across(lambda q: store(self.results, (entry, q), 0))
        self.across(lambda q: store(self.highest, q, -math.inf))
        self.across(lambda q: store(self.total, q, 0))

        blocks, mask, first = ceiling(stages.keys, self.block), None, as_expr(0)
        if peaks is not None:
            mask = Mask(stages, self.head, peaks, self.queries, self.starts, self.lanes)
            first = mask.first_block(self.block)
        with loop(blocks) as turn:
            block = held(first + turn - tirx.Select(first + turn < blocks, as_expr(0), blocks))
            start = block * self.block
            count = held(tirx.min(stages.keys - start, self.block))
            is_hidden = mask and mask.hides(start, count, self.block, self.highest)
            with when(True if is_hidden is None else tirx.Not(is_hidden)):
                self.write_scores(start, count)
                with apart("softmax"):
                    self.write_weights(start, count)
                self.write_results(start, count)

        def normalize(entry: Expr, q: Expr) -> None:
            result, zero = self.results[entry, q] * self.decay[q], scalar(0, "float32")
            store(
                self.results, (entry, q), tirx.Select(stages.is_seen(self.total[q]), result, zero)
            )

        self.across(lambda q: store(self.decay, q, 1 / self.total[q]))
        with loop(stages.value_size) as entry:
            self.across(lambda q: normalize(entry, q))
        self.store_results()

    def load_queries(self) -> None:
        """The lanes past the last query repeat it."""

        def load(q: Expr, entry: Expr) -> Expr:
            return self.head.query(self.first + tirx.min(q, self.count - 1), entry)

        if is_equal(self.stages.queries, 1):
            with loop(self.stages.size) as entry:
                self.across(lambda q: store(self.queries, (entry, q), load(q, entry)))
        else:
            load_transposed(self.queries, self.stages.size, self.vectors, self.lanes, load)

    def store_results(self) -> None:
        size, lanes = self.stages.value_size, self.lanes
        # Whole squares are transposed in registers, and the other entries go singly.
        whole = 0 if is_equal(self.stages.queries, 1) else size // lanes * lanes
        with loop(self.vectors) as vector, loop(whole // lanes) as square:
            left, top = vector * lanes, square * lanes
            # The lanes past the last query may have met other masks, so they must not be stored.
            rows = scratch([lanes, lanes], "float32")
            transpose(
                lanes,
                lambda entry, q: self.results[top + entry, left + q],
                lambda q, entry, value: store(rows, (q, entry), value),
            )
            with loop(tirx.min(self.count - left, lanes)) as q, loop(lanes, "vectorized") as entry:
                self.head.put(self.first + left + q, top + entry, rows[q, entry])
        with loop(self.count) as q, loop(size - whole) as entry:
            self.head.put(self.first + q, whole + entry, self.results[whole + entry, q])

    def write_scores(self, start: Expr, count: Expr) -> None:
        """Fill ``scores`` for the block of ``count`` keys from ``start`` on."""
        rows = self.rows
        with loop(ceiling(count, rows)) as number:
            top = number * rows
            # A key past the last is taken to be the last, and its scores are never read.
            keys = [held(start + tirx.min(top + row, count - 1)) for row in range(rows)]
            tile = RegisterTile(rows, self.vectors, self.lanes, self.cpu)
            tile.fill(lambda *_: 0)
            with loop(self.stages.size) as entry:
                tile.multiply_add(
                    lambda row, _: self.head.key(entry, keys[row]),
                    lambda *at: self.queries[entry, self.query(*at)],
                )
            tile.drain(
                lambda row, v, n, acc: store(self.scores, (top + row, self.query(v, n)), acc)
            )

    def write_weights(self, start: Expr, count: Expr) -> None:
        scores, (highest, shifts, total) = self.scores, (self.by_query() for _ in range(3))

        def adjust(key: Expr) -> None:
            with loop(self.vectors, "unroll") as vector, loop(self.lanes, "vectorized") as lane:
                at, query = self.query(vector, lane), self.starts[vector] * self.lanes
                score = scores[key, at]
                store(scores, (key, at), self.head.adjust(score, query + lane, start + key))
                # A NaN reaches the result through its weight, so this maximum need not keep it.
                store(highest, at, tirx.Select(score > highest[at], score, highest[at]))

        def rescale(q: Expr) -> None:
            store(shifts, q, shift(highest[q]))
            store(self.decay, q, tirx.exp(self.highest[q] - shifts[q]))
            store(self.highest, q, highest[q])
            store(total, q, self.total[q] * self.decay[q])

        self.across(lambda q: store(highest, q, self.highest[q]))
        with loop(count) as key:
            adjust(key)
        self.across(rescale)
        self.weigh(start, count, shifts, total)
        self.across(lambda q: store(self.total, q, total[q]))

    def write_results(self, start: Expr, count: Expr) -> None:
        size = self.stages.value_size
        rows = next((n for n in range(self.rows, 3, -1) if size % n == 0), min(self.rows, size))
        with loop(size // rows) as tile:
            self.add_values(start, count, tile * rows, rows)
        if size % rows:
            with loop(1):
                self.add_values(start, count, as_expr(size - size % rows), size % rows)


class _FloatJob(Job):
    def __init__(self, stages: Stages, head: Head, first: Expr, point: Point, cpu: Cpu) -> None:
        super().__init__(stages, head, first, point, cpu)
        self.values = scratch([self.block, stages.value_size], "float32")
        self.prefetches = point["prefetch"]

    def weigh(self, start: Expr, count: Expr, shifts: Any, total: Any) -> None:
        def weigh(key: Expr, q: Expr) -> None:
            store(self.scores, (key, q), tirx.exp(self.scores[key, q] - shifts[q]))
            store(total, q, total[q] + self.scores[key, q])

        with loop(count) as key:
            self.across(lambda q: weigh(key, q))
            if self.prefetches:
                self.fetch(tirx.min(start + key + self.block, self.stages.keys - 1))

    def fetch(self, key: Expr) -> None:
        """Keys lie too far apart for the processor to fetch the next block's by itself."""
        for entry in range(0, self.stages.size, _LINE):
            prefetch(self.head.key(as_expr(entry), key))
        for entry in range(0, self.stages.value_size, _LINE):
            prefetch(self.head.value(key, as_expr(entry)))

    def write_results(self, start: Expr, count: Expr) -> None:
        # Where they lie, the values of a block would crowd into a few sets of the cache.
        with loop(count) as key:
            in_vectors(
                self.stages.value_size,
                self.lanes,
                lambda e: store(self.values, (key, e), self.head.value(start + key, e)),
            )
        super().write_results(start, count)

    def add_values(self, start: Expr, count: Expr, first: Expr, rows: int) -> None:
        tile = RegisterTile(rows, self.vectors, self.lanes, self.cpu)
        results, query = self.results, self.query
        tile.fill(lambda row, *at: results[first + row, query(*at)] * self.decay[query(*at)])
        with loop(count) as key:
            tile.multiply_add(
                lambda row, _: self.values[key, first + row],
                lambda *at: self.scores[key, query(*at)],
            )
        tile.drain(lambda row, v, lane, acc: store(results, (first + row, query(v, lane)), acc))
