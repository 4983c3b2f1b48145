"""Builds kernels into machine code."""

from typing import Any

import tvm
from tvm import tirx
from tvm.target import Target

#: The attribute of a kernel whose loops and buffers were placed by hand.
HANDWRITTEN = "tunebook.handwritten"

# Sharing storage would move a register tile into memory, and LLVM finds common terms sooner.
_LEAVE_AS_WRITTEN = {"tirx.disable_storage_rewrite": True, "tirx.disable_cse_tir": True}


def is_handwritten(func: tirx.PrimFunc) -> bool:
    return bool(func.attrs.get(HANDWRITTEN))


def build_kernels(mod: tvm.IRModule, target: Target) -> Any:
    """Handwritten kernels are right among others too, but fast only in a module of their own."""
    is_by_hand = all(map(is_handwritten, mod.functions.values()))
    context = (
        tvm.transform.PassContext(config=_LEAVE_AS_WRITTEN)
        if is_by_hand
        else tvm.transform.PassContext.current()
    )
    with target, context:  # NVRTC takes the architecture from the current target
        return tirx.build(mod, target)
