"""Simplifies the indices of element-wise stages, knowing how far each of their axes runs.

Each fused reshape divides the indices again. Most of those divisions cancel, but TVM no longer sees
that once a loop is cut into vectors that overshoot its end. It would then move elements one by one.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.target import Target

from tunebook._ir.analysis import call_name, find
from tunebook._ir.statements import Expr
from tunebook._kernels.kind import settings_of

_DIVISIONS = tirx.FloorDiv, tirx.FloorMod


def simplify_indices(func: tirx.PrimFunc, _: Target) -> tirx.PrimFunc:
    if settings_of(func) or not find(func.body, _DIVISIONS):
        return func
    return func.with_body(tvm_ffi.structural_map(func.body, (s_tir.SBlock, _in_block)))


def _in_block(block: Any) -> Any:
    is_spatial = all(axis.iter_type == tirx.IterVar.DataPar for axis in block.iter_vars)
    if not is_spatial or not isinstance(block.body, tirx.BufferStore):
        return block
    analyzer = tvm.sym.Analyzer()
    for axis in block.iter_vars:
        analyzer.bind(axis.var, axis.dom)

    def simplified(expr: Expr) -> Expr:
        # Numbers that come from data may wrap around, which the simplifier does not allow for.
        is_index = not find(expr, (tvm.ir.TensorLoad, tvm.ir.Call, tirx.Cast))
        return analyzer.simplify(expr) if is_index and find(expr, _DIVISIONS) else expr

    def in_load(load: Expr) -> Expr:
        return tirx.BufferLoad(load.source, [simplified(index) for index in load.indices])

    def in_call(call: Expr) -> Expr:
        if call_name(call) != "if_then_else":
            return call
        return tvm.ir.Call(call.op, [simplified(call.args[0]), *call.args[1:]], ret_ty=call.ty)

    kinds = [(tvm.ir.TensorLoad, in_load), (tvm.ir.Call, in_call)]
    body = tvm_ffi.structural_map(block.body, kinds)
    return s_tir.SBlock(
        *(block.iter_vars, block.reads, block.writes, block.name_hint, body, block.init),
        *(block.alloc_buffers, block.match_buffers, block.annotations),
    )
