"""Finds the kernels whose checks of their arguments cannot fail.

Those checks are two thirds of a small kernel's machine code, and LLVM is slow to build them.
"""

from typing import Any

import tvm
from tvm import relax, tirx

from tunebook._ir.analysis import constant, find
from tunebook._ir.calls import dtype_of, graphs, op_name, shape_of


def needless(mod: tvm.IRModule) -> set[Any]:
    """Return the kernels of a lowered module that assert nothing of their own, and are given only
    tensors of just their fixed shapes and types, which the program itself has made.

    A caller's tensor is checked for its shape at the door, but only a kernel checks its strides.
    """
    kernels = {var: func for var, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)}
    called, doubted = set[Any](), set[Any]()
    for _, graph in graphs(mod):
        made: set[Any] = set()
        # An outer block comes after those inside it, and is needed first.
        for block in reversed(_blocks(graph)):
            for binding in block.bindings:
                call = binding.value
                if not isinstance(call, tvm.ir.Call):
                    continue
                if _makes_tensor(call, made):
                    made.add(binding.var)
                elif isinstance(call.op, tvm.ir.GlobalVar) and call.op in kernels:
                    is_sure = _fit(list(call.args), list(kernels[call.op].params), made)
                    (called if is_sure else doubted).add(call.op)
                else:  # a kernel that is passed on may be called with anything
                    doubted.update(find(call.args, tvm.ir.GlobalVar))
    return {var for var in called - doubted if not find(kernels[var].body, tirx.AssertStmt)}


def _blocks(graph: relax.Function) -> list[Any]:
    return [block for body in find(graph.body, relax.SeqExpr) for block in body.blocks]


def _makes_tensor(call: Any, made: set[Any]) -> bool:
    if isinstance(call.op, relax.ExternFunc):
        return call.op.global_symbol == "vm.builtin.reshape" and call.args[0] in made
    return op_name(call) == "vm.alloc_tensor"


def _fit(arguments: list[Any], params: list[Any], made: set[Any]) -> bool:
    def fits(argument: Any, param: Any) -> bool:
        is_ours = isinstance(argument, tvm.ir.GenericConst) or argument in made
        if not (is_ours and tirx.is_buffer_var(param)) or param.strides:
            return False
        shape = [constant(size) for size in param.shape]
        is_fixed = None not in shape
        return is_fixed and (shape_of(argument), dtype_of(argument)) == (shape, str(param.dtype))

    return len(arguments) == len(params) and all(map(fits, arguments, params))
