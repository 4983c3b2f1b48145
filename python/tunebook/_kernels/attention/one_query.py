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
    loop,
    scalar,
    scratch,
    store,
    transpose,
)
from tunebook._kernels.attention.writer import Attention, along
from tunebook._tvm.processor import Cpu


def suits_step(attention: Attention, cpu: Cpu) -> bool:
    return attention.size % cpu.lanes(4) == 0


def write_step(attention: Attention, cpu: Cpu) -> None:
    with loop(attention.heads, "parallel" if cpu.cores > 1 else "serial") as head:
        _Step(attention, Variable(head).value, cpu.lanes(4)).write()


class _Step:
    def __init__(self, attention: Attention, head: Expr, lanes: int) -> None:
        self.attention, self.head, self.lanes = attention, head, lanes
        self.query = scratch([attention.size], "float32")
        self.results = scratch([attention.value_size], "float32")
        self.highest, self.total = Variable(-math.inf, "float32"), Variable(0, "float32")

    def write(self) -> None:
        attention, lanes, results = self.attention, self.lanes, self.results
        query, put, first = attention.query(self.head), attention.put(self.head), as_expr(0)
        along(attention.size, lanes, lambda e: store(self.query, e, query(first, e)))
        along(attention.value_size, lanes, lambda e: store(results, e, 0))
        keys = as_expr(attention.keys)
        with loop(tirx.truncdiv(keys + lanes - 1, lanes)) as block:
            count = Variable(tirx.min(keys - block * lanes, lanes)).value
            self.add_values(self.scores(block * lanes, count), block * lanes, count)
        total, zero = self.total.value, scalar(0, "float32")
        is_seen = total != 0 if attention.gives_zeros else keys > 0
        along(
            attention.value_size,
            lanes,
            lambda e: put(first, e, tirx.Select(is_seen, results[e] / total, zero)),
        )

    def scores(self, start: Expr, count: Expr) -> Any:
        """Return one vector of scores. Those past the last key repeat it, and are never used."""
        lanes, key = self.lanes, self.attention.key(self.head)
        partial, scores = scratch([lanes, lanes], "float32"), scratch([lanes], "float32")
        with loop(lanes) as n:
            place = Variable(start + tirx.min(n, count - 1)).value
            along(lanes, lanes, lambda lane: store(partial, (n, lane), 0))
            with loop(self.attention.size // lanes) as step, loop(lanes, "vectorized") as lane:
                product = self.query[step * lanes + lane] * key(step * lanes + lane, place)
                store(partial, (n, lane), partial[n, lane] + product)
        along(lanes, lanes, lambda n: store(scores, n, 0))
        transpose(
            lanes,
            lambda n, lane: partial[n, lane],
            lambda _, n, value: store(scores, n, scores[n] + value),
        )
        return scores

    def add_values(self, scores: Any, start: Expr, count: Expr) -> None:
        attention, lanes, results = self.attention, self.lanes, self.results
        adjust, value = attention.adjust(self.head), attention.value(self.head)
        highest, before = self.highest, Variable(self.highest.value, "float32").value
        with loop(count) as n:
            store(scores, n, adjust(scores[n], as_expr(0), start + n))
            highest.set(tirx.max(scores[n], highest.value))
        # While the query has seen no key, its weights are zero on any scale.
        shift = tirx.Select(highest.value == -math.inf, scalar(0, "float32"), highest.value)
        decay = Variable(tirx.exp(before - shift), "float32").value
        along(lanes, lanes, lambda n: store(scores, n, tirx.exp(scores[n] - shift)))
        along(attention.value_size, lanes, lambda e: store(results, e, results[e] * decay))
        self.total.set(self.total.value * decay)
        with loop(count) as n:
            self.total.set(self.total.value + scores[n])
            along(
                attention.value_size,
                lanes,
                lambda e: store(results, e, results[e] + scores[n] * value(start + n, e)),
            )
