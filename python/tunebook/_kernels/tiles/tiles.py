"""The sketch for matmuls, convolutions, depthwise convolutions and pooling.

The heaviest reduction keeps a tile of its result in registers: a few ``rows`` of a few whole
``vectors``. Around that tile, from the outside in::

    parallel jobs: a ``group`` of panels (a panel is the tile's columns) x a ``chunk`` of rows
      slices of the reduction, each ``depth`` long, if it is cut
        ``pack`` the operand that is loaded as vectors
        row tiles, the last one peeled
          the group's panels
            the reduction, then the fused epilogue while the tile is hot

A kernel gets one such sketch for each axis that could be the vector.
"""

from collections.abc import Mapping
from typing import Any, Self

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage
from tunebook._kernels.kind import Kind
from tunebook._kernels.sketch import Point, Sketch
from tunebook._kernels.tiles import transfer
from tunebook._kernels.tiles.cost_model import TileModel
from tunebook._kernels.tiles.shape import TileShape, tile_shapes
from tunebook._kernels.tiles.tiler import Tiler
from tunebook._records.old_tiles import Extents, Tiling
from tunebook._tvm.processor import Cpu

# A point that the cycle count puts this far behind the best is not worth a trial.
_HOPELESS = 1.6


class Tiles(Kind):
    """Register tiles for a kernel's heaviest reduction, with one of its axes as the vector."""

    name = "tiles"
    has_tiles = True

    def __init__(self, shape: TileShape, cpu: Cpu) -> None:
        self.shape, self.cpu, self.model = shape, cpu, TileModel(shape, cpu)
        self.name = f"tiles-{shape.vector}"
        self.family = f"tiles/{shape.operation}"
        self.knobs = self.model.knobs
        self.cycles = self.model.fewest_cycles

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        """Return a sketch for each axis that could be the vector, the most promising first."""
        found = (cls(shape, cpu) for shape in tile_shapes(stages, cpu))
        return sorted((sketch for sketch in found if sketch.guesses()), key=lambda s: s.cycles)

    def guesses(self) -> list[Point]:
        return self.model.guesses

    def allowed(self, point: Point) -> bool:
        # The count is too rough to pick the best, but good enough to rule out the hopeless.
        model = self.model
        return model.allowed(point) and model.cycles(model.fitted(point)) <= _HOPELESS * self.cycles

    def settled(self, point: Point) -> Point:
        return self.model.fitted(point)

    def features(self, point: Point) -> dict[str, Any]:
        return {"family": self.family, **point, **self.model.features(point)}

    def made(self, instructions: list[Any], variables: Mapping[str, str]) -> bool:
        # The vector axis is the loop that is split in four, by the knobs group and vectors.
        axes: dict[str, int] = {}
        for kind, inputs, _, outputs in instructions:
            if kind == "GetLoops":
                axes |= {loop: axis for axis, loop in enumerate(outputs)}
            elif kind == "Split" and variables["group"] in inputs:
                return axes.get(inputs[0]) == self.shape.vector
        return False

    def carry(self, donor: Sketch, point: Point) -> Point | None:
        carried = super().carry(donor, point)
        if carried is None:
            return None
        for knob in ("chunk", "depth"):
            if point[knob] >= donor.knobs[knob][-1]:  # an axis that was left whole stays whole
                carried[knob] = self.knobs[knob][-1]
        return self.settled(carried)

    def fit(self, donor: Sketch, point: Point) -> Point | None:
        carried = self.carry(donor, point)
        if carried is None or not isinstance(donor, Tiles):
            return None
        return transfer.fit(donor.model, point, self.model, carried)

    def with_tile(self, point: Point) -> Point | None:
        return transfer.with_tile(self.model, point)

    def old_extents(self) -> list[Extents]:
        return transfer.old_extents(self.shape)

    def tiling_of(self, stock: Sketch, point: Point) -> Tiling | None:
        return transfer.tiling_of(stock, point, self.shape)

    def translate(self, tiling: Tiling, *, is_measured: bool) -> Point | None:
        return transfer.translate(tiling, self.model, is_measured=is_measured)

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        point = self.model.fitted(point)
        sch, blocks, sampled = self._begin(mod, point)
        Tiler(sch, blocks, self.shape, self.cpu, point).run(sampled)
        return sch
