"""Recognises a reduction whose result can be made in panels: many rows of a few whole vectors."""

import math
from dataclasses import dataclass

from tunebook._ir.analysis import Access, Stage
from tunebook._kernels.formats.table import BLOCK_WEIGHTS, FLOAT32, Format, format_of
from tunebook._kernels.register_tile import tiled_reduction
from tunebook._tvm.processor import Cpu


@dataclass(frozen=True)
class PanelShape:
    anchor: Stage
    #: The result's last axis, and the elements in one vector of it.
    vector: int
    lanes: int
    #: Among the anchor's reads, the one that all rows share, such as the weights. A pool has none.
    shared: int | None
    #: These axes run as one list of rows. The others repeat the whole job.
    row_axes: tuple[int, ...]
    batch_axes: tuple[int, ...]
    #: Whether each row broadcasts its values, as in a matmul, or loads vectors, as in a pool.
    is_contraction: bool
    format: Format

    @property
    def weights(self) -> Access:
        return self.anchor.reads[self.shared or 0]

    @property
    def is_packed(self) -> bool:
        """Whether the weights are stored in blocks of one vector."""
        return self._has_computed_columns and not self.is_channels_first

    @property
    def is_channels_first(self) -> bool:
        """Whether the vectors come from an image with channels first, and move with the window."""
        if not self._has_computed_columns:
            return False
        strides = self.weights.strides
        taps = (axis for axis in self.anchor.reduced if self.anchor.size([axis]) > 1)
        return any(strides.get(axis) == strides[self.vector] for axis in taps)

    @property
    def _has_computed_columns(self) -> bool:
        """Whether a product finds its vectors by a formula of the column, not by the column."""
        return self.is_contraction and self.vector not in self.weights.plain

    @property
    def inner(self) -> int | None:
        """The axis of the reduction that runs inside one lane's word of weights, if any does."""
        *outer, last = self.anchor.reduced
        is_field = self.format == BLOCK_WEIGHTS and outer and self.anchor.size([last]) <= 16
        return last if self.format.group > 1 or is_field else None

    @property
    def stepped(self) -> list[int]:
        """The other axes of the reduction."""
        return [axis for axis in self.anchor.reduced if axis != self.inner]

    @property
    def blocks(self) -> int:
        """The vectors in a row, with a guess where the columns vary."""
        return -(-self.anchor.size([self.vector]) // self.lanes)

    @property
    def columns(self) -> int | None:
        return self.anchor.extents[self.vector]

    @property
    def is_ragged(self) -> bool:
        """Whether a row may end inside a vector. Its last one then overlaps the one before."""
        return self.columns is None or self.columns % self.lanes != 0

    @property
    def may_copy_weights(self) -> bool:
        """Whether a slice's weights are worth copying: to widen them, or to bring them together."""
        return self.format.is_widened or (self.columns is None and self.is_contraction)

    def vectors_in_block(self, cpu: Cpu) -> int:
        """Count the vectors that lie side by side in the weights. Shared weights may have two."""
        block = cpu.block_lanes(self.blocks * self.lanes) if self.is_packed else self.lanes
        return block // self.lanes if self.lanes == cpu.lanes(4) else 1

    @property
    def rows(self) -> int | None:
        sizes = [self.anchor.extents[axis] for axis in self.row_axes]
        return None if None in sizes else self.anchor.size(self.row_axes)

    @property
    def cut(self) -> int:
        """The axis of the reduction that is cut into slices."""
        return max(self.stepped, key=lambda axis: self.anchor.size([axis]))


def panel_shape(stages: list[Stage], cpu: Cpu) -> PanelShape | None:
    if (anchor := tiled_reduction(stages)) is None:
        return None
    vector, columns = anchor.spatial[-1], anchor.extents[anchor.spatial[-1]]
    strides = [read.strides.get(vector, 0) for read in anchor.reads]
    format = format_of(anchor, cpu)
    if format.group not in strides or not {*strides} <= {0, format.group}:
        return None
    widest = cpu.lanes(anchor.write.item_bytes)
    lanes = math.gcd(columns or 0, widest)
    may_start_anywhere = all(vector in r.plain for r in anchor.reads if vector in r.strides)
    if columns and may_start_anywhere:
        lanes = min(widest, 1 << columns.bit_length() - 1)
    if lanes < min(4, widest) or not (columns or may_start_anywhere):
        return None
    loaded = [place for place, stride in enumerate(strides) if stride]
    # Beside broadcast data, the weights use the most axes, since scales serve many steps each.
    pick = max if 0 in strides else min
    shared = pick(loaded, key=lambda p: len(anchor.reads[p].strides)) if len(strides) > 1 else None
    others = [axis for axis in anchor.spatial[:-1] if anchor.extents[axis] != 1]
    batch = [axis for axis in others if shared is not None and axis in anchor.reads[shared].strides]
    rows = tuple(axis for axis in others if axis not in batch)
    is_contraction, has_fixed_sum = 0 in strides, all(anchor.extents[a] for a in anchor.reduced)
    if format.is_widened and not (is_contraction and has_fixed_sum):
        format = FLOAT32
    return PanelShape(anchor, vector, lanes, shared, rows, tuple(batch), is_contraction, format)
