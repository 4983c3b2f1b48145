"""The sketch for kernels bound by memory: element-wise work, softmax, norms, copies.

Cheap stages are inlined. The others run row by row in one parallel loop where they share their
leading axes, so a row stays in cache from the first stage to the last. Each is vectorised along
its contiguous axis, a reduction by keeping one partial result per lane.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage, describe
from tunebook._kernels.kind import Kind
from tunebook._kernels.rows.layout import is_worth_inlining, runs_along_memory, shared_axes, untiled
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
from tunebook._tvm.processor import Cpu


class Rows(Kind):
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

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        return [cls(stages, cpu)]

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


def _vector_axis(stage: Stage) -> int | None:
    """Return the axis to vectorise: the result's last, unless a reduction runs along memory."""
    long = [axis for axis, extent in enumerate(stage.extents) if extent != 1]
    reduced = [axis for axis in long if axis in stage.reduced]
    if runs_along_memory(stage, 16) and stage.extents[reduced[-1]]:
        return reduced[-1]
    return max((axis for axis in long if axis in stage.spatial), default=None)


def _shared_axes(stages: list[Stage]) -> int:
    """TVM merges only loops of one fixed length, which lie outside the vectors."""
    largest = max(stage.size() for stage in stages)

    def suits(stage: Stage, axis: int) -> bool:
        extent, vector = stage.extents[axis], _vector_axis(stage)
        is_per_row = not stage.reduced and stage.size(range(axis + 1)) == stage.size() < largest
        is_outside = vector is not None and (axis < vector or is_per_row)
        return extent is not None and extent == stages[-1].extents[axis] and is_outside

    return shared_axes(stages, suits)
