"""The sketch for matmuls, convolutions and pools whose number of rows may vary.

All the axes that share the weights, such as batch, height and width, run as one list of rows. A
register tile is a few ``rows`` of a few ``vectors``. From the outside in::

    parallel jobs: a ``chunk`` of rows x a panel (the tile's columns)
      slices of the reduction, each ``depth`` long
        row tiles; a partial one takes a lower tile, and repeats its last row to fill that
          the reduction, which may ``prefetch`` the next slice; then the fused epilogue

No trace can say this, so the trace only notes the point, and ``written`` makes the loops later.
"""

import math
from typing import Any

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._schedules.analysis import Stage
from tunebook._schedules.cpu import written
from tunebook._schedules.cpu.panel_shape import PanelShape, panel_shape
from tunebook._schedules.sketch import Point, Sketch, at_most, divisors, nearest
from tunebook._tvm.processor import Cpu, cpu_of

# Each row has an address of its own, and processors have only so many registers for those.
_MOST_ROWS = 8
_CHUNKS = (16, 24, 48, 96, 144, 192, 288, 384)
_MULTIPLY_ADDS_PER_CYCLE, _MULTIPLY_ADD_LATENCY, _LOADS_PER_CYCLE = 2, 4, 2
# What a varying number of rows is taken to be, in choosing a tile.
_LIKELY_ROWS = 240


def sketches(mod: tvm.IRModule, stages: list[Stage] | None, target: Target) -> list[Sketch]:
    cpu = cpu_of(target)
    shape = panel_shape(stages or [], cpu) if written.varies(mod) else None
    return [Panels(stages, shape, cpu)] if stages and shape else []


class Panels(Sketch):
    name = "panels"
    serves_any_size = True

    def __init__(self, stages: list[Stage], shape: PanelShape, cpu: Cpu) -> None:
        self._stages, self.shape, self._cpu = stages, shape, cpu
        self.family = "panels/" + ("contraction" if shape.is_contraction else "window")
        length = shape.anchor.extents[shape.cut]
        self.knobs = {
            "rows": list(range(1, min(shape.rows or _MOST_ROWS, _MOST_ROWS) + 1)),
            "vectors": list(range(1, min(shape.blocks, 8) + 1)),
            "chunk": list(_CHUNKS),
            "depth": [n for n in divisors(length or 1) if n >= min(16, length or 1)],
            "prefetch": [0, 1],
        }

    def allowed(self, point: Point) -> bool:
        rows, vectors = point["rows"], point["vectors"]
        return bool(rows * vectors + min(rows, vectors) + 1 <= self._cpu.registers)

    def _tile_cycles(self, rows: int, vectors: int) -> float:
        """Return a rough count of the cycles for one step of the reduction, over all tiles."""
        shape = self.shape

        def step(height: int) -> float:
            loads = vectors + (height if shape.is_contraction else height * vectors)
            busy = max(height * vectors / _MULTIPLY_ADDS_PER_CYCLE, loads / _LOADS_PER_CYCLE)
            # Loads do not hide wholly behind the arithmetic, least of all those of whole vectors.
            return max(busy, _MULTIPLY_ADD_LATENCY) + (loads + vectors) / 8 if height else 0

        whole, rest = divmod(shape.rows or _LIKELY_ROWS, rows)
        return (whole * step(rows) + step(rest)) * -(-shape.blocks // vectors)

    def guesses(self) -> list[Point]:
        tiles = [
            {"rows": r, "vectors": v} for r in self.knobs["rows"] for v in self.knobs["vectors"]
        ]
        ranked = sorted(filter(self.allowed, tiles), key=lambda tile: self._tile_cycles(**tile))
        return [self._around(tile) for tile in ranked[:3]]

    def _around(self, tile: Point) -> Point:
        """Complete a tile to a point in which a slice and a chunk share the second cache."""
        shape, anchor, cache = self.shape, self.shape.anchor, self._cpu.l2_bytes
        item, length = anchor.write.item_bytes, anchor.size([shape.cut])
        steps, width = anchor.size(anchor.reduced), tile["vectors"] * shape.lanes
        is_resident = steps * shape.blocks * shape.lanes * item <= cache // 4
        depth = at_most(self.knobs["depth"], cache / 8 / (steps // length * width * item))
        depth = depth if 8 * depth >= length or depth >= 64 else self.knobs["depth"][-1]
        chunk = 48 if is_resident else max(144, at_most(_CHUNKS, cache / 2 / (length * item)))
        is_reused = (shape.rows or _LIKELY_ROWS) > tile["rows"]
        fetches = shape.is_contraction and is_reused and not is_resident
        return tile | {"chunk": chunk, "depth": depth, "prefetch": int(fetches)}

    def features(self, point: Point) -> dict[str, Any]:
        shape = self.shape
        return {f"panels.{knob}": value for knob, value in point.items()} | {
            "family": self.family,
            "all_rows": shape.rows or _LIKELY_ROWS,
            "all_columns": shape.blocks * shape.lanes,
            "sum": shape.anchor.size(shape.anchor.reduced),
            "registers": point["rows"] * point["vectors"] / self._cpu.registers,
            "cores": self._cpu.cores,
        }

    def carry(self, donor: Sketch, point: Point) -> Point | None:
        if donor.family == self.family:
            carried = super().carry(donor, point)
        elif donor.has_tiles:
            carried = self._around(
                {k: nearest(self.knobs[k], point[k]) for k in ("rows", "vectors")}
            )
        else:
            return None
        return carried if carried and self.allowed(carried) else None

    def fit(self, donor: Sketch, point: Point) -> Point | None:
        """A donor's tile is taken only if it suits this kernel's sizes about as well as its own."""
        carried = self.carry(donor, point)
        own, theirs = (
            self._tile_cycles(p["rows"], p["vectors"]) if p else math.inf
            for p in (self.guesses()[0], carried)
        )
        return carried if theirs <= 1.08 * own else None

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        sch, blocks, _ = self._begin(mod, point)
        written.plan(sch, self._stages, blocks, self.name, point, self.shape.anchor.index)
        return sch
