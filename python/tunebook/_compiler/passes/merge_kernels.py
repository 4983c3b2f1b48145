"""Has the calls of equal kernels go to one of them, so that it is built once."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.target import Target

from tunebook._compiler.passes.fuse import move_variables
from tunebook._ir.calls import op_name, rewrite


def merge_kernels(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    by_structure: dict[Any, Any] = {}
    first_equal = {
        var: by_structure.setdefault(tvm_ffi.StructuralKey(func), var)
        for var, func in mod.functions_items()
        if isinstance(func, tirx.PrimFunc)
    }

    def rule(_: relax.BlockBuilder, __: Any, call: Any) -> Any:
        if op_name(call) != "call_tir":
            return None
        kernel, *others = call.args
        args = [first_equal.get(kernel, kernel), *others]
        return tvm.ir.Call(call.op, args, call.attrs, call.ty_args)

    if len(by_structure) == len(first_equal):
        return mod
    heirs = {str(var.name_hint): str(heir.name_hint) for var, heir in first_equal.items()}
    return move_variables(rewrite(mod, rule), heirs)
