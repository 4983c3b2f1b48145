"""Keeps a reshape from being fused where that would cost its neighbours their vectors.

Alone, a reshape is a view and costs nothing. Fused, it divides each index by the old last size, and
a vector then lies in one row only if that size is a multiple of its length.
"""

import math

import tvm
from tvm import relax, tirx
from tvm.target import Target

from tunebook._ir.analysis import constant
from tunebook._ir.kernel_calls import ALONE
from tunebook._tvm.processor import cpu_of

_LEAST_ELEMENTS = 2**14


def keep_views(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    mod, lanes = mod.clone(), cpu_of(target).lanes(4)
    for var, func in mod.functions_items():
        if not isinstance(func, tirx.PrimFunc) or not str(var.name_hint).startswith("reshape"):
            continue
        buffers = [param for param in func.params if tirx.is_buffer_var(param)]
        before, after = ([constant(size) for size in buffers[side].shape] for side in (0, -1))
        before, after = ([size for size in shape if size != 1] or [1] for shape in (before, after))
        if before[-1] == after[-1] is not None or (before[-1] or 1) % lanes == 0:
            continue
        is_large = None in after or math.prod(size or 1 for size in after) >= _LEAST_ELEMENTS
        if is_large and relax.analysis.has_reshape_pattern(func):
            mod[var] = func.with_attrs(ALONE)
    return mod
