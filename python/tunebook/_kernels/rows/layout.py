"""What both sketches for memory-bound kernels decide alike: inlining, rows and the vector axis."""

from collections.abc import Callable, Sequence

from tunebook._ir.analysis import Stage
from tunebook._kernels.register_tile import tiled_reduction
from tunebook._kernels.sketch import with_distinct_operands


def untiled(stages: list[Stage]) -> str:
    """Say what is lost if these stages get no register tile, as a matmul or a convolution needs."""
    needy = [with_distinct_operands(stage) for stage in stages if stage.is_contraction]
    if not needy:
        return ""
    cause = "no axis of its result suits whole vectors"
    if (operands := len(max(needy, key=Stage.size).reads)) > 2:
        cause = f"its reduction has {operands} operands"
    elif tiled_reduction(stages) is None and sum(bool(stage.reduced) for stage in stages) > 1:
        cause = "it has several large reductions"
    return f"{cause}, so it has no register tile"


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


def runs_along_memory(stage: Stage, shortest: int) -> bool:
    """Tell whether a reduction's last axis is contiguous in all its reads, and not too short."""
    axis = max((axis for axis in stage.reduced if stage.extents[axis] != 1), default=None)
    if axis is None or (stage.extents[axis] or shortest) < shortest:
        return False
    return {read.strides[axis] for read in stage.reads if axis in read.strides} == {1}


def shared_axes(stages: Sequence[Stage], suits: Callable[[Stage, int], bool]) -> int:
    """Count the leading axes along which each stage needs only the same row of those before.

    Those stages can run row by row, while the row is in cache. ``suits`` may rule an axis out.
    """
    written = {stage.write.buffer for stage in stages}

    def is_row(stage: Stage, axis: int) -> bool:
        if axis not in stage.spatial or axis in stage.selectors or not suits(stage, axis):
            return False
        accesses = [stage.write, *(read for read in stage.reads if read.buffer in written)]
        is_aligned = all(access.plain[axis : axis + 1] == (axis,) for access in accesses)
        return is_aligned or stage.extents[axis] == 1

    count = 0
    while len(stages) > 1 and count in stages[-1].spatial and all(is_row(s, count) for s in stages):
        count += 1
    return count
