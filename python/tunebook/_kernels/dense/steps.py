"""Writes one step of a panel's reduction into its register tile, as the number format asks."""

from collections.abc import Callable, Sequence
from typing import Any

from tunebook._ir.formulas import Formula, Place
from tunebook._ir.statements import Expr, loop, scratch, store
from tunebook._kernels.dense.shape import PanelShape
from tunebook._kernels.register_tile import RegisterTile


class Steps:
    """The steps of one panel. ``columns`` gives the first column of each of its vectors.

    A ``step`` gives the axes of the batch, and those of the reduction but for ``shape.inner``.
    ``rows`` give the other axes of each row of the tile.
    """

    def __init__(
        self, anchor: Formula, shape: PanelShape, vectors: int, columns: Callable[[Expr], Expr]
    ) -> None:
        self._anchor, self._shape, self._vectors, self._columns = anchor, shape, vectors, columns
        self._inner = anchor.index(1) if shape.inner is None else anchor.extent(shape.inner)
        self._data, self._weight = anchor.factors
        #: Whether the weights can become float32 once, for all the rows that use them.
        self.can_widen = (
            shape.may_copy_weights
            and self._data is not None
            and shape.vector not in anchor.axes_in(self._data)
            and anchor.axes_in(self._weight).isdisjoint(shape.row_axes)
        )

    def write(self, tile: RegisterTile, rows: Sequence[Place], step: Place) -> None:
        anchor = self._anchor
        if self._shape.format.instruction:
            tile.multiply_add(
                lambda row, vector: anchor.at(anchor.loads[0], self._at(step, vector) | rows[row]),
                lambda vector, _: anchor.at(anchor.loads[1], self._at(step, vector)),
            )
            return
        wide = self.can_widen and scratch([self._vectors, self._shape.lanes], anchor.dtype)
        with loop(self._inner, "unroll") as inner:
            place = self._within(step, inner)
            if self.can_widen:
                self._widen(wide, (), place)
                self._multiply(tile, rows, place, wide, ())
            else:
                tile.update(
                    lambda row, vector, lane, total: anchor.value(
                        self._at(place, vector, lane) | rows[row], anchor.buffer, total
                    )
                )

    def widen(self, wide: Any, slot: Sequence[Expr], step: Place) -> None:
        """Put a step's weights at ``wide[*slot, inner, vector, lane]``."""
        with loop(self._inner, "unroll") as inner:
            self._widen(wide, (*slot, inner), self._within(step, inner))

    def write_widened(
        self,
        tile: RegisterTile,
        rows: Sequence[Place],
        step: Place,
        wide: Any,
        slot: Sequence[Expr],
    ) -> None:
        with loop(self._inner) as inner:  # unrolling would gain nothing here
            self._multiply(tile, rows, self._within(step, inner), wide, (*slot, inner))

    def _within(self, step: Place, inner: Expr) -> Place:
        return step if self._shape.inner is None else step | {self._shape.inner: inner}

    def _at(self, step: Place, vector: Expr, lane: Expr = 0) -> Place:
        return step | {self._shape.vector: self._columns(vector) + lane}

    def _widen(self, wide: Any, slot: Sequence[Expr], step: Place) -> None:
        anchor = self._anchor
        with (
            loop(anchor.index(self._vectors), "unroll") as vector,
            loop(anchor.index(self._shape.lanes), "vectorized") as lane,
        ):
            store(
                wide, (*slot, vector, lane), anchor.at(self._weight, self._at(step, vector, lane))
            )

    def _multiply(
        self,
        tile: RegisterTile,
        rows: Sequence[Place],
        step: Place,
        wide: Any,
        slot: Sequence[Expr],
    ) -> None:
        tile.multiply_add(
            lambda row, _: self._anchor.at(self._data, step | rows[row]),
            lambda vector, lane: wide[(*slot, vector, lane)],
        )
