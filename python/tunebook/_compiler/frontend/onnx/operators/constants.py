"""Operators that make a tensor from settings and shapes."""

from typing import Any

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.sizes import RefusalError, is_plain
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.files import dtype_of
from tunebook._compiler.frontend.onnx.node import Node, converts

_LITERALS = {
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


@converts("Constant")
def constant(node: Node, *, value: Any = None, sparse_value: Any = None) -> Any:
    for name, dtype in _LITERALS.items():
        if (literal := node.attribute(name)) is not None:
            return node.graph.constant(literal, dtype)
    return value or sparse_value


@converts("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    graph = shape.graph
    filler = arrays.reshape(value, []) if value else graph.constant(0, "float32")
    return arrays.broadcast_to(filler, graph.read_sizes(shape))


@converts("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return x.graph.known(x.shape[start:end])


@converts("Size")
def size_of(x: Tensor) -> Tensor:
    return x.graph.known(x.graph.sizes.product(x.shape))


def _as_integer(x: Tensor) -> Tensor | None:
    """Return a scalar as int64, if it is sure to be a whole number."""
    if not x.is_float:
        return x.astype("int64")
    if x.is_constant:
        return x.astype("int64") if float(x.array).is_integer() else None
    whole = x.astype("int64")
    return whole if whole.known is not None and is_plain(whole.known.item()) else None


@converts("Range")
def steps(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = (arrays.reshape(x, []) for x in (start, limit, delta))
    if delta.is_constant and not delta.array:
        raise RefusalError("its step is zero")
    first, last, step = map(_as_integer, (start, limit, delta))
    if first and last and step:
        safe_step = step if step.is_constant else step.equals(0).where(1, step)
        count = -(first - last).apply("floor_divide", safe_step)
    else:
        count = ((limit - start).astype("float64") / delta.astype("float64")).apply("ceil")
    (size,) = start.graph.read_sizes(count.astype("int64").apply("maximum", 0))
    values = arrays.arange(start.graph, size, start.dtype)
    values = values if delta.is_constant and delta.array == 1 else values * delta
    return values if start.is_constant and not start.array else values + start


def _diagonals(x: Tensor) -> Tensor:
    """Return how far above the main diagonal each entry of the last two axes lies."""
    rows, columns = (arrays.arange(x.graph, size) for size in x.shape[-2:])
    return columns - arrays.unsqueeze(rows, 1)


@converts("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    return _diagonals(x).equals(k).astype(dtype_of(dtype) if dtype else x.dtype)


@converts("Trilu")
def triangle(x: Tensor, k: Tensor | None, *, upper: int = 1) -> Tensor:
    offset = arrays.reshape(k, []) if k else 0
    return (_diagonals(x) >= offset if upper else _diagonals(x) <= offset).where(x, 0)


@converts("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    (count,) = depth.graph.read_sizes(depth)
    chosen = arrays.unsqueeze(arrays.from_front(indices.astype("int64"), count), axis)
    places = arrays.along(arrays.arange(depth.graph, count), axis, chosen.rank)
    return chosen.equals(places).where(arrays.pick(values, 0, 1), arrays.pick(values, 0, 0))
