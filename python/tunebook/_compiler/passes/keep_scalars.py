"""Passes some scalar constants to a float operator as tensors.

TVM writes a scalar constant into the operator's formula and simplifies that at once. It would take
``x * 0`` and ``0 / x`` for zero even where they are NaN, and refuse ``x / 0``. And layers that
differ only in such a scale, as those of a quantised model do, would each have their own kernel.
"""

from collections import defaultdict
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.target import Target

from tunebook._ir.calls import calls, dtype_of, op_name, rewrite
from tunebook._ir.flow import number_of

# A model's formulas have few constants. With more for one form of call, they are its weights.
_MOST_WRITTEN = 8


def keep_scalars(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    values = defaultdict[Any, set[float]](set)
    for call in calls(mod):
        if numbers := _numbers(call):
            values[_form(call)].update(numbers.values())
    varied = {form for form, own in values.items() if len(own) > _MOST_WRITTEN}
    if not varied and not any(0 in own for own in values.values()):
        return mod

    def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
        kept = [p for p, number in _numbers(call).items() if number == 0 or _form(call) in varied]
        if not kept:
            return None
        operands = enumerate(call.args)
        return tvm.ir.Call(call.op, [builder.emit(x) if p in kept else x for p, x in operands])

    return rewrite(mod, rule)


def _numbers(call: Any) -> dict[int, float]:
    """Return the scalar constants of a float multiplication or division, by their places."""
    if op_name(call) not in ("multiply", "divide") or "float" not in (dtype_of(call) or ""):
        return {}
    found = {place: number_of(x) for place, x in enumerate(call.args) if x.ty.ndim == 0}
    return {place: number for place, number in found.items() if number is not None}


def _form(call: Any) -> Any:
    return tvm_ffi.StructuralKey([call.op, call.ty])
