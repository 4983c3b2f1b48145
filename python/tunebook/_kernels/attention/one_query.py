"""Attention for one query, as in a language model's step.

A tile of queries would use one lane of each vector. Here the vectors run along a head's entries, so
the keys and values are read at the speed of memory. A job takes all the heads that share them. If
such groups are too few for the cores, each job takes a part of the keys, and the parts are joined.
"""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tunebook._ir.analysis import constant
from tunebook._ir.formulas import ceiling
from tunebook._ir.squares import sum_rows
from tunebook._ir.statements import (
    Expr,
    Variable,
    as_expr,
    held,
    in_vectors,
    loop,
    prefetch,
    scalar,
    scratch,
    store,
)
from tunebook._kernels.attention.columns import larger
from tunebook._kernels.attention.stages import Head, Stages, shift
from tunebook._kernels.register_tile import RegisterTile
from tunebook._kernels.sketch import at_most, divisors
from tunebook._tvm.processor import Cpu

# The keys between two corrections of the running softmax, and the elements in a line of the cache.
_BLOCK, _LINE = 32, 16
_MOST_HEADS = 8
# With this many groups for each core, an uneven share of them costs little.
_EVEN_ENOUGH = 8


def suits(stages: Stages, cpu: Cpu) -> bool:
    return stages.size % cpu.lanes(4) == 0


def write(stages: Stages, kind: str, cpu: Cpu) -> None:
    count = at_most(divisors(stages.group), _MOST_HEADS)
    groups, keys = stages.heads // count, as_expr(stages.keys)
    is_even = kind == "serial" or (constant(groups) or 0) >= _EVEN_ENOUGH * cpu.cores
    parts = 1 if is_even else cpu.cores // math.gcd(cpu.cores, constant(groups) or cpu.cores)
    # For each head and part: the weighted values, and then the highest score and the total weight.
    sums = scratch([tirx.max(stages.heads, 1), parts, stages.value_size], "float32", is_shared=True)
    scales = scratch([tirx.max(stages.heads, 1), parts, 2], "float32", is_shared=True)
    length = ceiling(ceiling(keys, parts), _BLOCK) * _BLOCK
    with loop(groups * parts, kind) as number:
        first, part = held(number // parts * count), held(number % parts)
        job = _Job(stages, [Head(stages, held(first + n)) for n in range(count)], cpu)
        job.write(held(part * length), held(tirx.min((part + 1) * length, keys)))
        with loop(count) as n:
            job.across(lambda e: store(sums, (first + n, part, e), job.results[n, e]))
            store(scales, (first + n, part, 0), job.highest[n])
            store(scales, (first + n, part, 1), job.total(n))
    with loop(stages.heads) as number:
        _join(stages, Head(stages, held(number)), sums, scales, cpu.lanes(4))


def _join(stages: Stages, head: Head, sums: Any, scales: Any, lanes: int) -> None:
    size, parts, zero = stages.value_size, sums.shape[1], as_expr(0)
    highest, total = Variable(-math.inf, "float32"), Variable(0, "float32")
    results = scratch([size], "float32")
    in_vectors(size, lanes, lambda e: store(results, e, 0))
    with loop(parts) as part:
        highest.set(larger(scales[head.number, part, zero], highest.value))
    with loop(parts) as part:
        at = head.number, part
        decay = Variable(tirx.exp(scales[*at, zero] - shift(highest.value)), "float32").value
        total.set(total.value + decay * scales[*at, zero + 1])
        in_vectors(size, lanes, lambda e: store(results, e, results[e] + decay * sums[*at, e]))
    is_seen, none = stages.is_seen(total.value), scalar(0, "float32")
    in_vectors(
        size,
        lanes,
        lambda e: head.put(zero, e, tirx.Select(is_seen, results[e] / total.value, none)),
    )


class _Job:
    """Heads that share their keys and values. Its buffers have a row for each."""

    def __init__(self, stages: Stages, heads: list[Head], cpu: Cpu) -> None:
        self.stages, self.heads, self.cpu, self.lanes = stages, heads, cpu, cpu.lanes(4)
        self.key, self.value = heads[0].key, heads[0].value
        self.queries, self.results = self.by_head(stages.size), self.by_head(stages.value_size)
        self.scores, self.totals = self.by_head(_BLOCK), self.by_head(self.lanes)
        self.highest, self.decay = self.by_head(), self.by_head()

    def by_head(self, *shape: int) -> Any:
        return scratch([len(self.heads), *shape], "float32")

    def across(self, write: Callable[[Expr], None]) -> None:
        in_vectors(self.stages.value_size, self.lanes, write)

    def total(self, n: Expr) -> Expr:
        return sum(
            (self.totals[n, as_expr(lane)] for lane in range(1, self.lanes)),
            self.totals[n, as_expr(0)],
        )

    def width(self, count: int) -> int:
        """Return the widest tile that fits the registers, among the divisors of a count."""
        rows = len(self.heads)
        return at_most(divisors(count), (self.cpu.registers - 1 - min(rows, 3)) // rows)

    def write(self, first: Expr, end: Expr) -> None:
        for row, head in enumerate(self.heads):
            self.begin(as_expr(row), head)
        with loop(ceiling(tirx.max(end - first, 0), _BLOCK)) as block:
            start = held(first + block * _BLOCK)
            count = held(tirx.min(end - start, _BLOCK))
            with loop(ceiling(count, self.lanes)) as vector:
                self.write_scores(start, vector * self.lanes, count)
            for row, head in enumerate(self.heads):
                self.write_weights(as_expr(row), head, start, count)
            self.add_values(start, count)

    def begin(self, n: Expr, head: Head) -> None:
        size, lanes = self.stages.size, self.lanes
        in_vectors(size, lanes, lambda e: store(self.queries, (n, e), head.query(as_expr(0), e)))
        self.across(lambda e: store(self.results, (n, e), 0))
        in_vectors(lanes, lanes, lambda lane: store(self.totals, (n, lane), 0))
        store(self.highest, n, -math.inf)

    def write_scores(self, start: Expr, left: Expr, count: Expr) -> None:
        """Make one vector of scores for each head. Those past the last key repeat it."""
        lanes, width = self.lanes, self.width(min(self.lanes, 4))
        partial, places = self.by_head(lanes, lanes), scratch([width], "int64")
        with loop(lanes // width) as step:
            with loop(width, "unroll") as n:
                store(places, n, start + tirx.min(left + step * width + n, count - 1))
                self.fetch(places[n])
            tile = RegisterTile(len(self.heads), width, lanes, self.cpu)
            tile.fill(lambda *_: 0)
            with loop(self.stages.size // lanes) as part:
                tile.update(
                    lambda row, n, lane, total: (
                        total
                        + self.queries[as_expr(row), part * lanes + lane]
                        * self.key(part * lanes + lane, places[n])
                    )
                )
            tile.drain(lambda row, n, lane, own: store(partial, (row, step * width + n, lane), own))
        with loop(len(self.heads)) as row:
            sum_rows(
                lanes,
                lambda n, lane: partial[row, n, lane],
                lambda n, total: store(self.scores, (row, left + n), total),
            )

    def fetch(self, key: Expr) -> None:
        """Memory would stand idle for the values while keys are read, and the other way round."""
        for entry in range(0, self.stages.value_size, _LINE):
            prefetch(self.value(key, as_expr(entry)))
        ahead = tirx.min(key + _BLOCK, self.stages.keys - 1)
        for entry in range(0, self.stages.size, _LINE):
            prefetch(self.key(as_expr(entry), ahead))

    def write_weights(self, n: Expr, head: Head, start: Expr, count: Expr) -> None:
        scores, totals, lanes = self.scores, self.totals, self.lanes
        with loop(count) as key:
            store(scores, (n, key), head.adjust(scores[n, key], as_expr(0), start + key))
        with loop(_BLOCK - count) as key:
            store(scores, (n, count + key), -math.inf)
        # A NaN reaches the result through its weight, so this maximum need not keep it.
        peaks, width = scratch([_BLOCK], "float32"), _BLOCK
        in_vectors(_BLOCK, _BLOCK, lambda key: store(peaks, key, scores[n, key]))
        while width := width // 2:
            in_vectors(
                width, width, lambda key: store(peaks, key, larger(peaks[key + width], peaks[key]))
            )
        highest = Variable(larger(peaks[as_expr(0)], self.highest[n]), "float32").value
        shifted = Variable(shift(highest), "float32").value
        store(self.decay, n, tirx.exp(self.highest[n] - shifted))
        store(self.highest, n, highest)
        in_vectors(
            lanes, lanes, lambda lane: store(totals, (n, lane), totals[n, lane] * self.decay[n])
        )
        with loop(_BLOCK // lanes) as vector, loop(lanes, "vectorized") as lane:
            at = n, vector * lanes + lane
            store(scores, at, tirx.exp(scores[at] - shifted))
            store(totals, (n, lane), totals[n, lane] + scores[at])

    def add_values(self, start: Expr, count: Expr) -> None:
        size, results = self.stages.value_size, self.results
        lanes = math.gcd(size, self.lanes)
        width = self.width(size // lanes)
        with loop(size // lanes // width) as panel:

            def entry(vector: Expr, lane: Expr) -> Expr:
                return (panel * width + vector) * lanes + lane

            tile = RegisterTile(len(self.heads), width, lanes, self.cpu)
            tile.fill(lambda row, *at: results[row, entry(*at)] * self.decay[row])
            with loop(count) as key:
                tile.multiply_add(
                    lambda row, _: self.scores[as_expr(row), key],
                    lambda *at: self.value(start + key, entry(*at)),
                )
            tile.drain(lambda row, v, lane, total: store(results, (row, entry(v, lane)), total))
