"""A kernel's stages as formulas, from which the kinds of kernel write their loops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import Stage, describe_blocks, find, position
from tunebook._ir.statements import Expr, held, scalar, store, substituted

#: A value for some of a stage's axes, by their positions.
Place = dict[int, Expr]


@dataclass(frozen=True)
class Formula:
    stage: Stage
    block: Any

    @property
    def name(self) -> str:
        return str(self.block.name_hint)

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

    @property
    def factors(self) -> tuple[Expr, Expr]:
        """The data and the weight, if the stage adds up their products. Else both are None."""
        value = self.block.body.value
        if not isinstance(value, tirx.Add) or not isinstance(value.b, tirx.Mul):
            return None, None
        is_sum = isinstance(value.a, tvm.ir.TensorLoad) and value.a.source.same_as(self.buffer)
        return (value.b.a, value.b.b) if is_sum else (None, None)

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
        return _with_stand_in(self.at(self.block.body.value, place), buffer, stand_in)

    def axes_in(self, expr: Expr) -> set[int | None]:
        axes = [axis.var for axis in self.block.iter_vars]
        return {position(axes, var) for var in find(expr, tirx.Var)} - {None}

    def given_first(self, first: Expr) -> Callable[..., Expr]:
        """Return ``value`` as a function of the second and third axes, for one value of the first.

        Divisions of the first axis are worked out here, once, and not at each load.
        """

        def hold(division: Expr) -> Expr:
            is_fixed = self.axes_in(division) == {0}
            return held(self.at(division, {0: first})) if is_fixed else division

        kinds = tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod
        value = tvm_ffi.structural_map(self.block.body.value, (kinds, hold), order="pre")
        return lambda i, j, *swap: _with_stand_in(self.at(value, {0: first, 1: i, 2: j}), *swap)

    def first_value(self, place: Place) -> Expr:
        """Return what a reduction starts from."""
        return self.at(self.block.init.value, place)

    def store(self, place: Place, value: Expr) -> None:
        store(self.buffer, tuple(self.at(i, place) for i in self.block.body.indices), value)


def _with_stand_in(value: Expr, buffer: Any = None, stand_in: Expr = None) -> Expr:
    if buffer is None:
        return value
    swap = tvm.ir.TensorLoad, lambda load: stand_in if load.source.same_as(buffer) else load
    return tvm_ffi.structural_map(value, swap, order="pre")


def formulas_of(func: tirx.PrimFunc) -> list[Formula]:
    return [Formula(stage, block) for stage, block in describe_blocks(func)]


def ceiling(a: Expr, b: Any) -> Expr:
    return tirx.truncdiv(a + (b - 1), b)
