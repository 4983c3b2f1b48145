"""What one block of a GPU can hold, and the check of a schedule against it."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._errors import TunebookError
from tunebook._ir.analysis import constant, find

# After these passes, thread extents and the sizes of shared buffers can be read off.
_LOWERING = (
    *("LowerCrossThreadReduction", "LowerInitBlock", "PlanAndUpdateBufferAllocationLocation"),
    *("ConvertBlocksToOpaque", "LiftThreadBinding", "CompactBufferAllocation"),
    *("UnifyThreadBinding", "LowerMatchBuffer", "LowerOpaqueBlock"),
)


@dataclass(frozen=True)
class Limits:
    """The most threads and shared memory of a block, and the threads that run in step."""

    threads: int
    shared_bytes: int
    warp: int

    @classmethod
    def of(cls, target: Target) -> "Limits":
        stated = target.attrs.get
        return cls(
            threads=int(stated("max_threads_per_block") or stated("max_num_threads") or 256),
            shared_bytes=int(stated("max_shared_memory_per_block") or 16 * 1024),
            warp=int(stated("thread_warp_size") or 1),
        )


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


def _lowered(func: Any) -> Any:
    mod = tvm.IRModule({"main": func})
    for name in _LOWERING:
        mod = getattr(tvm.s_tir.transform, name)()(mod)
    return mod["main"]


def verify(sch: Schedule, target: Target) -> None:
    """Raise unless every loop nest has threads, within the target's threads and shared memory."""
    most = Limits.of(target)
    limits = {
        "max_threads_per_block": most.threads,
        "max_shared_memory_per_block": most.shared_bytes,
    }
    fixed = _with_fixed_sizes(func := sch.mod["main"])
    for allocation in () if fixed.same_as(func) else find(_lowered(func), tvm.tirx.AllocBuffer):
        if allocation.buffer.scope() != "global" and None in map(constant, allocation.buffer.shape):
            raise TunebookError("a block would need memory of a size that varies")
    lowered = _lowered(fixed)
    if not tvm.tirx.analysis.verify_memory(lowered.with_attr("target", target)):
        raise TunebookError("a loop nest is bound to no thread")
    if not tvm.s_tir.analysis.verify_gpu_code(lowered, limits):
        raise TunebookError("it needs more threads or shared memory than a block may have")
