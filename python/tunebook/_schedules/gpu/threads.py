"""The sketch that binds the loops of any kernel to a GPU's threads."""

import itertools
import math
from typing import Any

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage, describe, find
from tunebook._kernels.kind import settings_of
from tunebook._kernels.sketch import Point, Sketch, at_most, extent, fuse, try_inline
from tunebook._schedules.gpu.limits import Limits, verify

# With fewer results than this, the threads of a block share each long reduction.
_FEW_RESULTS = 8192


def sketches(mod: tvm.IRModule, stages: list[Stage] | None, target: Target) -> list[Sketch]:
    return [Sequential()] if settings_of(mod["main"]) else [Threads(mod, target)]


class Sequential(Sketch):
    """Leaves a kernel whose steps depend on one another to ``bind_sequential``."""

    name = family = "sequential"

    def __init__(self) -> None:
        self.knobs = {"unchanged": [1]}

    def guesses(self) -> list[Point]:
        return [{"unchanged": 1}]

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        return self._begin(mod, point)[0]


class Threads(Sketch):
    """For any kernel of any size: a thread for each result, or a block for each long reduction."""

    name = family = "threads"

    def __init__(self, mod: tvm.IRModule, target: Target) -> None:
        sizes = [n for n in (32, 64, 128, 256, 512, 1024) if n <= Limits.of(target).threads]
        self.knobs = {"threads": sizes, "unroll": [0, 16, 64]}
        reductions = [stage for stage in describe(mod["main"]) or () if stage.reduced]
        self._has_few_results = all(
            _is_long(s) and s.size(s.spatial) < _FEW_RESULTS for s in reductions
        )
        if any(map(_is_long, reductions)):
            self.knobs["shared_sums"] = [0, 1]

    def guesses(self) -> list[Point]:
        guess = {"threads": at_most(self.knobs["threads"], 128), "unroll": 16}
        guess["shared_sums"] = int(self._has_few_results)
        return [{knob: guess[knob] for knob in self.knobs}]

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        sch, blocks, _ = self._begin(mod, point)
        stages, kept = describe(mod["main"]), []
        for block, stage in zip(blocks, stages or itertools.repeat(None), strict=False):
            if stage is None or stage.reduced or stage.is_costly or not try_inline(sch, block):
                kept.append(block)
        for block in kept:
            self._bind(sch, block, point)
        verify(sch, target)
        return sch

    def _bind(self, sch: Schedule, block: Any, point: Point) -> None:
        loops, axes = list(sch.get_loops(block)), sch.get(block).iter_vars
        if any(sch.get(loop).thread_binding is not None for loop in loops):
            return
        kinds = [axis.iter_type for axis in axes] if len(axes) == len(loops) else []
        by_kind = list(zip(loops, kinds, strict=False))
        spatial = [loop for loop, kind in by_kind if kind == tvm.tirx.IterVar.DataPar]
        reductions = [loop for loop, kind in by_kind if kind == tvm.tirx.IterVar.CommReduce]
        if not loops and any(f.thread_binding for f in find(sch.get(block), tvm.tirx.For)):
            return  # as TVM's sorts and scans, which bring their own threads
        if not spatial:
            spatial = [sch.add_unit_loop(loops[0] if loops else block)]
        sch.reorder(*spatial, *(loop for loop in loops if all(loop is not s for s in spatial)))
        results, threads = fuse(sch, spatial), point["threads"]
        if point.get("shared_sums") and math.prod(extent(sch, s) or 0 for s in reductions) >= 64:
            steps, lanes = sch.split(fuse(sch, reductions), [None, threads])
            sch.reorder(lanes, steps)
        else:
            results, lanes = sch.split(
                results, [None, min(threads, extent(sch, results) or threads)]
            )
        sch.bind(results, "blockIdx.x")
        sch.bind(lanes, "threadIdx.x")
        if reductions and point["unroll"]:
            sch.annotate(results, "pragma_auto_unroll_max_step", point["unroll"])


def _is_long(stage: Stage) -> bool:
    return stage.size(stage.reduced) >= 64
