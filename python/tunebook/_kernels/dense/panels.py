"""Matmuls and convolutions with packed weights, and any others or pools whose rows vary.

All the axes that share the weights, such as batch, height and width, run as one list of rows. A
register tile is a few ``rows`` of a few ``vectors``. From the outside in::

    parallel jobs: a ``chunk`` of rows x a panel (the tile's columns)
      slices of the reduction, each ``depth`` long
        ``widen`` the slice's weights, if they are stored narrow or their rows lie apart
        row tiles; a partial one takes a lower tile, and repeats its last row to fill that
          the reduction, which may ``prefetch`` the next slice; then the fused epilogue
"""

import itertools
import math
from typing import Any, Self

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage
from tunebook._kernels import register_tile
from tunebook._kernels.dense import writer
from tunebook._kernels.dense.narrow import Dense
from tunebook._kernels.dense.shape import PanelShape, panel_shape
from tunebook._kernels.epilogue import joins_epilogue
from tunebook._kernels.kind import Kind, spread_for_stock, varies
from tunebook._kernels.layers import Layer, Surroundings
from tunebook._kernels.sketch import Point, Sketch, at_most, divisors, fuse, nearest, try_inline
from tunebook._kernels.tiles.cost_model import SHORT_SUM
from tunebook._tvm.processor import Cpu

# Each row has an address of its own, and processors have only so many registers for those.
_MOST_ROWS = 8
_CHUNKS = (16, 24, 48, 96, 144, 192, 288, 384)
_MULTIPLY_ADDS_PER_CYCLE, _MULTIPLY_ADD_LATENCY, _LOADS_PER_CYCLE = 2, 4, 2
# What a varying number of rows is taken to be, in choosing a tile.
_LIKELY_ROWS = 240
# So few rows wait for their weights, and short slices let the fetching start sooner.
_FEW_ROWS = 64
# With fewer rows, a product of short sums takes too little time for its sketch to matter.
_MANY_ROWS = 1024
# A slice of fewer steps spends too long on putting its sums away.
_LEAST_STEPS = 64
# Where a block of weights holds two vectors, a tile takes this much longer if it reads half of a
# block, which wastes cache, or only one block, as memory is fastest for several streams.
_HALF_LINES, _ONE_BLOCK = 1.1, 1.03


def _is_thin(shape: PanelShape, cpu: Cpu) -> bool:
    """Tell whether small tiles would spend longer on finding their rows than on their sums.

    The tiles sketch is faster then, as it steps from each row to the next.
    """
    is_short = shape.anchor.size(shape.anchor.reduced) <= SHORT_SUM
    is_plain = (
        shape.weights.item_bytes == 4 and not shape.format.is_widened and not shape.batch_axes
    )
    return is_short and is_plain and (shape.rows or 0) >= _MANY_ROWS and cpu.registers <= 16


def _leads(shape: PanelShape, cpu: Cpu) -> bool:
    """Tell whether panels make a better default than the tiles sketch does."""
    if shape.is_channels_first:
        # Tiles are as fast, and stock TVM replays them well. The exception is a depthwise
        # convolution whose lines are not whole vectors.
        is_better = not shape.row_axes and shape.lanes != cpu.lanes(4)
    elif shape.is_ragged and not shape.is_contraction:
        return True
    else:
        is_better = shape.is_packed
    return is_better and not _is_thin(shape, cpu)


class Panels(Kind):
    name = "panels"
    serves_any_size = True
    write = staticmethod(writer.write)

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
        } | ({"widen": [0, 1]} if shape.may_copy_weights else {})
        self.leads = _leads(shape, cpu)

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        shape = panel_shape(stages, cpu)
        is_suited = shape and (shape.is_packed or shape.is_channels_first or varies(func))
        is_suited = is_suited or (shape and _leads(shape, cpu))
        return [cls(stages, shape, cpu)] if shape and is_suited else []

    @staticmethod
    def layer(around: Surroundings, var: Any, call: Any) -> Layer | None:
        dense = Dense.of(around, call)
        return dense.layer() if dense else None

    def allowed(self, point: Point) -> bool:
        rows, vectors, shape = point["rows"], point["vectors"], self.shape
        if shape.inner is not None and shape.format.is_widened and not point.get("widen"):
            # The words, their scales and offsets, and some constants take registers too.
            return bool((rows + 3) * vectors + 4 <= self._cpu.registers)
        return register_tile.fits(rows, vectors, self._cpu, shape.format)

    def _tile_cycles(self, rows: int, vectors: int) -> float:
        """Return a rough count of the cycles for one step of the reduction, over all tiles."""
        shape = self.shape

        def step(height: int) -> float:
            loads = vectors + (height if shape.is_contraction else height * vectors)
            busy = max(height * vectors / _MULTIPLY_ADDS_PER_CYCLE, loads / _LOADS_PER_CYCLE)
            # Loads do not hide wholly behind the arithmetic, least of all those of whole vectors.
            return max(busy, _MULTIPLY_ADD_LATENCY) + (loads + vectors) / 8 if height else 0

        whole, rest = divmod(shape.rows or _LIKELY_ROWS, rows)
        cycles = (whole * step(rows) + step(rest)) * -(-shape.blocks // vectors)
        if (together := shape.vectors_in_block(self._cpu)) == 1:
            return cycles
        return cycles * (_HALF_LINES if vectors % together else _ONE_BLOCK ** (vectors == together))

    def guesses(self) -> list[Point]:
        tiles = sorted(
            itertools.product(self.knobs["rows"], self.knobs["vectors"]),
            key=lambda tile: self._tile_cycles(*tile),
        )
        points = (self._around({"rows": rows, "vectors": vectors}) for rows, vectors in tiles)
        return list(itertools.islice(filter(self.allowed, points), 3))

    def _around(self, tile: Point) -> Point:
        """Complete a tile to a point in which a slice and a chunk share the second cache."""
        shape, anchor, cache = self.shape, self.shape.anchor, self._cpu.l2_bytes
        item, length = anchor.write.item_bytes, anchor.size([shape.cut])
        steps, width = anchor.size(anchor.reduced), tile["vectors"] * shape.lanes
        item = item if shape.format.is_widened else min(item, shape.weights.item_bytes)
        matrices = math.prod(anchor.extents[axis] or 1 for axis in shape.batch_axes)
        is_resident = matrices * steps * shape.blocks * shape.lanes * item <= cache // 4
        rows = shape.rows or _LIKELY_ROWS
        is_reused = rows > tile["rows"]
        fetches = shape.is_contraction and is_reused and not is_resident and bool(shape.columns)
        room = self._cpu.l1_bytes * 3 / 4 if fetches and rows <= _FEW_ROWS else cache / 8
        depth = at_most(self.knobs["depth"], room / (steps // length * width * item))
        if 8 * depth < length and depth * steps // length < _LEAST_STEPS:
            depth = self.knobs["depth"][-1]
        row_bytes = length * item * (1 if shape.inner is None else anchor.size([shape.inner]))
        chunk = max(144, at_most(_CHUNKS, cache / 2 / row_bytes))
        chunk = 48 if is_resident and not shape.may_copy_weights else chunk
        point = tile | {"chunk": chunk, "depth": depth, "prefetch": int(fetches)}
        return point | ({"widen": int(is_reused)} if shape.may_copy_weights else {})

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
        for stage, block in zip(self._stages, blocks, strict=True):
            if self._is_inlined(stage):
                try_inline(sch, block)
        self._note(sch, blocks, point)
        if None not in self.shape.anchor.extents:
            self._tile_for_stock(sch, blocks[self.shape.anchor.index], point)
            spread_for_stock(sch, self.shape.lanes)
        return sch

    def _is_inlined(self, stage: Stage) -> bool:
        anchor = self.shape.anchor
        # A register tile reads its operands many times, so only plain copies may join it. A dot
        # product loads a word at a time, so nothing may.
        if anchor.loads(stage.write.buffer) and (not stage.is_copy or self.shape.format.group > 1):
            return False
        return joins_epilogue(stage, anchor, self._stages)

    def _tile_for_stock(self, sch: Schedule, block: Any, point: Point) -> None:
        """Give stock TVM parallel tiles, by steps that leave the formulas as they are."""
        shape, loops = self.shape, list(sch.get_loops(block))
        width = at_most(divisors(shape.blocks), point["vectors"])
        panels, vectors, lanes = sch.split(loops[shape.vector], [None, width, shape.lanes])
        outer, tile = loops[: shape.vector], [vectors]
        if shape.row_axes:
            axis = shape.row_axes[-1]
            height = at_most(divisors(shape.anchor.size([axis])), point["rows"])
            outer[axis], rows = sch.split(outer[axis], [None, height])
            tile.insert(0, rows)
        sch.reorder(panels, *outer, *loops[shape.vector + 1 :], *tile, lanes)
        sch.parallel(fuse(sch, [panels, *outer]))
        for loop in tile:
            sch.unroll(loop)
        sch.vectorize(lanes)
