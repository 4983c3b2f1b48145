"""Moves each binding after the casts that give its symbolic sizes their values.

TVM's fusion orders kernels by their tensors alone, so one can end up before a size that it needs.
"""

from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from tunebook._ir.analysis import find
from tunebook._ir.calls import graphs


def order_bindings(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    mod = mod.clone()
    for name, func in list(graphs(mod)):
        known = {size for param in func.params for size in _sizes_set_by(param.ty)}
        blocks = [_ordered(block, known) for block in func.body.blocks]
        body = relax.BlockBuilder().normalize(relax.SeqExpr(blocks, func.body.body))
        mod[name] = relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
    return mod


def _sizes_set_by(kind: Any) -> list[Any]:
    return list(relax.analysis.definable_tir_vars_in_type(kind))


def _ordered(block: Any, known: set[Any]) -> Any:
    """``known`` holds the sizes that have values, and gains those of this block."""
    casts = [binding for binding in block.bindings if isinstance(binding, relax.MatchCast)]
    missing = {size for cast in casts for size in _sizes_set_by(cast.ty)} - known
    known |= missing
    if not missing:
        return block
    missing |= {binding.var for binding in block.bindings}
    ordered, waiting = [], []
    for binding in block.bindings:
        sets = _sizes_set_by(binding.ty) if isinstance(binding, relax.MatchCast) else []
        needs = {*relax.analysis.free_vars(binding.value), *_sizes_in(binding.value)}
        needs |= {*relax.analysis.tir_vars_in_type(binding.var.ty)} - {*sets}
        waiting.append((binding, needs, {binding.var, *sets}))
        while ready := next((entry for entry in waiting if missing.isdisjoint(entry[1])), None):
            waiting = [entry for entry in waiting if entry is not ready]
            ordered.append(ready[0])
            missing -= ready[2]
    return type(block)([*ordered, *(entry[0] for entry in waiting)])


def _sizes_in(value: Any) -> list[Any]:
    """Return the variables that an expression uses, without looking into branches."""
    return [] if isinstance(value, relax.If) else find(value, tvm.ir.Var)
