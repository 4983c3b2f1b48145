"""Turns each operator into a kernel, as TVM does, but writes one kernel for all equal calls."""

import functools
import math
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.target import Target

from tunebook._ir.analysis import position
from tunebook._ir.calls import calls, op_name, shape_of
from tunebook._ir.kernel_calls import ELEMENTWISE

# A kernel may have the values of a constant this small written into it.
_MOST_WRITTEN = 64


def legalize(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    operators = {call.op for call in calls(mod) if isinstance(call.op, tvm.ir.Op)}
    rules = {str(op.name): op.get_attr("FLegalize") for op in operators}
    made: dict[Any, Any] = {}
    own = {name: functools.partial(_once, rule, made) for name, rule in rules.items() if rule}
    mod = relax.transform.AnnotateTIROpPattern()(relax.transform.LegalizeOps(own)(mod)).clone()
    for var, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and all(note in func.attrs for note in ELEMENTWISE):
            mod[var] = func.with_attr("op_pattern", 0)  # TVM takes a given 0 for none
    return mod


def _once(rule: Any, made: dict[Any, Any], builder: relax.BlockBuilder, call: Any) -> Any:
    tensors: list[Any] = []

    def described(operand: Any) -> Any:
        if isinstance(operand, relax.Tuple):
            return list(map(described, operand.fields))
        if not _counts_by_type(operand):
            return operand
        if (place := position(tensors, operand)) is None:
            tensors.append(operand)
        return [operand.ty, place]

    key = tvm_ffi.StructuralKey([call.op, call.attrs, call.ty, list(map(described, call.args))])
    if (known := made.get(key)) is not None:
        first, places = known
        kernel, operands, *others = first.args
        pairs = zip(operands.fields, places, strict=True)
        operands = relax.Tuple([old if place is None else tensors[place] for old, place in pairs])
        return tvm.ir.Call(first.op, [kernel, operands, *others], first.attrs, first.ty_args)
    result = rule(builder, call)
    if isinstance(result, tvm.ir.Call) and op_name(result) == "call_tir":
        # It serves other calls only if it takes the operands as they are, and all of them.
        operands = list(result.args[1].fields)
        places = [position(tensors, operand) for operand in operands]
        is_direct = sum(map(_counts_by_type, operands)) == len(places) - places.count(None)
        if is_direct and set(places) >= set(range(len(tensors))):
            made[key] = result, places
    return result


def _counts_by_type(operand: Any) -> bool:
    if isinstance(operand, tvm.ir.GenericConst):
        return math.prod(size or 0 for size in shape_of(operand) or ()) > _MOST_WRITTEN
    return isinstance(operand, tvm.ir.Var) and isinstance(operand.ty, relax.TensorType)
