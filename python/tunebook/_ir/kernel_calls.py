"""Adds a kernel to a graph, and says what TVM may fuse with it."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, s_tir, tirx

from tunebook._ir.analysis import find
from tunebook._ir.lowering import HANDWRITTEN

#: Has a kernel fused as if it were element-wise.
ELEMENTWISE = {"tunebook.elementwise": True}
# Values of TVM's OpPatternKind. The first two fuse with the element-wise operators after them.
INJECTIVE = {"op_pattern": 2}
ANCHOR = {"op_pattern": 4}
ALONE = {"op_pattern": 8}


def handwritten(params: Sequence[Any], body: Any) -> tirx.PrimFunc:
    attrs = {**ALONE, "s_tir": True, "tirx.noalias": True, HANDWRITTEN: True}
    return tirx.PrimFunc(list(params), body).with_attrs(attrs)


def call_kernel(
    builder: relax.BlockBuilder,
    func: tirx.PrimFunc,
    operands: Sequence[Any],
    sizes: Sequence[Any],
    name: str,
) -> Any:
    """Return the call of a kernel whose parameters are these operands and then its results.

    Any of ``sizes`` that it uses, and that is no dimension of a parameter, is passed on its own.
    """
    params = list(func.params)
    inputs, outputs = params[: len(operands)], params[len(operands) :]
    used = set(find(func, tvm.ir.Var)) if sizes else set()
    dimensions = {size for param in params for size in param.shape}
    passed = [size for size in dict.fromkeys(sizes) if size in used and size not in dimensions]
    func = tirx.PrimFunc([*inputs, *passed, *outputs], func.body, func.ret_type, func.attrs)
    kernel = builder.add_func(s_tir.renew_defs(func.without_attr("global_symbol")), name)
    types = [relax.TensorType(list(output.shape), str(output.dtype)) for output in outputs]
    return relax.call_tir(kernel, [*operands, *passed], types)
