"""Attention in tiles, with a running softmax, so that the matrix of scores is never written out.

A job takes one head and a few vectors of queries, with a query in each lane. Keys and values are
only ever broadcast, so they are read where they lie, and the softmax needs no sum across lanes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tunebook._ir.statements import (
    Expr,
    Variable,
    apart,
    as_expr,
    coordinates,
    is_equal,
    loop,
    prefetch,
    scalar,
    scratch,
    store,
    transpose,
)
from tunebook._kernels.choices import Choose
from tunebook._tvm.processor import Cpu

# A block's scores and values, the queries and the results should stay near the first cache.
_KEYS_IN_BLOCK = 48
_MOST_ROWS = 8
_LINE = 16  # elements in a line of the cache
# What a varying number of queries is taken to be. Tiles for it waste little on short inputs.
_LIKELY_QUERIES = 32

#: Given a head, returns a function from two indices to an element of that head's matrix.
Matrices = Callable[[Expr], Callable[..., Any]]
#: The rows and the vectors of a register tile.
Tile = tuple[int, int]


@dataclass(frozen=True)
class Attention:
    heads: Any
    queries: Any
    keys: Any
    size: int
    value_size: int
    #: By query and entry, by entry and key, and by key and entry.
    query: Matrices
    key: Matrices
    value: Matrices
    #: Takes a score, its query and its key, and returns what the softmax is to see.
    adjust: Matrices
    #: Takes a query, an entry and a result, and stores it.
    put: Matrices
    #: Whether a query that may see no key gives zeros, and not NaN.
    gives_zeros: bool


def tile_of(queries: Any, cpu: Cpu, choose: Choose) -> Tile:
    needed = -(-(queries if isinstance(queries, int) else _LIKELY_QUERIES) // cpu.lanes(4))

    def rows(vectors: int) -> int:
        return min(_MOST_ROWS, (cpu.registers - 1) // vectors - 1)

    def cycles(vectors: int) -> float:
        return -(-needed // vectors) * (vectors + (vectors + rows(vectors)) / rows(vectors) / 3)

    costs = {n: cycles(n) for n in (1, 2, 3, 4) if rows(n) >= 4}
    usual = min(costs, key=costs.__getitem__)
    if needed == 1 and isinstance(queries, int):
        return rows(1), 1
    # For a range, the cycles are those of a mere guess at its size.
    vectors = choose(
        "vectors", costs if isinstance(queries, int) else dict.fromkeys(costs, 1), usual
    )
    return rows(vectors), vectors


def along(size: int, lanes: int, write: Callable[[Expr], None]) -> None:
    """Write a statement for each of ``size`` entries, in vectors of up to ``lanes``."""
    lanes = math.gcd(size, lanes)
    with loop(size // lanes) as step, loop(lanes, "vectorized") as lane:
        write(step * lanes + lane)


def write_attention(attention: Attention, tile: Tile, cpu: Cpu) -> None:
    rows, vectors = tile
    width = vectors * cpu.lanes(4)
    groups = tirx.truncdiv(as_expr(attention.queries) + width - 1, width)
    with loop(attention.heads * groups, "parallel" if cpu.cores > 1 else "serial") as job:
        head, group = (
            Variable(i).value for i in coordinates(job, [as_expr(attention.heads), groups])
        )
        _Job(attention, head, group * width, rows, vectors, cpu.lanes(4)).write()


class _Job:
    def __init__(
        self, attention: Attention, head: Expr, first: Expr, rows: int, vectors: int, lanes: int
    ) -> None:
        self.attention, self.head, self.first = attention, head, first
        self.rows, self.vectors, self.lanes = rows, vectors, lanes
        self.count = Variable(tirx.min(attention.queries - first, vectors * lanes)).value
        self.queries = self.lines(attention.size)
        self.results = self.lines(attention.value_size)
        self.scores = self.lines(_KEYS_IN_BLOCK + rows)
        self.values = scratch([_KEYS_IN_BLOCK, attention.value_size], "float32")
        # For each query: its highest score so far, the sum of its weights on that scale, and by
        # how much the last block lowered the weights before it.
        self.highest, self.total, self.decay = (self.lines() for _ in range(3))

    def lines(self, *shape: int) -> Any:
        return scratch([*shape, self.vectors * self.lanes], "float32")

    def across(self, write: Callable[[Expr], None], kind: str = "unroll") -> None:
        """Write a statement for each query."""
        with loop(self.vectors, kind) as vector, loop(self.lanes, "vectorized") as lane:
            write(vector * self.lanes + lane)

    def write(self) -> None:
        attention = self.attention
        query, put = attention.query(self.head), attention.put(self.head)
        self.key, self.value = attention.key(self.head), attention.value(self.head)
        self.adjust = attention.adjust(self.head)
        self.load_queries(query)
        with loop(attention.value_size) as entry:
            self.across(lambda q: store(self.results, (entry, q), 0))
        self.across(lambda q: store(self.highest, q, -math.inf))
        self.across(lambda q: store(self.total, q, 0))

        keys = as_expr(attention.keys)
        with loop(tirx.truncdiv(keys + _KEYS_IN_BLOCK - 1, _KEYS_IN_BLOCK)) as block:
            start = block * _KEYS_IN_BLOCK
            count = Variable(tirx.min(keys - start, _KEYS_IN_BLOCK)).value
            self.write_scores(start, count)
            with apart("softmax"):
                self.write_weights(start, count)
            self.write_results(start, count)

        def normalize(entry: Expr, q: Expr) -> None:
            result = self.results[entry, q] * self.decay[q]
            is_seen = self.total[q] != 0 if attention.gives_zeros else keys > 0
            store(self.results, (entry, q), tirx.Select(is_seen, result, scalar(0, "float32")))

        self.across(lambda q: store(self.decay, q, 1 / self.total[q]))
        with loop(attention.value_size) as entry:
            self.across(lambda q: normalize(entry, q))
        self.store_results(put)

    def squares(self, size: int) -> int:
        """Return how many squares of entries are turned in registers. The rest go one by one."""
        return 0 if is_equal(self.attention.queries, 1) else size // self.lanes

    def load_queries(self, query: Callable[..., Expr]) -> None:
        """The lanes past the last query repeat it."""
        size, lanes = self.attention.size, self.lanes
        turned = self.squares(size) * lanes

        def load(q: Expr, entry: Expr) -> Expr:
            return query(self.first + tirx.min(q, self.count - 1), entry)

        with loop(self.vectors) as vector, loop(turned // lanes) as square:
            left, top = vector * lanes, square * lanes
            transpose(
                lanes,
                lambda q, entry: load(left + q, top + entry),
                lambda entry, q, value: store(self.queries, (top + entry, left + q), value),
            )
        with loop(size - turned) as entry:
            self.across(lambda q: store(self.queries, (turned + entry, q), load(q, turned + entry)))

    def store_results(self, put: Callable[..., None]) -> None:
        size, lanes = self.attention.value_size, self.lanes
        turned = self.squares(size) * lanes
        with loop(self.vectors) as vector, loop(turned // lanes) as square:
            left, top = vector * lanes, square * lanes
            # The lanes past the last query may have met other masks, so they must not be stored.
            rows = scratch([lanes, lanes], "float32")
            transpose(
                lanes,
                lambda entry, q: self.results[top + entry, left + q],
                lambda q, entry, value: store(rows, (q, entry), value),
            )
            with loop(tirx.min(self.count - left, lanes)) as q, loop(lanes, "vectorized") as entry:
                put(self.first + left + q, top + entry, rows[q, entry])
        with loop(self.count) as q, loop(size - turned) as entry:
            put(self.first + q, turned + entry, self.results[turned + entry, q])

    def multiply(
        self, sums: Any, steps: Any, numbers: Sequence[Callable[[Expr], Expr]], lines: Any
    ) -> None:
        """Add to each row of a register tile: over all steps, its number times the step's line."""
        with loop(steps) as step:
            for row, number in enumerate(numbers):

                def add(q: Expr, row: int = row, number: Any = number) -> None:
                    store(sums, (row, q), sums[as_expr(row), q] + number(step) * lines[step, q])

                self.across(add)

    def write_scores(self, start: Expr, count: Expr) -> None:
        rows = self.rows
        with loop(tirx.truncdiv(count + rows - 1, rows)) as tile:
            # A key past the last is taken to be the last, and its scores are never read.
            keys = [
                Variable(start + tirx.min(tile * rows + n, count - 1)).value for n in range(rows)
            ]
            sums = self.lines(rows)
            with loop(rows, "unroll") as row:
                self.across(lambda q: store(sums, (row, q), 0))
            numbers = [lambda entry, key=key: self.key(entry, key) for key in keys]
            self.multiply(sums, self.attention.size, numbers, self.queries)
            with loop(rows, "unroll") as row:
                self.across(lambda q: store(self.scores, (tile * rows + row, q), sums[row, q]))

    def write_weights(self, start: Expr, count: Expr) -> None:
        scores, highest, shift, total = self.scores, self.lines(), self.lines(), self.lines()

        def adjust(key: Expr, q: Expr) -> None:
            store(scores, (key, q), self.adjust(scores[key, q], self.first + q, start + key))
            # A NaN reaches the result through its weight, so this maximum need not keep it.
            score = scores[key, q]
            store(highest, q, tirx.Select(score > highest[q], score, highest[q]))

        def rescale(q: Expr) -> None:
            # While a query has seen no key, its weights are zero on any scale.
            store(shift, q, tirx.Select(highest[q] == -math.inf, scalar(0, "float32"), highest[q]))
            store(self.decay, q, tirx.exp(self.highest[q] - shift[q]))
            store(self.highest, q, highest[q])
            store(total, q, self.total[q] * self.decay[q])

        def weigh(key: Expr, q: Expr) -> None:
            store(scores, (key, q), tirx.exp(scores[key, q] - shift[q]))
            store(total, q, total[q] + scores[key, q])

        self.across(lambda q: store(highest, q, self.highest[q]))
        with loop(count) as key:
            self.across(lambda q: adjust(key, q))
        self.across(rescale)
        with loop(count) as key:
            self.across(lambda q: weigh(key, q))
            self.fetch(tirx.min(start + key + _KEYS_IN_BLOCK, self.attention.keys - 1))
        self.across(lambda q: store(self.total, q, total[q]))

    def fetch(self, key: Expr) -> None:
        """Keys lie too far apart for the processor to fetch the next block's by itself."""
        for entry in range(0, self.attention.size, _LINE):
            prefetch(self.key(as_expr(entry), key))
        for entry in range(0, self.attention.value_size, _LINE):
            prefetch(self.value(key, as_expr(entry)))

    def write_results(self, start: Expr, count: Expr) -> None:
        size = self.attention.value_size
        # Where they lie, the values of a block would crowd into a few sets of the cache.
        with loop(count) as key:
            along(
                size, self.lanes, lambda e: store(self.values, (key, e), self.value(start + key, e))
            )
        rows = next((n for n in range(self.rows, 3, -1) if size % n == 0), min(self.rows, size))
        with loop(size // rows) as tile:
            self.add_values(tile * rows, rows, count)
        if size % rows:
            with loop(1):
                self.add_values(as_expr(size - size % rows), size % rows, count)

    def add_values(self, first: Expr, rows: int, count: Expr) -> None:
        sums, results = self.lines(rows), self.results
        with loop(rows, "unroll") as row:
            self.across(lambda q: store(sums, (row, q), results[first + row, q] * self.decay[q]))
        numbers = [lambda key, row=row: self.values[key, first + row] for row in range(rows)]
        self.multiply(sums, count, numbers, self.scores)
        with loop(rows, "unroll") as row:
            self.across(lambda q: store(results, (first + row, q), sums[row, q]))
