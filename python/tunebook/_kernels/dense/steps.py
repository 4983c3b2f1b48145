"""Writes one step of a reduction over a register tile, for each kind of weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm
from tvm import tirx

from tunebook._ir.analysis import find, position
from tunebook._ir.formulas import Formula, Place
from tunebook._ir.statements import Expr, loop, scratch, store, store_vector
from tunebook._kernels.dense.shape import PanelShape
from tunebook._kernels.formats.table import PAIRS_FIT, Dot, add_products, ways_of
from tunebook._tvm.processor import Cpu

#: The data and the weight, of which a stage adds up the products.
Factors = tuple[Expr, Expr]
#: Gives the first column of each of a tile's vectors.
Columns = Callable[[Expr], Expr]


class Step:
    """Each sum takes its next value by the stage's own formula, which suits any reduction.

    A ``step`` gives the axes of the reduction, but for ``shape.inner``, and those of the batch.
    ``rows`` give the other axes of each row.
    """

    def __init__(self, anchor: Formula, shape: PanelShape, vectors: int, registers: int) -> None:
        self.anchor, self.shape, self.index, self._vectors = anchor, shape, anchor.index, vectors
        self._registers = registers

    def vectors(self) -> Any:
        return loop(self.index(self._vectors), "unroll")

    def lanes(self) -> Any:
        return loop(self.index(self.shape.lanes), "vectorized")

    def sums_of(self, rows: Sequence[Place]) -> Iterator[tuple[Expr, Place, Expr]]:
        """Run through a tile's sums. Give the row's number and place, and the vector's number.

        LLVM keeps the operands of the inner loop in registers. If a tile leaves too few for its
        vectors, the rows go inside, or some sums would move to memory and back at every step.
        """
        is_crowded = (len(rows) + 1) * self._vectors + 1 > self._registers
        inside = len(rows) if is_crowded and len(rows) < self._vectors else 1
        for first in range(0, len(rows), inside):
            with self.vectors() as vector:
                for row in range(first, first + inside):
                    yield self.index(row), rows[row], vector

    @contextlib.contextmanager
    def within(self, step: Place) -> Iterator[tuple[Expr, Place]]:
        """Run through the inner axis. Give its value, and the step with that."""
        if (axis := self.shape.inner) is None:
            yield self.index(0), step
            return
        with loop(self.anchor.extent(axis), "unroll") as inner:
            yield inner, {**step, axis: inner}

    def write(self, sums: Any, rows: Sequence[Place], step: Place, columns: Columns) -> None:
        anchor = self.anchor
        with self.within(step) as (_, place):
            for row, own, vector in self.sums_of(rows):
                with self.lanes() as lane:
                    at = {**own, **place, self.shape.vector: columns(vector) + lane}
                    slot = row, vector, lane
                    store(sums, slot, anchor.value(at, anchor.buffer, sums[slot]))


class WideningStep(Step):
    """Weights that are stored narrow are widened once, for all the rows that follow."""

    def __init__(
        self, anchor: Formula, shape: PanelShape, vectors: int, registers: int, factors: Factors
    ) -> None:
        super().__init__(anchor, shape, vectors, registers)
        self._data, self._weight = factors

    def write(self, sums: Any, rows: Sequence[Place], step: Place, columns: Columns) -> None:
        wide = scratch([self._vectors, self.shape.lanes], self.anchor.dtype)
        with self.within(step) as (_, place):
            self._widen(wide, (), place, columns)
            self._multiply(sums, rows, place, wide, ())

    def widen(self, wide: Any, slot: Sequence[Expr], step: Place, columns: Columns) -> None:
        """Put a step's weights at ``wide[*slot, inner, vector, lane]``."""
        with self.within(step) as (inner, place):
            self._widen(wide, (*slot, inner), place, columns)

    def write_widened(
        self, sums: Any, rows: Sequence[Place], step: Place, wide: Any, slot: Sequence[Expr]
    ) -> None:
        # Unrolling the inner axis would gain nothing here.
        axis = self.shape.inner
        with loop(self.index(1) if axis is None else self.anchor.extent(axis)) as inner:
            place = step if axis is None else {**step, axis: inner}
            self._multiply(sums, rows, place, wide, (*slot, inner))

    def _widen(self, wide: Any, slot: Sequence[Expr], at: Place, columns: Columns) -> None:
        with self.vectors() as vector, self.lanes() as lane:
            weight = self.anchor.at(self._weight, {**at, self.shape.vector: columns(vector) + lane})
            store(wide, (*slot, vector, lane), weight)

    def _multiply(
        self, sums: Any, rows: Sequence[Place], at: Place, wide: Any, slot: Sequence[Expr]
    ) -> None:
        for row, own, vector in self.sums_of(rows):
            data = self.anchor.at(self._data, {**own, **at})
            with self.lanes() as lane:
                place = row, vector, lane
                store(sums, place, sums[place] + data * wide[(*slot, vector, lane)])


class DotStep(Step):
    """One of the processor's dot products takes the whole inner axis."""

    def __init__(
        self,
        anchor: Formula,
        shape: PanelShape,
        vectors: int,
        registers: int,
        loads: Factors,
        dot: Dot,
    ) -> None:
        super().__init__(anchor, shape, vectors, registers - dot.spare_registers)
        (self._data, self._weight), self._dot = loads, dot

    def _run(self, load: Expr, place: Place, count: int) -> Expr:
        """Load ``count`` elements, from the one that a load of the formula has at this place."""
        *outer, first = self.anchor.at(load, place).indices
        return load.source[(*outer, tirx.Ramp(first, tirx.const(1, str(first.ty.dtype)), count))]

    def write(self, sums: Any, rows: Sequence[Place], step: Place, columns: Columns) -> None:
        shape, index, group = self.shape, self.index, self._dot.group
        whole = tirx.Ramp(index(0), index(1), shape.lanes)
        for row, own, vector in self.sums_of(rows):
            at = {**own, **step, shape.vector: columns(vector)}
            word = tirx.reinterpret("int32", self._run(self._data, at, group))
            weights = self._run(self._weight, at, shape.lanes * group)
            slot = row, vector, whole
            store_vector(sums, slot, add_products(self._dot, sums[slot], word, weights))


def step_of(anchor: Formula, shape: PanelShape, vectors: int, cpu: Cpu) -> Step:
    factors = _factors(anchor)
    if factors and shape.is_widened:
        axes = [axis.var for axis in anchor.block.iter_vars]
        of_data, of_weight = ({position(axes, v) for v in find(f, tirx.Var)} for f in factors)
        if shape.vector not in of_data and of_weight.isdisjoint(shape.row_axes):
            return WideningStep(anchor, shape, vectors, cpu.registers, factors)
    pairs_fit = anchor.block.annotations.get(PAIRS_FIT)
    if factors and pairs_fit is not None and shape.lanes == cpu.lanes(4):
        loads = factors[0].value, factors[1].value
        for dot in ways_of(cpu):
            is_exact = bool(pairs_fit) or not dot.saturates
            if (dot.dtype, dot.group) == (str(loads[0].ty.dtype), shape.group) and is_exact:
                return DotStep(anchor, shape, vectors, cpu.registers, loads, dot)
    return Step(anchor, shape, vectors, cpu.registers)


def _factors(anchor: Formula) -> Factors | None:
    value = anchor.block.body.value
    if not isinstance(value, tirx.Add) or not isinstance(value.b, tirx.Mul):
        return None
    is_sum = isinstance(value.a, tvm.ir.TensorLoad) and value.a.source.same_as(anchor.buffer)
    return (value.b.a, value.b.b) if is_sum else None
