"""Element-wise operators on known tensors: with NumPy, or on expressions of sizes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tunebook._compiler.frontend.builder.sizes import RefusalError, Sizes
from tunebook._ir.calls import Array
from tunebook._ir.statements import scalar

# Shapes are short. A longer tensor of expressions is better computed by a kernel.
_MOST_EXPRESSIONS = 64
# Any product of open dimensions could overflow in theory, though no tensor is that large. So shape
# arithmetic is followed if it fits at these sizes. ``Graph.known`` has each call test an int32.
_MODEST_SIZES = {"int32": 2**5, "int64": 2**12}


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    if not b.all():
        raise RefusalError("it divides a whole number by zero")
    return (a - np.fmod(a, b)) // b  # towards zero


#: Each of Relax's operators that can be folded, on arrays and on expressions.
_FORMS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "add": (np.add, operator.add),
    "subtract": (np.subtract, operator.sub),
    "multiply": (np.multiply, operator.mul),
    "divide": (_divide, tirx.div),
    "floor_divide": (np.floor_divide, tirx.floordiv),
    "floor_mod": (np.mod, tirx.floormod),
    "mod": (np.fmod, tirx.truncmod),
    "minimum": (np.minimum, tirx.min),
    "maximum": (np.maximum, tirx.max),
    "negative": (np.negative, operator.neg),
    "abs": (np.abs, tirx.abs),
    "floor": (np.floor, tirx.floor),
    "ceil": (np.ceil, tirx.ceil),
    "sqrt": (np.sqrt, tirx.sqrt),
    "equal": (np.equal, tirx.EQ),
    "less": (np.less, operator.lt),
    "less_equal": (np.less_equal, operator.le),
    "greater": (np.greater, operator.gt),
    "greater_equal": (np.greater_equal, operator.ge),
    "logical_and": (np.logical_and, tirx.And),
    "logical_or": (np.logical_or, tirx.Or),
    "logical_not": (np.logical_not, tirx.Not),
    "where": (np.where, tirx.Select),
}


def fold(sizes: Sizes, name: str, operands: Sequence[Array], dtypes: Sequence[str]) -> Array | None:
    """Return the operator's result on known elements, or None if a kernel must compute it."""
    if name not in _FORMS:
        return None
    on_arrays, on_expressions = _FORMS[name]
    if all(operand.dtype != object for operand in operands):
        with np.errstate(all="ignore"):
            typed = (a.astype(t, copy=False) for a, t in zip(operands, dtypes, strict=True))
            return np.asarray(on_arrays(*typed))
    if np.broadcast(*operands).size > _MOST_EXPRESSIONS:
        return None
    result = map_expressions(sizes, on_expressions, operands, dtypes)
    return result if fits(sizes, result, dtypes[-1]) else None


def fits(sizes: Sizes, elements: Array, dtype: str) -> bool:
    """Tell whether expressions are sure not to wrap around, which only a kernel can follow."""
    if np.dtype(dtype).kind not in "iu":
        return True
    # TVM's bounds stop at the ends of int64, so a value that reaches one may lie beyond it.
    low, high = max(np.iinfo(dtype).min, 2 - 2**63), min(np.iinfo(dtype).max, 2**63 - 2)
    expressions = (e for e in elements.flat if isinstance(e, tvm.ir.Expr))
    numbers = (e for e in elements.flat if isinstance(e, int))

    def is_inside(expression: Any) -> bool:
        least, most = sizes.bounds(expression)
        if (least < low or most > high) and dtype in _MODEST_SIZES:
            least, most = sizes.bounds_within(expression, _MODEST_SIZES[dtype])
        return bool(low <= least and most <= high)

    return all(map(is_inside, expressions)) and all(
        np.iinfo(dtype).min <= n <= np.iinfo(dtype).max for n in numbers
    )


def map_expressions(
    sizes: Sizes, function: Callable[..., Any], operands: Sequence[Array], dtypes: Sequence[str]
) -> Array:
    spread = np.broadcast_arrays(*operands)
    result = np.empty(spread[0].shape, object)
    for index in np.ndindex(result.shape):
        elements = (scalar(a[index], _of_sizes(t)) for a, t in zip(spread, dtypes, strict=True))
        value = sizes.simplify(function(*elements))
        result[index] = value.value if isinstance(value, tirx.FloatImm) else value
    return result


def cast_expression(value: Any, dtype: str) -> Any:
    """Convert an expression of sizes. One that went through another type comes back intact."""
    if dtype == "bool":
        return tirx.NE(value, scalar(0, str(value.ty.dtype)))
    if isinstance(value, tirx.Cast) and str(value.value.ty.dtype) == "int64":
        value = value.value
    return value.astype(_of_sizes(dtype))


def _of_sizes(dtype: str) -> str:
    """TVM cannot simplify across casts, so whole numbers stay int64 for as long as they fit."""
    return "int64" if np.dtype(dtype).kind in "iu" else dtype
