"""Attention for one query, as in a language model's step.

A tile of queries would use one lane of each vector. Here the vectors run along a head's entries, so
the keys and values are read at the speed of memory.
"""

import math
from typing import Any

from tvm import tirx

from tunebook._ir.statements import (
    Expr,
    Variable,
    as_expr,
    held,
    in_vectors,
    loop,
    scalar,
    scratch,
    store,
    transpose,
)
from tunebook._kernels.attention.stages import Head, Stages, shift
from tunebook._tvm.processor import Cpu


def suits(stages: Stages, cpu: Cpu) -> bool:
    return stages.size % cpu.lanes(4) == 0


def write(stages: Stages, kind: str, cpu: Cpu) -> None:
    with loop(stages.heads, kind) as head:
        _Job(stages, Head(stages, held(head)), cpu.lanes(4)).write()


class _Job:
    def __init__(self, stages: Stages, head: Head, lanes: int) -> None:
        self.stages, self.head, self.lanes = stages, head, lanes
        self.query = scratch([stages.size], "float32")
        self.results = scratch([stages.value_size], "float32")
        self.highest, self.total = Variable(-math.inf, "float32"), Variable(0, "float32")

    def write(self) -> None:
        stages, lanes, results = self.stages, self.lanes, self.results
        query, put, first = self.head.query, self.head.put, as_expr(0)
        in_vectors(stages.size, lanes, lambda e: store(self.query, e, query(first, e)))
        in_vectors(stages.value_size, lanes, lambda e: store(results, e, 0))
        keys = as_expr(stages.keys)
        with loop(tirx.truncdiv(keys + lanes - 1, lanes)) as block:
            count = held(tirx.min(keys - block * lanes, lanes))
            self.add_values(self.scores(block * lanes, count), block * lanes, count)
        total, zero = self.total.value, scalar(0, "float32")
        is_seen = stages.is_seen(total)
        in_vectors(
            stages.value_size,
            lanes,
            lambda e: put(first, e, tirx.Select(is_seen, results[e] / total, zero)),
        )

    def scores(self, start: Expr, count: Expr) -> Any:
        """Return one vector of scores. Those past the last key repeat it, and are never used."""
        lanes, key = self.lanes, self.head.key
        partial, scores = scratch([lanes, lanes], "float32"), scratch([lanes], "float32")
        with loop(lanes) as n:
            place = held(start + tirx.min(n, count - 1))
            in_vectors(lanes, lanes, lambda lane: store(partial, (n, lane), 0))
            with loop(self.stages.size // lanes) as step, loop(lanes, "vectorized") as lane:
                product = self.query[step * lanes + lane] * key(step * lanes + lane, place)
                store(partial, (n, lane), partial[n, lane] + product)
        in_vectors(lanes, lanes, lambda n: store(scores, n, 0))
        transpose(
            lanes,
            lambda n, lane: partial[n, lane],
            lambda _, n, value: store(scores, n, scores[n] + value),
        )
        return scores

    def add_values(self, scores: Any, start: Expr, count: Expr) -> None:
        stages, lanes, results = self.stages, self.lanes, self.results
        adjust, value = self.head.adjust, self.head.value
        highest, before = self.highest, Variable(self.highest.value, "float32").value
        with loop(count) as n:
            store(scores, n, adjust(scores[n], as_expr(0), start + n))
            highest.set(tirx.max(scores[n], highest.value))
        shifted = shift(highest.value)
        decay = Variable(tirx.exp(before - shifted), "float32").value
        in_vectors(lanes, lanes, lambda n: store(scores, n, tirx.exp(scores[n] - shifted)))
        in_vectors(stages.value_size, lanes, lambda e: store(results, e, results[e] * decay))
        self.total.set(self.total.value * decay)
        with loop(count) as n:
            self.total.set(self.total.value + scores[n])
            in_vectors(
                stages.value_size,
                lanes,
                lambda e: store(results, e, results[e] + scores[n] * value(start + n, e)),
            )
