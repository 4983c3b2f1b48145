"""The sketch for kernels bound by memory: element-wise work, softmax, norms, copies.

Cheap stages are inlined. The others run row by row in one parallel loop where they share their
leading axes, so a row stays in cache from the first stage to the last. Each is vectorised along
its contiguous axis, a reduction by keeping one partial result per lane.
"""

from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage, describe
from tunebook._kernels.sketch import (
    Point,
    Sketch,
    at_most,
    divisors,
    extent,
    fuse,
    peel,
    try_inline,
    vectorize,
)
from tunebook._tvm.processor import Cpu, cpu_of


def sketches(mod: tvm.IRModule, stages: list[Stage] | None, target: Target) -> list[Sketch]:
    return [Rows(stages, cpu_of(target))] if stages else []


def untiled(stages: list[Stage]) -> str:
    """Say what is lost if these stages get no register tile, as a matmul or a convolution needs."""
    is_needed = any(stage.is_contraction for stage in stages)
    return "no axis of its result suits whole vectors, so it has no register tile" * is_needed


class Rows(Sketch):
    """Parallel, vectorised loops for any sequence of plain loop nests."""

    name = "rows"

    def __init__(self, stages: list[Stage], cpu: Cpu) -> None:
        self._stages, self._cpu = stages, cpu
        self.shortcoming = untiled(stages)
        self.steps = sum(stage.size() for stage in stages)
        self.family = "rows/reduction" if any(s.reduced for s in stages) else "rows/element-wise"
        self.knobs = {"vectors": [1, 2, 4, 8], "parallel": [0, 1]}
        if any(_vector_axis(stage) in stage.reduced for stage in stages):
            self.knobs["partials"] = [1, 2, 4, 8]
        if len(stages) > 1 and any(stage.reduced or stage.selectors for stage in stages):
            self.knobs["by_row"] = [0, 1]

    def guesses(self) -> list[Point]:
        longest = max(stage.size(stage.reduced) for stage in self._stages)
        # More partial results hide the latency of a long reduction, but must be combined after.
        partials = 1 if longest < 256 else 2 if longest < 2048 else 4
        # A float64 sum needs twice the vectors to read as much of its float32 terms.
        wide = 2 if any(s.reduced and s.write.item_bytes == 8 for s in self._stages) else 1
        guess = {"vectors": 2 * wide, "parallel": 1, "partials": partials * wide, "by_row": 1}
        return [{knob: guess[knob] for knob in self.knobs}]

    def features(self, point: Point) -> dict[str, Any]:
        stages = self._stages
        return {f"rows.{knob}": value for knob, value in point.items()} | {
            "family": self.family,
            "steps": self.steps,
            "sum": max(stage.size(stage.reduced) for stage in stages),
            "cores": self._cpu.cores,
        }

    def carry(self, donor: Sketch, point: Point) -> Point | None:
        carried = super().carry(donor, point)
        if carried and isinstance(donor, Rows) and self.steps > donor.steps:
            carried["parallel"] = 1  # a kernel too small for threads says nothing of a larger one
        return carried

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        sch, blocks, _ = self._begin(mod, point)
        blocks = [
            block
            for stage, block in zip(self._stages, blocks, strict=True)
            if not (is_worth_inlining(stage, self._stages) and try_inline(sch, block))
        ]
        stages = describe(sch.mod["main"])
        assert stages is not None, "inlining leaves plain nests plain"
        shared = _shared_axes(stages) if point.get("by_row") else 0
        if stages[-1].size(range(shared)) < max(2, self._cpu.cores):
            shared = 0
        nests = []
        for block, stage in zip(blocks, stages, strict=True):
            if shared and stage.size() == stage.size(range(shared)):
                nests.append(Nest(block, list(sch.get_loops(block))))  # one value for each row
            else:
                widths = point["vectors"], point.get("partials", 1)
                nests += vectorize_stage(sch, block, stage, self._cpu, *widths)
        if shared:
            row = sch.merge(*(fuse(sch, nest.outer[:shared]) for nest in nests))
            if point["parallel"]:
                sch.parallel(row)
        elif point["parallel"]:
            for nest in nests:
                nest.parallelize(sch, self._cpu)
        for nest in nests:
            nest.finish(sch)
        return sch


@dataclass
class Nest:
    """A vectorised block, and the loops around it that the last steps need."""

    block: Any
    #: Spatial loops outside the vectorised axis.
    outer: list[Any]
    #: The loop over whole vectors, if it may run in parallel too.
    steps: list[Any] = field(default_factory=list)
    reductions: list[Any] = field(default_factory=list)

    def parallelize(self, sch: Schedule, cpu: Cpu) -> None:
        # Each fused loop costs a division in every step, so take no more than the cores need.
        loops, jobs = [], 1
        for loop in self.outer + self.steps:
            if jobs >= 16 * cpu.cores or (jobs >= 4 * cpu.cores and jobs % cpu.cores == 0):
                break
            loops.append(loop)
            jobs *= extent(sch, loop) or 16 * cpu.cores
        if jobs > 1:
            sch.parallel(fuse(sch, loops))

    def finish(self, sch: Schedule) -> None:
        if self.reductions:
            sch.decompose_reduction(self.block, self.reductions[0])


def vectorize_stage(
    sch: Schedule, block: Any, stage: Stage, cpu: Cpu, vectors: int = 2, partials: int = 1
) -> list[Nest]:
    """Vectorise a stage that still has its own loops."""
    loops, axis = list(sch.get_loops(block)), _vector_axis(stage)
    if not loops:
        return [Nest(block, [])]
    spatial, reductions = [loops[a] for a in stage.spatial], [loops[a] for a in stage.reduced]
    if axis is None or max(stage.spatial, default=-1) > min(stage.reduced, default=len(loops)):
        return [Nest(block, loops[: min(stage.reduced, default=len(loops))])]
    lanes, size = cpu.lanes(stage.write.item_bytes), stage.extents[axis]
    # A test along the axis may hold for one whole vector, and not for several.
    is_narrow = bool(stage.selectors) or stage.is_guarded
    width = lanes * (partials if axis in stage.reduced else 1 if is_narrow else vectors)
    while width > lanes and (size is None or size % width):
        width //= 2
    if size is not None and size > width and size % width and not stage.can_peel:
        width = at_most(divisors(size), 4 * lanes)
    if axis in stage.reduced:
        assert size is not None
        return _split_reduction(sch, block, stage, axis, size, min(width, size))
    *steps, lane = vectorize(sch, loops[axis], width)
    if reductions:
        sch.reorder(*steps, *spatial[axis + 1 :], *reductions, lane)
    whole = size is not None and size % width == 0
    selectors = [loops[a] for a in stage.selectors if a < axis]
    if selectors and whole and not reductions:
        rest = [loops[a] for a in range(axis) if a not in stage.selectors]
        sch.reorder(*rest, *steps, *selectors, *spatial[axis + 1 :], lane)
        for loop in selectors:
            sch.unroll(loop)
        return [Nest(block, rest, steps)]
    if steps and not whole and stage.size(stage.spatial[:axis]) == 1:
        # A peeled loop cannot be fused, but it can be parallel by itself.
        return [Nest(block, steps, [], reductions)]
    return [Nest(block, spatial[:axis], steps if whole else [], reductions)]


def _split_reduction(
    sch: Schedule, block: Any, stage: Stage, axis: int, size: int, width: int
) -> list[Nest]:
    """Keep a partial result in each lane.

    A lane is initialised at its first step, so the axis must be known to reach every lane.
    """
    count = len(stage.spatial)
    _, lane = sch.split(sch.get_loops(block)[axis], [None, width])
    partial = sch.rfactor(lane, len(stage.write.plain))
    loops = list(sch.get_loops(partial))
    lane = loops.pop(axis + 1)
    sch.reorder(*loops[count:], lane)
    sch.vectorize(lane)
    reductions = loops[count:]
    if size % width:
        peel(sch, loops[axis])
        reductions = []  # TVM cannot decompose a reduction that has a bounds test
    total = Nest(block, list(sch.get_loops(block))[:count])
    return [Nest(partial, loops[:count], [], reductions), total]


def is_worth_inlining(stage: Stage, stages: list[Stage]) -> bool:
    if stage.reduced or stage.selectors or stage.is_output:
        return False
    if not (stage.is_costly or stage.is_guarded):
        return True
    loads = [(user, load) for user in stages for load in user.loads(stage.write.buffer)]
    if sum(user.size() for user, _ in loads) <= stage.size():
        return True
    # Copies that end up side by side in one expression are computed once.
    is_one_expression = not any(later.reduced for later in stages[stage.index :])
    return is_one_expression and all(user.is_aligned(load) for user, load in loads)


def _vector_axis(stage: Stage) -> int | None:
    """Return the axis to vectorise: the result's last, unless a reduction runs along memory."""
    spatial = [axis for axis in stage.spatial if stage.extents[axis] != 1]
    reduced = [axis for axis in stage.reduced if stage.extents[axis] != 1]
    if reduced and (stage.extents[reduced[-1]] or 0) >= 16:
        strides = [read.strides[reduced[-1]] for read in stage.reads if reduced[-1] in read.strides]
        if strides and all(stride == 1 for stride in strides):
            return reduced[-1]
    return spatial[-1] if spatial else None


def _shared_axes(stages: list[Stage]) -> int:
    """Count the leading axes along which each stage needs only the same row of those before."""
    written = {stage.write.buffer for stage in stages}

    def is_row(stage: Stage, axis: int) -> bool:
        accesses = [stage.write, *(read for read in stage.reads if read.buffer in written)]
        vector = _vector_axis(stage)
        is_per_row = not stage.reduced and stage.size() < max(other.size() for other in stages)
        return (
            axis in stage.spatial
            and stage.extents[axis] is not None
            and stage.extents[axis] == stages[-1].extents[axis]
            and axis not in stage.selectors
            and vector is not None
            and (axis < vector or (is_per_row and stage.size() == stage.size(range(axis + 1))))
            and all(access.plain[axis : axis + 1] == (axis,) for access in accesses)
        )

    count = 0
    while (
        len(stages) > 1
        and count in stages[-1].spatial
        and all(is_row(stage, count) for stage in stages)
    ):
        count += 1
    return count
