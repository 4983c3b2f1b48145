"""Recognises a reduction whose result can be made in panels: many rows of a few whole vectors."""

import math
from dataclasses import dataclass

from tunebook._schedules.analysis import Stage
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
        return max(self.anchor.reduced, key=lambda axis: self.anchor.size([axis]))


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
    if columns is None or 1 not in strides or not {*strides} <= {0, 1}:
        return None
    lanes = math.gcd(columns, cpu.lanes(anchor.write.item_bytes))
    if lanes < min(4, cpu.lanes(anchor.write.item_bytes)):
        return None
    loaded = [place for place, stride in enumerate(strides) if stride]
    shared = min(loaded, key=lambda p: len(anchor.reads[p].strides)) if len(strides) > 1 else None
    others = [axis for axis in anchor.spatial[:-1] if anchor.extents[axis] != 1]
    batch = [axis for axis in others if shared is not None and axis in anchor.reads[shared].strides]
    rows = tuple(axis for axis in others if axis not in batch)
    return PanelShape(anchor, vector, lanes, shared, rows, tuple(batch), 0 in strides)
