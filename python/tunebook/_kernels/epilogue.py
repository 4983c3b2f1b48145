"""The element-wise stages after a matmul or a convolution, which take each result as it is made."""

import math
from collections.abc import Sequence

from tunebook._ir.analysis import Stage
from tunebook._ir.formulas import Formula
from tunebook._ir.statements import is_equal
from tunebook._kernels.rows.layout import is_worth_inlining


def joins_epilogue(stage: Stage, anchor: Stage, stages: list[Stage]) -> bool:
    """Tell whether a stage that does not feed the anchor should be inlined."""
    is_after = stage.index > anchor.index and not stage.reduced and not stage.is_output
    # A gate that is spread over an image would be computed again for each pixel.
    is_spread = stage.is_costly and any(
        user.loads(stage.write.buffer) and user.size() > stage.size() for user in stages
    )
    return (is_after and not is_spread) or is_worth_inlining(stage, stages)


def epilogue_of(anchor: Formula, later: Sequence[Formula], may_crop: bool) -> Formula | None:
    """Return the one stage after the anchor, if it reads each of its results at its own place.

    With ``may_crop``, it may leave out the last columns.
    """
    if len(later) != 1 or anchor.stage.is_output:
        return None
    (last,), rank = later, len(anchor.stage.spatial)
    stage, columns = last.stage, anchor.stage.extents[rank - 1]
    if stage.reduced or len(stage.extents) != rank:
        return None
    accesses = *stage.loads(anchor.stage.write.buffer), stage.write
    is_cropped = may_crop and (stage.extents[-1] or math.inf) <= (columns or 0)
    is_same = all(is_equal(anchor.extent(a), last.extent(a)) for a in range(rank - is_cropped))
    return last if is_same and all(map(stage.is_aligned, accesses)) else None
