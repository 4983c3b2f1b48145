"""Writes the arithmetic of ``blocks``: one segment of the data times a panel's weights.

With data ``step * (q - zero)`` and weights ``scale * (w - origin)``, a segment adds::

    scale * (step * dot(q, w) - step * zero * sum(w) - origin * step * sum(q - zero))

Where an instruction takes only 4 bits, a weight of 8 is two *planes*, each multiplied by itself.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tunebook._ir.analysis import Stage
from tunebook._ir.formulas import Formula
from tunebook._ir.statements import (
    Expr,
    as_expr,
    held,
    loop,
    prefetch,
    scalar,
    scratch,
    store,
    store_vector,
)
from tunebook._kernels.formats.table import Format
from tunebook._kernels.register_tile import RegisterTile
from tunebook._kernels.rounding.segments import Segments
from tunebook._tvm.processor import Cpu

# The products of this many bytes with weights of 4 bits fit in two 16-bit sums.
_LONGEST_SEGMENT = 32
_LINE_WORDS, _SMALL_TILE = 16, 4


def anchor_of(stages: Sequence[Stage]) -> Stage:
    return next(s for s in stages if s.reduced and any(r.dtype == "uint32" for r in s.reads))


@dataclass(frozen=True)
class Unpacked:
    """Room for weights as bytes. A slot holds one plane of one segment."""

    #: ``[slot, step, vector, byte]``
    fields: Any
    #: ``[slot, term, vector, lane]``. The terms are the scale, the sum, and any origin.
    terms: Any
    vectors: int


class BlockSteps:
    """Writes the rounding of all the data where it is made."""

    def __init__(
        self, anchor: Formula, bits: int, origin: float | None, format: Format, cpu: Cpu
    ) -> None:
        self._bits, self._format, self._cpu, self._lanes = bits, format, cpu, cpu.lanes(4)
        data, self._words, self._scales, *others = (load.source for load in anchor.loads)
        self._origins = others[-1] if origin is None else None
        _, blocks, words, self.block_lanes = map(int, self._words.shape)
        self._width = min(bits, format.weight_bits)
        self.planes, block = bits // self._width, words * 32 // bits
        # Each plane has the same origin. With the planes' factors, those add up to the weight's.
        self._share = (2**self._width - 1) / (2**bits - 1)
        self._length = math.gcd(block, _LONGEST_SEGMENT)
        self._in_block, self._steps = block // self._length, self._length // format.group
        self.segments = blocks * self._in_block
        rows = anchor.stage.spatial[:-1]
        self._data = Segments(
            lambda place: data[(*[as_expr(0)] * len(rows), place)],  # its rows are contiguous
            anchor.count(rows) * self.segments,
            self._length,
            1 if origin is None else origin * self._share,
            cpu,
        )

    def room(self, slots: int, vectors: int) -> Unpacked:
        terms = [slots, 2 if self._origins is None else 3, vectors, self._lanes]
        fields = scratch([slots, self._steps, vectors, 4 * self._lanes], "uint8")
        return Unpacked(fields, scratch(terms, "float32"), vectors)

    def unpack(
        self, into: Unpacked, slot: Expr, segment: Expr, plane: Expr, columns: Sequence[Expr]
    ) -> None:
        """``columns`` has the first column of each vector."""
        lanes, each, part = self._lanes, 8 // self._bits, segment // self._in_block
        places = [(column // self.block_lanes, column % self.block_lanes) for column in columns]
        first = segment % self._in_block * (self._steps // each)
        mask = tirx.Broadcast(scalar((2**self._width - 1) * 0x01010101, "uint32"), lanes)
        with loop(self._steps, "unroll") as step:
            shift = (step % each * self._bits + plane * self._width).astype("uint32")
            for vector, (block, lane) in enumerate(places):
                words = self._words[block, part, first + step // each, _run(lane, lanes)]
                fields = words >> tirx.Broadcast(shift, lanes) & mask
                at = slot, step, as_expr(vector), _run(0, 4 * lanes)
                store_vector(into.fields, at, tirx.reinterpret(f"uint8x{4 * lanes}", fields))
        factor = (1 + plane * (2**self._width - 1)).astype("float32")
        for vector, (block, start) in enumerate(places):
            with loop(lanes, "vectorized") as lane:
                own = block, part, start + lane
                scale = self._scales[own].astype("float32")
                store(into.terms, (slot, 0, vector, lane), scale * factor)
                if self._origins is not None:
                    origin = self._origins[own].astype("float32")
                    store(into.terms, (slot, 2, vector, lane), origin * self._share)
        self._add_up(into, slot)

    def _add_up(self, weights: Unpacked, slot: Expr) -> None:
        """Find the sum of a slot's weights, as their dot product with ones."""
        whole, ones = _run(0, 4 * self._lanes), scratch([self._format.group], "int8")
        with loop(self._format.group, "vectorized") as place:
            store(ones, place, 1)
        # Narrow fields are first added as bytes, which takes fewer instructions.
        together = self._steps if self._width <= 4 else 1
        tile, added = self._tile(1, weights.vectors), scratch(weights.fields.shape[2:], "uint8")
        with loop(self._steps // together, "unroll") as step:
            with loop(weights.vectors, "unroll") as vector:
                parts = (weights.fields[slot, step + n, vector, whole] for n in range(together))
                store_vector(added, (vector, whole), functools.reduce(operator.add, parts))
            tile.multiply_add(lambda *_: ones[as_expr(0)], lambda *at: added[at])
        tile.finish()
        tile.drain(lambda _, v, lane, total: store(weights.terms, (slot, 1, v, lane), total))

    def multiply(
        self, sums: Any, weights: Unpacked, slot: Expr, segment: Expr, first_row: Expr
    ) -> None:
        """Add a slot's products to ``sums``, which are float32 ``[row, vector, lane]``."""
        tile, data = self._tile(int(sums.shape[0]), weights.vectors), self._data

        def own(row: Expr) -> Expr:
            return (first_row + row) * self.segments + segment

        # Given all the steps at once, LLVM interleaves them and spills a large tile.
        is_small = int(sums.shape[0]) * weights.vectors <= _SMALL_TILE
        unrolled, rounds = (self._steps, 1) if is_small else (2, _opaque(self._steps // 2))
        with loop(rounds) as outer, loop(unrolled, "unroll") as inner:
            step = outer * unrolled + inner
            tile.multiply_add(
                lambda row, _: data.whole[own(row) * self._length + step * self._format.group],
                lambda *at: weights.fields[(slot, step, *at)],
            )
        tile.finish()

        def add(row: Expr, vector: Expr, lane: Expr, dot: Expr) -> None:
            def term(number: int) -> Expr:
                return weights.terms[slot, as_expr(number), vector, lane]

            step, zero, total = data.scales(own(row))
            total = total if self._origins is None else total * term(2)
            value = dot.astype("float32") * step - total - zero * term(1)
            store(sums, (row, vector, lane), sums[row, vector, lane] + value * term(0))

        tile.drain(add)

    def _tile(self, rows: int, vectors: int) -> RegisterTile:
        tile = RegisterTile(rows, vectors, self._lanes, self._cpu, self._format, "int32")
        tile.fill(lambda *_: 0)
        return tile

    def lines(self, vectors: int) -> int:
        """Count the cache lines that one segment of so many vectors takes."""
        return -(-self._length * self._bits // 32 * vectors * self._lanes // _LINE_WORDS)

    def prefetch(self, column: Expr, line: Expr) -> None:
        """Fetch a line of the words from a column's block on. It may lie past their end."""
        zero = as_expr(0)
        prefetch(self._words[column // self.block_lanes, zero, zero, line * _LINE_WORDS])

    def prefetch_scales(self, column: Expr, segment: Expr, vectors: int) -> None:
        place = segment // self._in_block * (vectors * self._lanes)
        for settings in (self._scales, self._origins):
            if settings is not None:
                prefetch(settings[column // self.block_lanes, as_expr(0), place])


def _opaque(count: int) -> Expr:
    """Return a number that LLVM cannot see, so that it does not unroll a loop of that length."""
    fenced = tirx.call_llvm_pure_intrin(
        "float32", "llvm.arithmetic.fence", scalar(count, "float32")
    )
    return held(tirx.max(fenced.astype("int64"), 1))


def _run(first: Expr, count: int) -> Expr:
    return tirx.Ramp(as_expr(first), as_expr(1), count)
