"""Finds the outputs that a graph joins from several tensors, such as boxes and their scores."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx

from tunebook._comparing import Part, parts
from tunebook._runtime.arguments import Array

_KEEPS_PLACES = re.compile(r"(Abs|Add|Cast|Clip|Div|Exp|Identity|Mul|Neg|Relu|Sigmoid|Sub|Tanh)$")
_MOVES = re.compile(r"(Expand|Flatten|Gather\w*|Kept|Reshape|Slice|Squeeze|Tile|Unsqueeze)$")
_OTHER_JOINS = re.compile(r"(ConcatFromSequence|If|Loop|Scan|Scatter\w*|Where)$")


class Join(NamedTuple):
    """How an output is joined. With no lengths, its parts must be told by their values."""

    #: Counted from the last.
    axis: int = -1
    lengths: tuple[int, ...] = ()

    def parts(self, values: Array) -> list[Part]:
        if values.ndim < -self.axis or values.shape[self.axis] != sum(self.lengths):
            return parts(values)
        places = np.arange(values.size).reshape(values.shape)
        pieces = np.split(places, np.cumsum(self.lengths[:-1]), self.axis)
        return [Part(piece.ravel(), 0.0) for piece in pieces if piece.size]


BY_VALUES = Join()


def joins_of(model: Any, outputs: Sequence[str]) -> list[Join | None]:
    """Return None for each output that is of one piece."""
    graph = model.graph
    makers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {name for name, node in makers.items() if node.op_type == "Constant"}
    # A decoder's Kept is a function too, but only passes its first input on.
    functions = {function.name for function in model.functions} - {"Kept"}
    shapes = cache(lambda: _shapes(model))

    def lengths(node: Any, axis: int) -> Iterator[int]:
        for name in node.input:
            inner, shape = makers.get(name), shapes().get(name, ())
            if inner is not None and inner.op_type == "Concat" and _axis(inner, shape) == axis:
                yield from lengths(inner, axis)
            else:
                yield shape[axis] if len(shape) >= -axis else 0

    def join(name: str) -> Join | None:
        orders, is_moved = list[Any](), False
        while (node := makers.get(name)) is not None and node.op_type != "Concat":
            varying = [operand for operand in node.input if operand and operand not in constants]
            if _OTHER_JOINS.match(node.op_type) or node.op_type in functions:
                return BY_VALUES
            if node.op_type == "Transpose":
                orders += [next((list(a.ints) for a in node.attribute if a.name == "perm"), None)]
            elif _MOVES.match(node.op_type):
                is_moved, varying = True, node.input[:1]
            elif not _KEEPS_PLACES.match(node.op_type) or len(varying) != 1:
                return None
            name = varying[0] if varying else ""
        if node is None:
            return None
        if is_moved or None in orders or not (shape := shapes().get(name)):
            return BY_VALUES
        own = tuple(lengths(node, axis := _axis(node, shape)))
        for order in reversed(orders):
            axis = order.index(axis + len(order)) - len(order)
        return Join(axis, own) if all(own) else BY_VALUES

    return list(map(join, outputs))


def _axis(node: Any, shape: Sequence[int]) -> int:
    axis = int(next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1))
    return axis - len(shape) if axis >= 0 else axis


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """Return the shapes that ONNX can infer, with 0 for a size that it cannot."""
    with contextlib.suppress(onnx.shape_inference.InferenceError, ValueError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    graph = model.graph
    values = *graph.input, *graph.value_info, *graph.output
    shapes = {v.name: tuple(d.dim_value for d in v.type.tensor_type.shape.dim) for v in values}
    return shapes | {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
