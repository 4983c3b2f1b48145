"""Sketches for GPUs: TVM's own rule-based schedule, thread bindings for any kernel, and limits."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._errors import TunebookError
from tunebook._schedules.analysis import Stage, constant, describe, find
from tunebook._schedules.sketch import Point, Sketch, at_most, extent, fuse, try_inline
from tunebook._schedules.traced import Stored, Traced
from tunebook._tvm import meta_schedule
from tunebook._tvm.messages import quiet
from tunebook._tvm.targets import as_json

# Stock's post-processing refuses more.
_MOST_VIRTUAL_THREADS = 8
# More values than this for each thread spill out of its registers.
_MOST_ACCUMULATORS = 128
# With fewer results than this, the threads of a block share each long sum.
_FEW_RESULTS = 8192


def _limit(target: Target, name: str, usual: int) -> int:
    return int(target.attrs.get(name) or usual)


def _most_threads(target: Target) -> int:
    return _limit(target, "max_threads_per_block", _limit(target, "max_num_threads", 256))


def _shared_bytes(target: Target) -> int:
    return _limit(target, "max_shared_memory_per_block", 16 * 1024)


def _with_fixed_sizes(func: Any) -> Any:
    """TVM's check needs a constant grid. What a block uses is the same for any size."""
    for place in range(len(func.params)):
        param = func.params[place]
        if tvm.tirx.is_buffer_var(param) and None in (sizes := list(map(constant, param.shape))):
            shape = [
                tvm.tirx.const(n or 4096, old.ty.dtype)
                for n, old in zip(sizes, param.shape, strict=True)
            ]
            func = func.specialize({param: tvm.tirx.decl_buffer(shape, param.dtype)})
    return func


def verify(sch: Schedule, target: Target) -> None:
    """Raise unless every loop nest has threads, within the target's threads and shared memory."""
    limits = {"max_threads_per_block": _most_threads(target)}
    limits["max_shared_memory_per_block"] = _shared_bytes(target)
    lowered = tvm.IRModule({"main": _with_fixed_sizes(sch.mod["main"])})
    for name in _LOWERING:
        lowered = getattr(tvm.s_tir.transform, name)()(lowered)
    if not tvm.tirx.analysis.verify_memory(lowered["main"].with_attr("target", target)):
        raise TunebookError("a loop nest is bound to no thread")
    if not tvm.s_tir.analysis.verify_gpu_code(lowered["main"], limits):
        raise TunebookError("it needs more threads or shared memory than a block may have")


# After these passes, thread extents and the sizes of shared buffers can be read off.
_LOWERING = (
    *("LowerCrossThreadReduction", "LowerInitBlock", "PlanAndUpdateBufferAllocationLocation"),
    *("ConvertBlocksToOpaque", "LiftThreadBinding", "CompactBufferAllocation"),
    *("UnifyThreadBinding", "LowerMatchBuffer", "LowerOpaqueBlock"),
)


def by_rule(mod: tvm.IRModule, target: Target) -> Sketch | None:
    """Return the schedule of TVM's dlight rules, if it replays from its trace and fits."""
    from tvm.s_tir.dlight import gpu

    # Their schedules for tensor cores take a minute to load, and then fail the check of limits.
    is_cuda = target.kind.name == "cuda"
    plain = Target(as_json(target) | {"arch": "sm_60"}) if is_cuda else target
    for rule in (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction()):
        # A rule asserts and raises in many ways on a kernel that it was not written for.
        with contextlib.suppress(Exception), quiet(), plain:
            if (sch := rule.apply(mod["main"], plain, False)) is not None:
                sketch = Stored(meta_schedule.trace_json(sch.trace), is_retargeted=False)
                verify(sketch.apply(mod, target, {}), target)
                sketch.name = sketch.family = "dlight"
                return sketch
    return None


class Threads(Sketch):
    """For any kernel of any size: a thread for each result, or a block for each long sum."""

    name = family = "threads"

    def __init__(self, mod: tvm.IRModule, target: Target) -> None:
        sizes = [n for n in (32, 64, 128, 256, 512, 1024) if n <= _most_threads(target)]
        self.knobs = {"threads": sizes, "unroll": [0, 16, 64]}
        sums = [stage for stage in describe(mod["main"]) or () if stage.reduced]
        self._has_few_sums = all(_is_long(s) and s.size(s.spatial) < _FEW_RESULTS for s in sums)
        if any(map(_is_long, sums)):
            self.knobs["shared_sums"] = [0, 1]

    def guesses(self) -> list[Point]:
        guess = {"threads": at_most(self.knobs["threads"], 128), "unroll": 16}
        guess["shared_sums"] = int(self._has_few_sums)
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
        sums = [loop for loop, kind in by_kind if kind == tvm.tirx.IterVar.CommReduce]
        if not loops and any(f.thread_binding for f in find(sch.get(block), tvm.tirx.For)):
            return  # as TVM's sorts and scans, which bring their own threads
        if not spatial:
            spatial = [sch.add_unit_loop(loops[0] if loops else block)]
        sch.reorder(*spatial, *(loop for loop in loops if all(loop is not s for s in spatial)))
        results, threads = fuse(sch, spatial), point["threads"]
        if point.get("shared_sums") and math.prod(extent(sch, s) or 0 for s in sums) >= 64:
            steps, lanes = sch.split(fuse(sch, sums), [None, threads])
            sch.reorder(lanes, steps)
        else:
            results, lanes = sch.split(
                results, [None, min(threads, extent(sch, results) or threads)]
            )
        sch.bind(results, "blockIdx.x")
        sch.bind(lanes, "threadIdx.x")
        if sums and point["unroll"]:
            sch.annotate(results, "pragma_auto_unroll_max_step", point["unroll"])


def _is_long(stage: Stage) -> bool:
    return stage.size(stage.reduced) >= 64


class BoundTiles(Traced):
    """One of stock's sketches for a GPU, less the points that a block could not hold.

    Stock tiles a spatial loop into blocks, virtual threads, threads and two inner levels, and a sum
    into steps and two inner levels. Each step's operands are copied to shared memory.
    """

    def __init__(self, trace: Any, mod: tvm.IRModule, target: Target) -> None:
        super().__init__(trace, lanes=1)
        self._threads = _limit(target, "thread_warp_size", 1), _most_threads(target)
        self._shared_bytes = _shared_bytes(target)
        self._tiles = [knob for knob in self.knobs if knob.startswith("tile")]
        self._stage = next(filter(self._is_tiled, describe(mod["main"]) or ()), None)
        # Operands are fetched one value at a time, which suits every size.
        first = {k: v[0] for k, v in self.knobs.items() if self._is_fetch_width(k)}
        self._guesses = [self._start | first]
        if self._stage is not None:
            ranked = sorted(filter(self.allowed, self._drafts(self._guesses[0])), key=self._promise)
            self._guesses = ranked[:3]

    def _is_fetch_width(self, knob: str) -> bool:
        if not knob.startswith("choice"):
            return False
        variable = self._instructions[int(knob.removeprefix("choice"))][3][0]
        return any(variable in i[1] and "fetch" in str(i[2]) for i in self._instructions)

    def _is_tiled(self, stage: Stage) -> bool:
        levels = [3 if axis in stage.reduced else 5 for axis in range(len(stage.extents))]
        tiles = [self._start[knob] for knob in self._tiles]
        return [(math.prod(t), len(t)) for t in tiles] == list(
            zip(stage.extents, levels, strict=True)
        )

    def _usage(self, point: Point) -> tuple[int, int, int, int]:
        """Return threads, virtual threads, each thread's results, and the least shared bytes."""
        assert self._stage is not None
        tiles = [point[knob] for knob in self._tiles]
        spatial = [tiles[axis] for axis in self._stage.spatial]
        threads, virtual = (math.prod(tile[level] for tile in spatial) for level in (2, 1))
        results = virtual * math.prod(tile[3] * tile[4] for tile in spatial)
        shared = 0
        for read in self._stage.reads:
            # A window's axes overlap the spatial ones, so only the larger of the two is certain.
            mixed = [axis for axis in read.strides if axis not in read.plain]
            plain = [axis for axis in read.strides if axis in read.plain]
            own, window = (
                math.prod(math.prod(tiles[a][1:]) for a in mixed if (a in self._stage.reduced) == r)
                for r in (False, True)
            )
            size = math.prod(math.prod(tiles[axis][1:]) for axis in plain) * max(own, window)
            shared += read.item_bytes * size
        return threads, virtual, results, shared

    def allowed(self, point: Point) -> bool:
        if self._stage is None:
            return True
        threads, virtual, results, shared = self._usage(point)
        fewest = (
            self._threads[0] if self._stage.size(self._stage.spatial) > 2 * self._threads[0] else 1
        )
        return (
            fewest <= threads <= self._threads[1]
            and virtual <= _MOST_VIRTUAL_THREADS
            and results <= _MOST_ACCUMULATORS
            and shared <= self._shared_bytes
        )

    def _drafts(self, start: Point) -> Iterator[Point]:
        """Yield tilings that give threads and a few results each to the last three long axes."""
        assert self._stage is not None
        stage, choices = self._stage, []
        long = [axis for axis in stage.spatial if stage.extents[axis] != 1][-3:]
        deepest = max(stage.reduced, key=lambda axis: stage.size([axis]), default=None)
        for axis, knob in enumerate(self._tiles):
            tilings = self.knobs[knob]
            if axis in stage.reduced:
                most = 16 if axis == deepest else 3
                inner = at_most([t[2] for t in tilings], most)
                choices.append([(stage.size([axis]) // inner, 1, inner)])
            else:
                plain = (t for t in tilings if t[1] == t[3] == 1 and t[4] in (1, 2, 4))
                choices.append(
                    [t for t in plain if t[2] * t[4] == 1 or (axis in long and t[2] <= 64)]
                )
        for tiles in itertools.islice(itertools.product(*choices), 20_000):
            yield start | dict(zip(self._tiles, tiles, strict=True))

    def _promise(self, point: Point) -> float:
        """Lower is better: about 128 threads with 16 results each, and many sums to a byte."""
        threads, _, results, shared = self._usage(point)
        distance = abs(math.log(threads / 128)) + abs(math.log(results / 16)) / 2
        # Neighbouring threads should write neighbouring addresses, in whole warps.
        across = [point[knob][2] for knob in self._tiles if len(point[knob]) == 5][-1]
        waste = (threads % self._threads[0] > 0) / 2 + max(0, math.log(8 / across)) / 2
        return distance + waste + math.log(shared / (threads * results))
