"""Gives kernels 32-bit loops where that is safe, since TVM can peel only those."""

import math

import tvm
from tvm import tirx
from tvm.target import Target

from tunebook._schedules.analysis import constant, describe, find


def narrow_indices(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    mod = mod.clone()
    for var, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and _fits_32_bits(func):
            alone = tvm.IRModule({"main": func})
            mod[var] = tirx.transform.ForceNarrowIndexToInt32()(alone)["main"]
    return mod


def _fits_32_bits(func: tirx.PrimFunc) -> bool:
    # The pass narrows every integer, so a kernel that has 64-bit data must stay as it is.
    if not all(map(tirx.is_buffer_var, func.params)) or describe(func) is None:
        return False
    buffers = [*func.params, *func.body.block.alloc_buffers]
    sizes = [math.prod(constant(n) or 2**31 for n in buffer.shape) for buffer in buffers]
    is_small = max(sizes) < 2**30 and all(abs(n.value) < 2**30 for n in find(func, tirx.IntImm))
    return is_small and all("int" not in str(buffer.dtype) for buffer in buffers)
