"""Recognises a reduction whose result can be made in panels: many rows of a few whole vectors."""

import math
from dataclasses import dataclass

from tunebook._ir.analysis import Access, Stage
from tunebook._tvm.processor import Cpu


@dataclass(frozen=True)
class PanelShape:
    anchor: Stage
    #: The result's last axis, which has a fixed size, and the elements in one vector of it.
    vector: int
    lanes: int
    #: Among the anchor's reads, the one that all rows share, such as the weights. A pool has none.
    shared: int | None
    #: These axes run as one list of rows. The others repeat the whole job.
    row_axes: tuple[int, ...]
    batch_axes: tuple[int, ...]
    #: Whether each row broadcasts its values, as in a matmul, or loads vectors, as in a pool.
    is_contraction: bool
    #: How many neighbouring 8-bit weights belong to one lane, as a dot product takes them.
    group: int
    #: Whether the weights are stored in fewer bits than their floats have, perhaps with scales.
    is_widened: bool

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
        last = self.anchor.reduced[-1]
        is_field = self.is_widened and last not in self.weights.strides and self.anchor.reduced[1:]
        return last if self.group > 1 or (is_field and self.anchor.size([last]) <= 16) else None

    @property
    def stepped(self) -> list[int]:
        """The other axes of the reduction."""
        return [axis for axis in self.anchor.reduced if axis != self.inner]

    @property
    def blocks(self) -> int:
        return self.anchor.size([self.vector]) // self.lanes

    @property
    def rows(self) -> int | None:
        sizes = [self.anchor.extents[axis] for axis in self.row_axes]
        return None if None in sizes else self.anchor.size(self.row_axes)

    @property
    def cut(self) -> int:
        """The axis of the reduction that is cut into slices."""
        return max(self.stepped, key=lambda axis: self.anchor.size([axis]))


def panel_shape(stages: list[Stage], cpu: Cpu) -> PanelShape | None:
    anchor = max((stage for stage in stages if stage.reduced), key=Stage.size, default=None)
    if anchor is None or not anchor.spatial or anchor.write.plain != anchor.spatial:
        return None
    if anchor.spatial != tuple(range(len(anchor.spatial))):
        return None
    is_plain_sum = len(anchor.reads) == 1 and len(anchor.reduced) == 1
    if is_plain_sum or any(
        s.reduced and s.size() * 4 > anchor.size() for s in stages if s is not anchor
    ):
        return None
    vector, columns = anchor.spatial[-1], anchor.extents[anchor.spatial[-1]]
    strides = [read.strides.get(vector, 0) for read in anchor.reads]
    group = _group(anchor, vector)
    if columns is None or group not in strides or not {*strides} <= {0, group}:
        return None
    lanes = math.gcd(columns, cpu.lanes(anchor.write.item_bytes))
    if lanes < min(4, cpu.lanes(anchor.write.item_bytes)):
        return None
    loaded = [place for place, stride in enumerate(strides) if stride]
    # Beside broadcast data, the weights use the most axes, since scales serve many steps each.
    pick = max if 0 in strides else min
    shared = pick(loaded, key=lambda p: len(anchor.reads[p].strides)) if len(strides) > 1 else None
    others = [axis for axis in anchor.spatial[:-1] if anchor.extents[axis] != 1]
    batch = [axis for axis in others if shared is not None and axis in anchor.reads[shared].strides]
    rows = tuple(axis for axis in others if axis not in batch)
    is_contraction, sizes = 0 in strides, [read.item_bytes for read in anchor.reads]
    is_narrow = len(loaded) > 1 or sizes[loaded[0]] < anchor.write.item_bytes
    is_fixed = all(anchor.extents[axis] for axis in anchor.reduced)
    is_widened = is_contraction and is_narrow and is_fixed and sizes[strides.index(0)] == 4
    return PanelShape(
        anchor, vector, lanes, shared, rows, tuple(batch), is_contraction, group, is_widened
    )


def _group(anchor: Stage, vector: int) -> int:
    """Find weights that lie lane by lane, each lane's bytes meeting one word of the data."""
    last = anchor.reduced[-1]
    if len(anchor.reads) != 2 or len(anchor.reduced) < 2 or anchor.extents[last] not in (2, 4):
        return 1
    size, (data, weights) = anchor.size([last]), anchor.reads
    is_in_order = data.strides.get(last) == weights.strides.get(last) == 1
    is_word = (data.item_bytes * size, weights.item_bytes) == (4, 1)
    return size if is_in_order and is_word and weights.strides.get(vector) == size else 1
