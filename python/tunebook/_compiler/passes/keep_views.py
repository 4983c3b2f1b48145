"""Keeps a reshape from being fused where that would cost its neighbours their vectors.

Alone, a reshape is a view and costs nothing. Fused, it divides each index by the old last size, and
a vector then lies in one row only if that size is a multiple of its length.
"""

import functools
import math
import re
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.target import Target

from tunebook._ir.analysis import constant, find
from tunebook._ir.calls import op_name, rewrite
from tunebook._ir.flow import sizes_of
from tunebook._ir.kernel_calls import ALONE
from tunebook._tvm.processor import cpu_of

_LEAST_ELEMENTS = 2**14


def keep_views(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    mod, lanes = _with_explicit_views(mod).clone(), cpu_of(target).lanes(4)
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


def _with_explicit_views(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM does not see a view in a reshape of sizes such as ``height // 4``, and would copy."""

    @functools.cache
    def is_unseen(name: str) -> bool:
        func = mod[name]
        if not re.fullmatch(r"reshape\d*", name) or not isinstance(func, tirx.PrimFunc):
            return False
        # A user's own kernel may have the name too.
        if [block.name_hint for block in find(func.body, s_tir.SBlock)] != ["T_reshape", "root"]:
            return False
        varies = any(
            constant(n) is None for p in func.params if tirx.is_buffer_var(p) for n in p.shape
        )
        return varies and not relax.analysis.has_reshape_pattern(func)

    def rule(_: relax.BlockBuilder, var: Any, call: Any) -> Any:
        if op_name(call) != "call_tir" or not is_unseen(str(call.args[0].name_hint)):
            return None
        return relax.op.memory.view(call.args[1].fields[0], var.ty.shape) if sizes_of(var) else None

    if not any(is_unseen(str(var.name_hint)) for var in mod.get_global_vars()):
        return mod
    return relax.transform.DeadCodeElimination()(rewrite(mod, rule))
