"""Gives a constant operand the four dimensions of the image that it is broadcast over.

It can then change its layout as the image does.
"""

from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from tunebook._ir.calls import array_of, dtype_of, op_name, rewrite, shape_of

_BROADCASTING = ("add", "subtract", "multiply", "divide", "maximum", "minimum")


def equal_ranks(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    return rewrite(mod, lambda _, __, call: _with_equal_ranks(call))


def _with_equal_ranks(call: Any) -> Any:
    args = list(call.args)
    if op_name(call) not in _BROADCASTING or len(shape_of(call) or ()) != 4:
        return None
    for place, arg in enumerate(args):
        if isinstance(arg, tvm.ir.GenericConst) and 0 < len(shape_of(arg) or ()) < 4:
            value = array_of(arg)
            assert value is not None
            padded = value.reshape((1,) * (4 - value.ndim) + value.shape)
            args[place] = relax.const(padded, dtype_of(arg))
            return tvm.ir.Call(call.op, args, call.attrs)
    return None
