"""The register tile: a few rows of a few vectors of accumulators, held through a reduction.

Every matmul that we write goes through it, so a new number format or instruction is added once.
"""

from collections.abc import Callable, Iterator

from tvm import tirx

from tunebook._ir.analysis import Stage, heaviest_reduction
from tunebook._ir.statements import Expr, as_expr, loop, scratch, store, store_vector
from tunebook._kernels.formats.table import FLOAT32, Format
from tunebook._tvm.processor import Cpu


def tiled_reduction(stages: list[Stage]) -> Stage | None:
    """Return the reduction that does most of a kernel's work, if a register tile suits it."""
    anchor = heaviest_reduction(stages)
    if anchor is None or not anchor.spatial:
        return None
    is_in_order = anchor.write.plain == anchor.spatial == tuple(range(len(anchor.spatial)))
    is_plain_sum = len(anchor.reads) == 1 and len(anchor.reduced) == 1  # it is bound by memory
    has_rival = any(s.reduced and 4 * s.size() > anchor.size() for s in stages if s is not anchor)
    return anchor if is_in_order and not is_plain_sum and not has_rival else None


def fits(rows: int, vectors: int, cpu: Cpu, format: Format = FLOAT32) -> bool:
    """Tell whether the accumulators, the shorter side's operands and one more fit the registers."""
    return rows * vectors + min(rows, vectors) + 1 + format.spare_registers <= cpu.registers


def most_rows(vectors: int, cpu: Cpu, format: Format = FLOAT32) -> int:
    """Return the height of the tallest tile that can keep a row of weights in registers too."""
    return (cpu.registers - 1 - format.spare_registers) // vectors - 1


class RegisterTile:
    """Writes statements where it is made. ``index`` gives a number the type of the loops around."""

    def __init__(
        self,
        rows: int,
        vectors: int,
        lanes: int,
        cpu: Cpu,
        format: Format = FLOAT32,
        dtype: str = "float32",
        index: Callable[[int], Expr] = as_expr,
    ) -> None:
        self._rows, self._vectors, self._lanes = rows, vectors, lanes
        self._registers = cpu.registers - format.spare_registers
        self._format, self._index = format, index
        self._accumulators = scratch([rows, vectors, lanes], dtype)

    def fill(self, value: Callable[[Expr, Expr, Expr], Expr]) -> None:
        """Set each accumulator to ``value(row, vector, lane)``."""
        self.drain(lambda *at: store(self._accumulators, at[:3], value(*at[:3])))

    def drain(self, put: Callable[[Expr, Expr, Expr, Expr], None]) -> None:
        """Call ``put(row, vector, lane, accumulator)`` for each accumulator."""
        with (
            loop(self._index(self._rows), "unroll") as row,
            loop(self._index(self._vectors), "unroll") as vector,
            loop(self._index(self._lanes), "vectorized") as lane,
        ):
            put(row, vector, lane, self._accumulators[row, vector, lane])

    def update(self, value: Callable[[int, Expr, Expr, Expr], Expr]) -> None:
        """Take one step of any reduction: ``acc = value(row, vector, lane, acc)``."""
        for row, vector in self._in_order():
            with loop(self._index(self._lanes), "vectorized") as lane:
                at = self._index(row), vector, lane
                store(self._accumulators, at, value(row, vector, lane, self._accumulators[at]))

    def multiply_add(
        self, data: Callable[[int, Expr], Expr], weight: Callable[[Expr, Expr], Expr]
    ) -> None:
        """Take one step of a matmul: ``acc += data(row, vector) * weight(vector, lane)``.

        A format with a dot-product instruction takes a whole group of products in one step. The
        two functions must then return loads, of the first element of each group.
        """
        group, lanes, dtype = self._format.group, self._lanes, str(self._accumulators.dtype)
        if self._format.instruction is None:
            self.update(
                lambda row, v, lane, acc: (
                    acc + data(row, v).astype(dtype) * weight(v, lane).astype(dtype)
                )
            )
            return
        for row, vector in self._in_order():
            word = tirx.reinterpret("int32", _run_from(data(row, vector), group))
            repeated = f"{self._format.data}x{lanes * group}"
            operands = (
                tirx.reinterpret(repeated, tirx.Broadcast(word, lanes)),
                _run_from(weight(vector, self._index(0)), lanes * group),
            )
            at = self._index(row), vector, tirx.Ramp(self._index(0), self._index(1), lanes)
            total = self._format.instruction(self._accumulators[at], *operands)
            store_vector(self._accumulators, at, total)

    def finish(self) -> None:
        """Make int32 sums of the accumulators, if the format's instruction leaves that undone."""
        if self._format.finish is None:
            return
        whole = tirx.Ramp(self._index(0), self._index(1), self._lanes)
        for row, vector in self._in_order():
            at = self._index(row), vector, whole
            store_vector(self._accumulators, at, self._format.finish(self._accumulators[at]))

    def _in_order(self) -> Iterator[tuple[int, Expr]]:
        """Yield each row's number with an unrolled loop over the vectors.

        LLVM keeps the operands of the inner loop in registers. If the tile leaves too few for its
        vectors, the rows go inside, or some accumulators would be spilled at every step.
        """
        rows, vectors = self._rows, self._vectors
        is_crowded = (rows + 1) * vectors + 1 > self._registers
        inside = rows if is_crowded and rows < vectors else 1
        for first in range(0, rows, inside):
            with loop(self._index(vectors), "unroll") as vector:
                for row in range(first, first + inside):
                    yield row, vector


def _run_from(load: Expr, count: int) -> Expr:
    """Load ``count`` neighbouring elements, from the one that ``load`` reads."""
    *outer, first = load.indices
    return load.source[(*outer, tirx.Ramp(first, tirx.const(1, str(first.ty.dtype)), count))]
