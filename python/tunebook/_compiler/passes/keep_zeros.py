"""Passes a scalar zero to a float operator as a tensor.

TVM writes a scalar constant into the operator's formula and simplifies that at once. It would take
``x * 0`` and ``0 / x`` for zero even where they are NaN, and refuse ``x / 0``.
"""

from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from tunebook._ir.calls import dtype_of, op_name, rewrite
from tunebook._ir.flow import number_of


def keep_zeros(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
        if op_name(call) not in ("multiply", "divide") or "float" not in (dtype_of(call) or ""):
            return None
        is_zero = [operand.ty.ndim == 0 and number_of(operand) == 0 for operand in call.args]
        if not any(is_zero):
            return None
        pairs = zip(call.args, is_zero, strict=True)
        return tvm.ir.Call(call.op, [builder.emit(x) if zero else x for x, zero in pairs])

    return rewrite(mod, rule)
