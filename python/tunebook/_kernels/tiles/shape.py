"""Recognises, from loops and indices alone, a reduction that suits a register tile."""

from dataclasses import dataclass
from functools import cached_property

from tunebook._ir.analysis import Access, Stage, heaviest_reduction
from tunebook._kernels.register_tile import tiled_reduction
from tunebook._kernels.sketch import divisors, with_distinct_operands
from tunebook._tvm.processor import Cpu

#: The most steps of a reduction that are ever unrolled.
LARGEST_WINDOW = 49


@dataclass(frozen=True)
class TileShape:
    """The role of each axis and stage of a kernel, once one axis is chosen to be the vector."""

    stages: list[Stage]
    #: The reduction that does most of the work.
    anchor: Stage
    vector: int
    #: Elements in one vector: a register's worth, unless the axis cannot be cut into those.
    lanes: int
    #: The operand that is loaded as vectors. Any other is broadcast, or is loaded likewise.
    operand: Access
    #: The axis of the tile's rows, and the other axes that run over the same ``operand`` values.
    row: int | None
    around: tuple[int, ...]
    #: Axes that only repeat the whole job.
    batch: tuple[int, ...]
    can_pack: bool
    #: Whether the vector axis may be padded to whole panels.
    can_pad: bool
    #: The stage that pads the anchor's input.
    padding: Stage | None
    #: The last of the element-wise stages that follow the anchor, if they can join its loops.
    epilogue: Stage | None
    #: Indices of the stages that are always inlined.
    inlined: frozenset[int]

    @cached_property
    def columns(self) -> int:
        return self.anchor.size([self.vector])

    @cached_property
    def rows(self) -> int:
        return 1 if self.row is None else self.anchor.size([self.row])

    @cached_property
    def chunked(self) -> int | None:
        """The axis that is cut into chunks, for the cores and the cache."""
        return self.around[-1] if self.around else self.row

    @cached_property
    def cut(self) -> int:
        """The axis of the reduction that is cut into slices."""
        return max(self.anchor.reduced, key=lambda axis: self.anchor.size([axis]))

    @cached_property
    def depth(self) -> int:
        return self.anchor.size([self.cut])

    @cached_property
    def is_transposed(self) -> bool:
        """Whether the result is stored across the vectors rather than along them."""
        return self.anchor.write.strides[self.vector] != 1

    @cached_property
    def is_sliding(self) -> bool:
        """Whether the reduction's next step broadcasts what the tile's next row just did."""
        tap = self.anchor.reduced[-1]
        others = (read.strides for read in self.anchor.reads if read is not self.operand)
        is_shifted = any(
            self.row in own and own.get(self.row or 0) == own.get(tap) for own in others
        )
        return is_shifted and self.anchor.size([tap]) > 1

    @cached_property
    def operation(self) -> str:
        """matmul, convolution, or window (depthwise convolutions and pooling)."""
        reductions = len(self.anchor.reduced)
        if reductions == 1:
            return "matmul"
        return "convolution" if reductions > 2 and len(self.anchor.reads) == 2 else "window"

    @cached_property
    def is_contraction(self) -> bool:
        """Whether a loaded vector meets a broadcast value in each row of the tile."""
        return any(read.strides.get(self.vector, 0) == 0 for read in self.anchor.reads) and (
            self.row not in self.operand.strides
        )


def main_operation(stages: list[Stage] | None) -> tuple[object, list[int]] | None:
    """Return the heaviest reduction's form, which ignores sizes and epilogue, and its sizes."""
    anchor = heaviest_reduction(stages or [])
    if anchor is None:
        return None
    form = anchor.spatial, anchor.reduced, [sorted(read.strides) for read in anchor.reads]
    return (form, anchor.write.item_bytes), [anchor.size([a]) for a in range(len(anchor.extents))]


def tile_shapes(stages: list[Stage], cpu: Cpu) -> list[TileShape]:
    """Return a shape for each axis that could be the vector."""
    stages = [with_distinct_operands(stage) for stage in stages]
    anchor = tiled_reduction(stages)
    if anchor is None or None in anchor.extents or not 1 <= len(anchor.reads) <= 2:
        return []
    if any(
        read.item_bytes < anchor.write.item_bytes and None in read.plain
        for read in anchor.reads[1:]
    ):
        return []  # narrow, packed weights, which only the panels sketch reads well
    shapes = (_shape(stages, anchor, axis, cpu) for axis in reversed(anchor.spatial))
    return [shape for shape in shapes if shape is not None]


def _shape(stages: list[Stage], anchor: Stage, vector: int, cpu: Cpu) -> TileShape | None:
    loaded = [read for read in anchor.reads if read.strides.get(vector, 0) != 0]
    if not loaded or anchor.size([vector]) < 4:
        return None
    operand = min(loaded, key=lambda read: len(read.strides))
    long = [axis for axis in anchor.spatial if axis != vector and anchor.size([axis]) > 1]
    shared = [axis for axis in long if axis not in operand.strides]
    feeds = [stage for stage in stages if anchor.loads(stage.write.buffer) and not stage.reduced]
    feeds = [stage for stage in feeds if not stage.is_output and _users(stages, stage) == [anchor]]
    padding = next((stage for stage in feeds if stage.is_guarded), None)
    can_pack = (
        len(loaded) == 1
        and bool(shared)
        and operand.plain.count(vector) == 1
        and len(anchor.loads(operand.buffer)) == 1
        and not (padding and padding.write.buffer == operand.buffer)
    )
    is_contiguous = all(read.strides[vector] == 1 for read in loaded)
    is_last = anchor.write.strides[vector] == 1
    is_strided = not (is_contiguous or can_pack)
    is_window = len(anchor.reduced) > 1 and anchor.size(anchor.reduced) <= LARGEST_WINDOW
    if not (can_pack or is_last) or (is_strided and not is_window):
        return None
    can_pad = can_pack and all(None not in read.plain for read in anchor.reads)
    lanes = _lanes(
        anchor.size([vector]),
        cpu.lanes(anchor.write.item_bytes),
        can_pad,
        is_window and len(anchor.reduced) == 2,
    )
    if is_strided:
        # TVM gathers a strided vector element by element. Given a plain loop over an unrolled
        # window, LLVM loads whole vectors and shuffles them.
        lanes = 1
    if lanes is None:
        return None
    rows = shared or long[-1:]
    epilogue, inlined = _epilogue(stages, anchor)
    return TileShape(
        stages=stages,
        anchor=anchor,
        vector=vector,
        lanes=lanes,
        operand=operand,
        row=rows[-1] if rows else None,
        around=tuple(rows[:-1]),
        batch=tuple(axis for axis in anchor.spatial if axis != vector and axis not in rows),
        can_pack=can_pack,
        can_pad=can_pad,
        padding=padding,
        epilogue=epilogue,
        inlined=frozenset(inlined | {stage.index for stage in feeds if stage.is_copy}),
    )


def _lanes(size: int, native: int, can_pad: bool, is_window: bool) -> int | None:
    if can_pad or size % native == 0:
        return native
    # LLVM cuts a vector of any length into registers, the last of them partly filled.
    fitting = [lanes for lanes in divisors(size) if native // 2 <= lanes <= 4 * native]
    if size < native:
        return size

    if not is_window:
        # Across a loop, LLVM keeps a vector of several registers in memory if it has an odd length.
        fitting = [lanes for lanes in fitting if lanes < native] or fitting

    def operations(lanes: int) -> float:
        # A part that is no power of two is loaded in pieces, which must then be joined.
        return -(-lanes // native) + max(0, (lanes % native).bit_count() - 1) / 4

    return max(fitting, key=lambda n: (n / operations(n), -n), default=None)


def _users(stages: list[Stage], stage: Stage) -> list[Stage]:
    return [other for other in stages if other.loads(stage.write.buffer)]


def _epilogue(stages: list[Stage], anchor: Stage) -> tuple[Stage | None, set[int]]:
    later = stages[anchor.index + 1 :]
    if anchor.is_output or not later or any(stage.reduced for stage in later):
        return None, set()
    if any(stage.is_output for stage in later[:-1]):
        return None, set()
    fed = {anchor.write.buffer}
    for stage in later:
        reads = [read for read in stage.reads if read.buffer in fed]
        if reads:
            fed.add(stage.write.buffer)
        if not all(stage.is_aligned(access) for access in (*reads, stage.write)):
            return None, set()
    if later[-1].write.buffer not in fed:
        return None, set()
    # TVM moves an epilogue only if nothing but the anchor is left to feed it.
    inlined = {stage.index for stage in later[:-1]}
    for stage in reversed(stages[: anchor.index]):
        users = {user.index for user in _users(stages, stage)} - {later[-1].index}
        if not stage.reduced and not stage.is_output and users <= inlined:
            inlined.add(stage.index)
    return later[-1], inlined
