"""Turns a kernel that bounds a tensor by a scalar back into ``maximum`` or ``minimum``.

Our ONNX importer lowers Clip at once, as TVM's does, and a kernel cannot follow a change of layout
as an operator can. That would pin the layout at every ReLU6.
"""

from typing import Any

import tvm
from tvm import relax, tirx
from tvm.target import Target

from tunebook._ir.analysis import describe, find
from tunebook._ir.calls import dtype_of, op_name, rewrite, shape_of


def restore_clips(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
        return _as_operator(mod[call.args[0]], call) if op_name(call) == "call_tir" else None

    return rewrite(mod, rule)


def _as_operator(func: Any, call: Any) -> Any:
    stages, args = describe(func), list(call.args[1])
    if not stages or len(stages) != 1 or stages[0].reduced or len(args) > 2:
        return None
    (store,) = find(func.body, tirx.BufferStore)
    operator = {tirx.Max: relax.op.maximum, tirx.Min: relax.op.minimum}.get(type(store.value))
    if operator is None or not isinstance(store.value.a, tvm.ir.TensorLoad):
        return None
    data, bound = store.value.a, store.value.b
    if not data.source.same_as(func.params[0]) or not stages[0].is_aligned(stages[0].reads[0]):
        return None
    if shape_of(call) != shape_of(args[0]):
        return None
    if isinstance(bound, tirx.FloatImm):
        return operator(args[0], relax.const(bound.value, dtype_of(call)))
    is_scalar = isinstance(bound, tvm.ir.TensorLoad) and shape_of(args[-1]) == []
    return operator(*args) if is_scalar and len(args) == 2 else None
