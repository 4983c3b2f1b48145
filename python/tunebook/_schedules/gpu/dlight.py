"""The schedule of TVM's own rules for GPUs, as a sketch with no knobs."""

import contextlib

import tvm
from tvm.target import Target

from tunebook._ir.analysis import Stage
from tunebook._kernels.kind import settings_of
from tunebook._kernels.sketch import Sketch
from tunebook._schedules.gpu.limits import verify
from tunebook._schedules.traced import Stored
from tunebook._tvm import meta_schedule
from tunebook._tvm.targets import as_json


def sketches(mod: tvm.IRModule, stages: list[Stage] | None, target: Target) -> list[Sketch]:
    """Return the schedule of TVM's dlight rules, if it replays from its trace and fits."""
    from tvm.s_tir.dlight import gpu

    if settings_of(mod["main"]):
        return []
    # Their schedules for tensor cores take a minute to load, and then fail the check of limits.
    is_cuda = target.kind.name == "cuda"
    plain = Target(as_json(target) | {"arch": "sm_60"}) if is_cuda else target
    for rule in (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction()):
        # A rule asserts and raises in many ways on a kernel that it was not written for.
        with contextlib.suppress(Exception), plain:
            if (sch := rule.apply(mod["main"], plain, False)) is not None:
                sketch = Stored(meta_schedule.trace_json(sch.trace), is_retargeted=False)
                verify(sketch.apply(mod, target, {}), target)
                sketch.name = sketch.family = "dlight"
                return [sketch]
    return []
