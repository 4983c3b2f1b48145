"""Builds kernels into machine code."""

import math
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.target import Target

from tunebook._ir.arithmetic import revealed, with_exact_arithmetic
from tunebook._ir.extremes import start_at_infinity
from tunebook._ir.flattening import SafeFlattening
from tunebook._ir.guards import with_whole_vectors
from tunebook._ir.ramps import with_whole_ramps

#: The attribute of a kernel whose loops and buffers were placed by hand.
HANDWRITTEN = "tunebook.handwritten"

# Sharing storage would move a register tile into memory, and LLVM finds common terms sooner.
_LEAVE_AS_WRITTEN = {"tirx.disable_storage_rewrite": True, "tirx.disable_cse_tir": True}
# These passes take a sixth of a handwritten kernel's build, and find nothing in it to improve.
_NEEDLESS_PASSES = ["s_tir.CompactBufferAllocation", "s_tir.HoistIfThenElse", "tirx.RemoveNoOp"]
_NO_CHECKS = {"tirx.disable_assert": True}
_PIPELINE = "tunebook"
# TVM keeps only a kilobyte on the stack, which is less than a register tile of AVX-512.
_MOST_ON_STACK = 2**14  # elements


def _on_stack(allocation: Any) -> Any:
    """LLVM is sure that nothing else reads a buffer on the stack, so it may use registers."""
    sizes = [getattr(size, "value", math.inf) for size in allocation.buffer.shape]
    if not 0 < math.prod(sizes) * allocation.buffer.dtype.lanes <= _MOST_ON_STACK:
        return allocation
    notes = {**allocation.annotations, "disable_lower_builtin": tirx.const(True, "bool")}
    return tirx.AllocBuffer(allocation.buffer, notes)


def _pipeline() -> tuple[Any, ...]:
    lower, finish_host, finish_device = tirx.get_tir_pipeline("default")

    def lower_exactly(mod: tvm.IRModule) -> tvm.IRModule:
        is_llvm = Target.current().kind.name == "llvm"
        if not is_llvm:  # this pass must still recognise each reduction's operator
            mod = s_tir.transform.LowerCrossThreadReduction()(mod)
        mod = _each(mod, start_at_infinity)
        mod = _each(mod, with_whole_vectors) if is_llvm else mod
        mod = lower(_each(mod, lambda func: with_exact_arithmetic(func, is_llvm=is_llvm)))
        mod = _each(mod, with_whole_ramps) if is_llvm else mod
        return _each(mod, _with_small_buffers_on_stack) if is_llvm else mod

    return lower_exactly, finish_host, lambda: lambda mod: _each(finish_device()(mod), revealed)


def _each(mod: tvm.IRModule, change: Callable[[tirx.PrimFunc], tirx.PrimFunc]) -> tvm.IRModule:
    return tvm.IRModule({var: change(func) for var, func in mod.functions_items()}, mod.attrs)


def _with_small_buffers_on_stack(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.AllocBuffer, _on_stack)))


tirx.register_tir_pipeline(_PIPELINE, _pipeline)


def is_handwritten(func: tirx.PrimFunc) -> bool:
    return bool(func.attrs.get(HANDWRITTEN))


def build_kernels(mod: tvm.IRModule, target: Target, *, checks_arguments: bool = True) -> Any:
    """Handwritten kernels are right among others too, but fast only in a module of their own."""
    is_by_hand = all(map(is_handwritten, mod.functions.values()))
    config = (_LEAVE_AS_WRITTEN if is_by_hand else {}) | ({} if checks_arguments else _NO_CHECKS)
    contexts, skipped = tvm.transform.PassContext, _NEEDLESS_PASSES if is_by_hand else []
    context = contexts(config=config, disabled_pass=skipped, instruments=[SafeFlattening()])
    with target, context:  # NVRTC takes the architecture from the current target
        return tirx.build(mod, target, _PIPELINE)
