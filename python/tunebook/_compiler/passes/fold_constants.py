"""Folds the common operators on constants with NumPy.

TVM's own folding compiles a kernel for each, which takes many seconds for a model's batch norms.
It still runs afterwards, on whatever is left.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from tunebook._ir.calls import (
    Array,
    array_of,
    calls,
    dtype_of,
    op_name,
    rewrite,
    shape_of,
)
from tunebook._kernels.formats.quantized import quantized_weights

_FOLDED_TYPES = ("float32", "int32", "int64", "bool")
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "sqrt": np.sqrt,
    "isnan": np.isnan,
    "where": np.where,
}


def fold_constants(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    known: dict[Any, Any] = {}
    widen = functools.cache(lambda halves: relax.const(np.asarray(array_of(halves), "float32")))

    def rule(_: relax.BlockBuilder, var: Any, call: Any) -> Any:
        args = [known.get(arg, arg) if isinstance(arg, relax.Var) else arg for arg in call.args]
        if (weights := quantized_weights(mod, call)) is not None:
            known[var] = relax.const(np.ascontiguousarray(weights.floats()))
            return known[var]
        if _widens_halves(call, args):
            known[var] = widen(args[0])
            return known[var]
        value = _evaluate(call, args)
        if value is None:
            return None
        known[var] = relax.const(np.asarray(value, order="C"), dtype_of(call))
        return known[var]

    return rewrite(mod, rule)


def fold_the_rest(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    """Run TVM's folding, unless it has nothing to do. It lowers every operator to find that out."""

    def is_constant(operand: Any) -> bool:
        if isinstance(operand, relax.Tuple):
            return all(map(is_constant, operand.fields))
        return not isinstance(operand, tvm.ir.Var | relax.ExternFunc)

    def is_foldable(call: Any) -> bool:
        is_known = op_name(call) != "null_value" and all(map(is_constant, call.args))
        return is_known and not relax.analysis.tir_vars_in_type(call.ty)

    has_work = any(map(is_foldable, calls(mod)))
    return relax.transform.FoldConstant()(mod) if has_work else mod


def _widens_halves(call: Any, args: list[Any]) -> bool:
    if op_name(call) != "astype" or not isinstance(args[0], tvm.ir.GenericConst):
        return False
    return (dtype_of(args[0]), dtype_of(call)) == ("float16", "float32")


def _evaluate(call: Any, args: list[Any]) -> Array | None:
    name, shape = op_name(call), shape_of(call)
    if shape is None or None in shape or dtype_of(call) not in _FOLDED_TYPES:
        return None
    if name == "shape_to_tensor":
        sizes = [getattr(size, "value", None) for size in args[0].ty.values or [None]]
        return None if None in sizes else np.array(sizes)
    if name in ("reshape", "expand_dims", "squeeze", "permute_dims"):
        value = array_of(args[0])
        if value is None or name != "permute_dims":
            return None if value is None else value.reshape([size or 0 for size in shape])
        return value.transpose(call.attrs.axes and [int(axis) for axis in call.attrs.axes])
    if name not in _ELEMENTWISE or "int" in str(dtype_of(call)):  # TVM divides integers its own way
        return None
    if not all(isinstance(arg, tvm.ir.GenericConst) for arg in args):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_ELEMENTWISE[name](*map(array_of, args)))
