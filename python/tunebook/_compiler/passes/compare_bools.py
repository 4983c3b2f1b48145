"""Compares booleans as bytes, since TVM would give LLVM a comparison of floats for them."""

from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from tunebook._ir.calls import dtype_of, op_name, rewrite

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def compare_bools(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
        if op_name(call) not in _COMPARISONS or dtype_of(call.args[0]) != "bool":
            return None
        return tvm.ir.Call(call.op, [builder.emit(relax.op.astype(a, "uint8")) for a in call.args])

    return rewrite(mod, rule)
