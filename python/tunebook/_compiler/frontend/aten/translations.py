"""Translates to ONNX the operators that the exporter mistranslates, and that are not decomposed.

A function takes the operator's arguments, with ONNX's values for tensors. By then the tensors of an
element-wise operator have been cast to its type.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from torch.onnx._internal.exporter import _core

from tunebook._compiler.frontend.onnx.node import OURS

aten = torch.ops.aten
Value = Any
Translation = Callable[..., Any]

_C_FUNCTIONS = "atan2", "atanh", "copysign", "erfc", "expm1", "hypot", "log10", "log1p", "log2"
_SHIFTS = {
    "LEFT": (aten.bitwise_left_shift, aten.__lshift__),
    "RIGHT": (aten.bitwise_right_shift, aten.__rshift__),
}
#: The place of the indices among the arguments of each operator that takes no negative one.
_INDICES = {
    aten.bincount.default: 0,
    aten.embedding.default: 1,
    **dict.fromkeys((aten.gather.default, aten.index_select.default), 2),
    **dict.fromkeys((aten.scatter.src, aten.scatter.value, aten.scatter_add.default), 2),
    aten.scatter_reduce.two: 2,
}
#: The exporter rounds the numbers among these operators' arguments to float32.
_TAKE_NUMBERS = (
    *(aten.scalar_tensor.default, aten.full_like.default, aten.new_full.default, aten.fill.Scalar),
    *(aten.masked_fill.Scalar, aten.clamp.default, aten.clamp_min.default, aten.clamp_max.default),
)


def translations(theirs: Callable[[Any], Translation]) -> dict[Any, Translation]:
    """``theirs`` gives the exporter's translation of an operator."""
    table: dict[Any, Translation] = {
        aten._assert_async.msg: _assert,
        aten._assert_scalar.default: _assert,
        aten.div.Tensor_mode: _truncated_quotient,
        aten.div.Scalar_mode: _truncated_quotient,
        aten.reshape.default: theirs(aten.view.default),  # for which a size of 0 means 0
        aten.full.default: functools.partial(_full, theirs(aten.full.default)),
        torch.ops.prims.iota.default: _iota,
        operator.floordiv: _floored_quotient,
        operator.truediv: lambda a, b: op.Div(_double(a), _double(b)),
        torch.sym_float: _double,
        narrowed: lambda number: op.Cast(number, to=ir.DataType.FLOAT),
    }
    for name in _C_FUNCTIONS:
        for overload in _overloads(getattr(aten, name)):
            table[overload] = functools.partial(_c_function, name)
    for direction, packets in _SHIFTS.items():
        for overload in _overloads(*packets):
            table[overload] = functools.partial(_shift, direction)
    for each, place in _INDICES.items():
        table[each] = functools.partial(_without_negative_indices, theirs(each), place)
    for each in (aten.index.Tensor, aten.index_put.default):
        table[each] = functools.partial(_without_masks, theirs(each))
    for each in (aten.amax.default, aten.amin.default):
        table[each] = functools.partial(_over_given_axes, theirs(each))
    for each in (aten._unique.default, aten._unique2.default, aten.unique_dim.default):
        table[each] = functools.partial(_without_nan, theirs(each))
    for each in _TAKE_NUMBERS:
        table[each] = functools.partial(_with_exact_numbers, theirs(each))
    for each, name in ((aten.argmax.default, "ArgMax"), (aten.argmin.default, "ArgMin")):
        table[each] = functools.partial(_extreme_place, name)
    for each, name in ((aten.max.dim, "ArgMax"), (aten.min.dim, "ArgMin")):
        table[each] = functools.partial(_extreme_and_place, theirs(each), name)
    names = "add", "sub", "mul", "pow", "eq", "ne", "lt", "le", "gt", "ge"
    for each in (*(getattr(operator, name) for name in names), torch.sym_max, torch.sym_min):
        table[each] = functools.partial(_python_arithmetic, theirs(each))
    return table


def _overloads(*packets: Any) -> list[Any]:
    names = "default", "Tensor", "Scalar", "Tensor_Scalar", "Scalar_Tensor"
    return [getattr(each, name) for each in packets for name in names if name in each.overloads()]


def _ours(name: str, *inputs: Value, **attributes: Any) -> Value:
    node = ir.node(name, inputs, attributes, domain=OURS, version=1)
    _core.current_tracer.nodes.append(node)
    return node.outputs[0]


def _constant(number: Any, dtype: Any) -> Value:
    return op.Constant(value=ir.tensor(number, dtype=dtype))


def _tensors(*operands: Any) -> list[Value]:
    """Give the numbers among the operands the type of the tensors."""
    dtype = next(x.dtype for x in operands if isinstance(x, ir.Value))
    return [x if isinstance(x, ir.Value) else _constant(x, dtype) for x in operands]


def _assert(condition: Any, message: str) -> Value:
    return _ours("Assert", op.Cast(condition, to=ir.DataType.BOOL), message=message)


def _c_function(name: str, *operands: Any) -> Value:
    return _ours("MathFunction", *_tensors(*operands), function=name)


def _shift(direction: str, x: Any, count: Any) -> Value:
    return _ours("BitShift", *_tensors(x, count), direction=direction)


def _truncated_quotient(a: Any, b: Any, rounding_mode: str) -> Value:
    """Every other mode, and every division of floats, has been decomposed."""
    return op.Div(*_tensors(a, b))


def _iota(length: Any, *, start: int, step: int, dtype: int, **_: Any) -> Value:
    return op.Cast(op.Add(op.Mul(op.Range(0, length, 1), step), start), to=dtype)


def _without_negative_indices(theirs: Translation, place: int, *given: Any, **named: Any) -> Any:
    """ONNX counts a negative index from the end. Put it out of range instead."""
    indices = given[place]
    zero, beyond = (_constant(n, indices.dtype) for n in (0, min(indices.dtype.max, 2**31 - 1)))
    safe = op.Where(op.Less(indices, zero), beyond, indices)
    safe.shape, safe.dtype = indices.shape, indices.dtype
    return theirs(*given[:place], safe, *given[place + 1 :], **named)


def _without_masks(theirs: Translation, x: Value, indices: list[Any], *rest: Any) -> Any:
    """The exporter takes all the indices for masks if one is, so give a mask's places instead."""
    places = []
    for index in indices:
        if index is None or index.dtype not in (ir.DataType.BOOL, ir.DataType.UINT8):
            places.append(index if index is None else _long(index, index.shape))
            continue
        found = op.NonZero(index)
        rows = (op.Gather(found, axis, axis=0) for axis in range(len(index.shape)))
        places += [_long(row, ir.Shape([f"{index.name}_count"])) for row in rows]
    return theirs(x, places, *rest)


def _long(indices: Value, shape: Any) -> Value:
    cast = op.Cast(indices, to=ir.DataType.INT64)
    cast.shape, cast.dtype = shape, ir.DataType.INT64
    return cast


def _without_nan(theirs: Translation, x: Value, *given: Any, **named: Any) -> Any:
    """PyTorch takes every NaN for a value of its own, and ONNX does not."""
    if x.dtype.is_floating_point():
        _assert(op.Not(op.IsNaN(x)), "unique cannot take NaN")
    return theirs(x, *given, **named)


def _over_given_axes(theirs: Translation, x: Value, dim: Any = (), keepdim: bool = False) -> Any:
    return theirs(x, _constant(list(dim), ir.DataType.INT64), keepdim)


def _with_exact_numbers(theirs: Translation, *given: Any, **named: Any) -> Any:
    return theirs(*(_double(x) if isinstance(x, float) else x for x in given), **named)


def _full(theirs: Translation, size: Any, value: Any, **named: Any) -> Any:
    if named.get("dtype", -1) == -1:
        return theirs(size, value, **named)
    return _with_exact_numbers(theirs, size, value, **named)


def _extreme_place(name: str, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """For PyTorch, the first NaN is both the largest and the smallest entry."""
    rank, is_float = len(x.shape), x.dtype.is_floating_point()
    if dim is None or rank == 0:
        flat = op.Reshape(x, [-1])
        flat.shape, flat.dtype = ir.Shape([None]), x.dtype
        shape = _constant([1] * rank * keepdim, ir.DataType.INT64)
        return op.Reshape(_extreme_place(name, flat, 0), shape)
    place = getattr(op, name)(x, axis=dim, keepdims=keepdim)
    if not is_float:
        return place
    marks = op.Cast(op.IsNaN(x), to=ir.DataType.FLOAT)
    has_nan = op.Cast(op.ReduceMax(marks, [dim], keepdims=keepdim), to=ir.DataType.BOOL)
    return op.Where(has_nan, op.ArgMax(marks, axis=dim, keepdims=keepdim), place)


def _extreme_and_place(theirs: Translation, name: str, *given: Any, **named: Any) -> Any:
    return theirs(*given, **named)[0], _extreme_place(name, *given, **named)


# Python's arithmetic on sizes, in which a float has 64 bits


def narrowed(number: float) -> float:
    """Stands in a graph where an operator takes such a float, which the exporter has as float32."""
    return number


def _double(number: Any) -> Value:
    if isinstance(number, ir.Value):
        return op.Cast(number, to=ir.DataType.DOUBLE)
    return _constant(number, ir.DataType.DOUBLE)


def _is_float(number: Any) -> bool:
    if isinstance(number, ir.Value):
        return bool(number.dtype and number.dtype.is_floating_point())
    return isinstance(number, float)


def _python_arithmetic(theirs: Translation, a: Any, b: Any) -> Any:
    if not (_is_float(a) or _is_float(b)):
        return theirs(a, b)
    a, b = _double(a), _double(b)
    a.dtype = b.dtype = ir.DataType.DOUBLE
    return theirs(a, b)


def _floored_quotient(a: Any, b: Any) -> Value:
    if _is_float(a) or _is_float(b):
        return op.Floor(op.Div(_double(a), _double(b)))
    return _ours("FloorDiv", *_tensors(a, b))
