"""Gives a varying size one spelling in the parameters of every kernel.

TVM fuses two kernels only if they write the shape between them alike, and some of its operators
simplify ``(n + 1) * 2`` while others do not.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from tunebook._ir.statements import substituted


def spell_sizes(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    mod = mod.clone()
    for var, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and (changed := _simplified(func)):
            params = [changed.get(param, param) for param in func.params]
            body = substituted(func.body, changed)
            mod[var] = tirx.PrimFunc(params, body, func.ret_type, func.attrs)
    return mod


def _simplified(func: tirx.PrimFunc) -> dict[Any, Any]:
    """Return a new buffer for each parameter whose shape has a simpler spelling."""
    changed = {}
    for param in filter(tirx.is_buffer_var, func.params):
        if all(isinstance(size, tirx.IntImm | tvm.ir.Var) for size in param.shape):
            continue
        shape = [tvm.sym.Analyzer().simplify(size) for size in param.shape]
        if not tvm_ffi.structural_equal(shape, list(param.shape)):
            changed[param] = tirx.decl_buffer(shape, param.dtype, param.name, layout=None)
    return changed
