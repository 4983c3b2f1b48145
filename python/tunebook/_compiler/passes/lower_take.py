"""Makes the kernel of ``take``, which is the same as TVM's own.

TVM prints a warning about indices that are out of range each time it makes one. That does not
hold for our kernels, which ``check_indices`` guards.
"""

from typing import Any

import tvm
from tvm import relax, te
from tvm.target import Target

from tunebook._ir.analysis import describe
from tunebook._ir.calls import op_name, rewrite, shape_of


def lower_take(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
        if op_name(call) != "take" or str(call.attrs.mode) != "fast":
            return None
        if any(shape_of(operand) is None for operand in call.args):
            return None
        axis = int(call.attrs.axis or 0) % call.args[0].ty.ndim
        return builder.call_te(_take, *call.args, axis, primfunc_name_hint="take")

    return rewrite(mod, rule)


def takes_rows(mod: tvm.IRModule, call: Any) -> bool:
    """Tell whether a call is of this pass's kernel, on the rows of a matrix."""
    if op_name(call) != "call_tir" or not str(call.args[0].name_hint).startswith("take"):
        return False
    operands = call.args[1].fields
    if len(operands) != 2 or operands[0].ty.ndim != 2:
        return False
    if len(stages := describe(mod[call.args[0]]) or []) != 1:
        return False
    last = operands[1].ty.ndim
    reads = [read.plain for read in stages[0].reads]
    return reads == [tuple(range(last)), (None, last)] and call.ty.ndim == last + 1


def _take(data: te.Tensor, indices: te.Tensor, axis: int) -> te.Tensor:
    end = axis + len(indices.shape)

    def element(*index: Any) -> Any:
        return data(*index[:axis], indices(*index[axis:end]), *index[end:])

    sizes = list(data.shape)
    return te.compute([*sizes[:axis], *indices.shape, *sizes[axis + 1 :]], element, "T_take")
