"""Decides whether TVM plans a model's memory for the top of its ranges.

With such a plan, TVM's own allocator does not grow with the number of different sizes. But it takes
the whole plan in every call, which for a wide range may be terabytes.
"""

import math

import tvm
from tvm import relax

from tunebook._ir.flow import USUAL_RANGES, shape_at

_HIGHEST = "tir_var_upper_bound"
# A gigabyte of float32.
_MOST_PLANNED_ELEMENTS = 2**28


def with_modest_plan(mod: tvm.IRModule) -> tvm.IRModule:
    """Have each tensor allocated at its size in the call, if one can be very large."""
    if "main" not in mod or _HIGHEST not in mod["main"].attrs:
        return mod
    main = mod["main"]
    highest = {str(name): int(size) for name, size in main.attrs[_HIGHEST].items()}
    values = (binding.var for block in main.body.blocks for binding in block.bindings)
    tensors = (value for value in values if isinstance(value.ty, relax.TensorType))
    shapes = (shape_at(tensor, highest) or () for tensor in tensors)
    if USUAL_RANGES not in main.attrs and all(
        math.prod(s) <= _MOST_PLANNED_ELEMENTS for s in shapes
    ):
        return mod
    mod = mod.clone()
    mod["main"] = main.without_attr(_HIGHEST)
    return mod
