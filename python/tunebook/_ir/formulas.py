"""A kernel's stages as formulas, from which ``panel_writer`` and ``line_writer`` write loops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import Stage, describe_blocks, find
from tunebook._ir.statements import Expr, scalar, store, substituted

#: A value for some of a stage's axes, by their positions.
Place = Mapping[int, Expr]


@dataclass(frozen=True)
class Formula:
    stage: Stage
    block: Any

    @property
    def buffer(self) -> Any:
        return self.block.body.buffer

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)

    @property
    def loads(self) -> list[Expr]:
        """The loads of the stage, in the order of its ``reads``."""
        found = find(self.block.body.value, tvm.ir.TensorLoad)
        return [load for load in found if not load.source.same_as(self.buffer)]

    def index(self, value: Any) -> Expr:
        """Return a number or an expression in the type of the stage's indices."""
        axes = self.block.iter_vars
        return scalar(value, str(axes[0].var.ty.dtype) if axes else "int64")

    def extent(self, axis: int) -> Expr:
        return self.index(self.block.iter_vars[axis].dom.extent)

    def extents(self, axes: Sequence[int]) -> list[Expr]:
        return [self.extent(axis) for axis in axes]

    def count(self, axes: Sequence[int]) -> Expr:
        return math.prod(self.extents(axes), start=self.index(1))

    def long(self, axes: Sequence[int]) -> list[int]:
        return [axis for axis in axes if self.stage.extents[axis] != 1]

    def at(self, expr: Any, place: Place) -> Any:
        """Put a place into an expression of the stage's axes. Axes that it leaves out are zero."""
        axes = enumerate(self.block.iter_vars)
        values = {a.var: scalar(place.get(n, 0), str(a.var.ty.dtype)) for n, a in axes}
        return substituted(expr, values)

    def value(self, place: Place, buffer: Any = None, stand_in: Expr = None) -> Expr:
        """Return what the stage stores at a place, with ``stand_in`` for loads of ``buffer``."""
        value = self.at(self.block.body.value, place)
        if buffer is None:
            return value
        swap = tvm.ir.TensorLoad, lambda load: stand_in if load.source.same_as(buffer) else load
        return tvm_ffi.structural_map(value, swap, order="pre")

    def first_value(self, place: Place) -> Expr:
        """Return what a reduction starts from."""
        return self.at(self.block.init.value, place)

    def store(self, place: Place, value: Expr) -> None:
        store(self.buffer, tuple(self.at(i, place) for i in self.block.body.indices), value)


def formulas_of(func: tirx.PrimFunc) -> list[Formula]:
    return [Formula(stage, block) for stage, block in describe_blocks(func)]


def ceiling(a: Expr, b: Any) -> Expr:
    return tirx.truncdiv(a + (b - 1), b)
