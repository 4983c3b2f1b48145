"""Operations that make, rearrange, reduce and multiply tensors."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx

from tunebook._compiler.frontend.builder.caches import POSITIONS, Past
from tunebook._compiler.frontend.builder.kernels import broadcast_load, elementwise
from tunebook._compiler.frontend.builder.sizes import (
    RefusalError,
    ShapeError,
    Size,
    common_size,
    has_value,
    is_fixed,
    is_same,
    spell,
)
from tunebook._compiler.frontend.builder.tensor import Array, Graph, Tensor
from tunebook._ir.statements import as_expr, scalar
from tunebook._kernels.formats.halves import widened

# A constant is spread over at most this many elements. A kernel makes a larger tensor.
_LARGEST_SPREAD = 2**20


def replaced(items: Sequence[Any], place: int, *new: Any) -> tuple[Any, ...]:
    """Return an index or a shape with one entry replaced by any number of others."""
    return (*items[:place], *new, *items[place + 1 :])


def _is_same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(is_same, a, b))


def arange(graph: Graph, count: Size, dtype: str = "int64") -> Tensor:
    if is_fixed(count):
        return graph.constant(np.arange(count), dtype)
    return graph.compute([count], lambda i: i.astype(dtype), "arange")


def full(graph: Graph, shape: Sequence[Size], value: Any, dtype: str) -> Tensor:
    return broadcast_to(graph.constant(value, dtype), shape)


def broadcast_to(x: Tensor, shape: Sequence[Size]) -> Tensor:
    shape = x.graph.broadcast_shape(x.shape, [x.graph.size(size) for size in shape])
    x = x.graph.conform(x, shape)
    if _is_same_shape([1] * (len(shape) - x.rank) + x.shape, shape):
        return reshape(x, shape)
    if x.known is not None and is_fixed(*shape) and math.prod(shape) <= _LARGEST_SPREAD:
        return x.graph.known(np.broadcast_to(x.known, shape), x.dtype)
    if x.rank == 0 or x.known is not None:
        return x.graph.compute(shape, lambda *index: broadcast_load(x, index), "broadcast_to")
    return x.graph.emit(relax.op.broadcast_to(x.expr, [as_expr(size) for size in shape]))


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Give a tensor another shape, in which one size may be -1."""
    graph, sizes = x.graph, list(shape)
    graph.broadcasts.note_equal(x.shape, shape)
    for place, size in enumerate(sizes):
        if has_value(size, -1):
            others = replaced(sizes, place)
            if any(is_fixed(other) and other <= 0 for other in others):
                raise ShapeError(f"the shape {spell(shape)} leaves a size open")
            sizes[place] = graph.sizes.quotient(x.shape, others)
    sizes = [graph.size(size) for size in sizes]
    before, after = graph.sizes.product(x.shape), graph.sizes.product(sizes)
    if is_fixed(before, after) and (before != after or any(is_fixed(n) and n < 0 for n in sizes)):
        raise ShapeError(f"a tensor of {spell(x.shape)} cannot be reshaped to {spell(shape)}")
    if _is_same_shape(x.shape, sizes):
        return x
    if x.known is not None and is_fixed(*sizes):
        return graph.known(x.known.reshape(sizes), x.dtype)
    if not is_same(before, after):
        # TVM would read past the end of a tensor that turns out to be too short.
        x = graph.require_shape(graph.emit(relax.op.reshape(x.expr, [before])), [after])
    return graph.emit(relax.op.reshape(x.expr, [as_expr(size) for size in sizes]))


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    """Insert axes of size 1, at these places of the result."""
    rank = x.rank + len(axes)
    places = sorted({axis % rank for axis in axes if -rank <= axis < rank})
    if len(places) != len(axes):
        raise ShapeError(f"the axes {list(axes)} do not fit a result of rank {rank}")
    if x.known is not None:
        return x.graph.known(np.expand_dims(x.known, places), x.dtype)
    return x.graph.emit(relax.op.expand_dims(x.expr, places)) if places else x


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """Lay a vector along one axis of this rank, so that it broadcasts over the others."""
    return reshape(x, replaced([1] * rank, axis % rank, x.graph.sizes.product(x.shape)))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [x.axis(axis) for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise ShapeError(f"{order} is no order of the axes of {spell(x.shape)}")
    if order == sorted(order):
        return x
    if x.known is not None:
        turned = x.graph.known(x.known.transpose(order), x.dtype)
        turned.quantized = x.quantized and x.quantized.transposed(order)
        return turned
    return x.graph.emit(relax.op.permute_dims(x.expr, order))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(replaced(range(x.rank), x.axis(source)))
    order.insert(x.axis(destination), x.axis(source))
    return transpose(x, order)


def strided(x: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
    """Take ``count`` entries along an axis. All of them must lie inside the tensor."""
    axis, graph = x.axis(axis), x.graph
    count = graph.size(count)
    if has_value(start, 0) and step == 1 and is_same(count, x.shape[axis]):
        return x
    if x.known is not None and is_fixed(start, count):
        window = slice(start, None, step), slice(count)
        known = x.known[(slice(None),) * axis + window[:1]][(slice(None),) * axis + window[1:]]
        return graph.known(known, x.dtype)
    if is_fixed(start, count, x.shape[axis]) and step > 0:
        stop = min(start + count * step, x.shape[axis])
        return graph.emit(relax.op.strided_slice(x.expr, [axis], [start], [stop], [step]))

    def element(*index: Any) -> Any:
        return x[replaced(index, axis, index[axis] * step + start)]

    return graph.compute(replaced(x.shape, axis, count), element, "slice")


def pick(x: Tensor, axis: int, place: Size) -> Tensor:
    """Take one entry along an axis, and drop that axis."""
    return reshape(strided(x, axis, place, 1), replaced(x.shape, x.axis(axis)))


def flip(x: Tensor, axis: int) -> Tensor:
    return strided(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Tensor, axis: int, sizes: Sequence[Size]) -> list[Tensor]:
    starts = [x.graph.sizes.simplify(sum(sizes[:place])) for place in range(len(sizes))]
    return [strided(x, axis, start, size) for start, size in zip(starts, sizes, strict=True)]


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    graph, axis = parts[0].graph, parts[0].axis(axis)
    parts = [part for part in parts if not has_value(part.shape[axis], 0)] or parts[:1]
    if len({(part.rank, part.dtype) for part in parts}) > 1:
        raise ShapeError("the tensors that it joins differ in rank or type")
    if isinstance(past := parts[0], Past) and (axis, len(parts), past.present) == (
        POSITIONS,
        2,
        None,
    ):
        return past.appended(parts[1])
    shape = [common_size(sizes) for sizes in zip(*(p.shape for p in parts), strict=True)]
    parts = [graph.require_shape(p, replaced(shape, axis, p.shape[axis])) for p in parts]
    if len(parts) == 1:
        return parts[0]
    known = [part.known for part in parts if part.known is not None]
    if len(known) < len(parts):
        return graph.emit(relax.op.concat([part.expr for part in parts], axis))
    if len({array.dtype for array in known}) > 1:
        known = [p.array if p.is_constant else k for p, k in zip(parts, known, strict=True)]
    return graph.known(np.concatenate(known, axis), parts[0].dtype)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def pad(x: Tensor, widths: Sequence[tuple[Size, Size]], value: Any = 0) -> Tensor:
    """Add entries before and after each of the last axes. A negative width takes entries away."""
    widths = [(0, 0)] * (x.rank - len(widths)) + list(widths)
    flat = [width for pair in widths for width in pair]
    if all(has_value(width, 0) for width in flat):
        return x
    if is_fixed(*flat) and min(flat) >= 0 and not isinstance(value, Tensor):
        if x.is_constant:
            return x.graph.known(np.pad(x.array, widths, constant_values=value), x.dtype)
        if x.is_float:  # the operator holds its value as a float
            return x.graph.emit(relax.op.nn.pad(x.expr, flat, "constant", float(value)))

    def element(*index: Any) -> Any:
        source = [i - before for i, (before, _) in zip(index, widths, strict=True)]
        inside = [tirx.all(i >= 0, i < size) for i, size in zip(source, x.shape, strict=True)]
        filler = value[(0,) * value.rank] if isinstance(value, Tensor) else scalar(value, x.dtype)
        return tirx.if_then_else(tirx.all(*inside), x[tuple(source)], filler)

    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    return x.graph.compute(shape, element, "pad")


def take(x: Tensor, indices: Tensor, axis: int, counts_from_end: bool = True) -> Tensor:
    """Index one axis with a tensor. A negative index counts from the end, or else is an error."""
    axis, graph = x.axis(axis), x.graph
    size = x.shape[axis]
    if indices.is_constant and is_fixed(size):
        places, lowest = indices.array, -size if counts_from_end else 0
        if (outside := places[(places < lowest) | (places >= size)]).size:
            raise ShapeError(f"it takes entry {outside.flat[-1]} of an axis that has {size}")
        if x.known is not None:
            taken = x.known.take(places.reshape(-1), axis)
            return graph.known(taken.reshape(replaced(x.shape, axis, *places.shape)), x.dtype)
        if places.size == 1:
            entry = strided(x, axis, int(places.flat[0]) % size, 1)
            return reshape(entry, replaced(x.shape, axis, *places.shape))
    indices = from_front(indices, size) if counts_from_end else indices
    if (narrow := _from_narrow_table(x, indices, axis)) is not None:
        return narrow
    return graph.emit(relax.op.take(x.expr, indices.expr, axis))


def take_rows(table: Tensor, positions: Tensor) -> Tensor:
    """Look up rows by positions, which are out of range if they are negative."""
    return take(table, positions, 0, counts_from_end=False)


def _from_narrow_table(x: Tensor, indices: Tensor, axis: int) -> Tensor | None:
    """Widen only the entries that are taken, so that a table stays as small as the model has it."""
    graph, weights = x.graph, x.quantized

    def taken(table: Array) -> Tensor:
        stored = relax.const(np.ascontiguousarray(table))
        return graph.emit(relax.op.take(stored, indices.expr, axis))

    def of_entries(setting: Array) -> Tensor:
        if setting.shape[axis] > 1:
            return taken(setting)
        return graph.constant(setting.reshape(replaced(setting.shape, axis, *[1] * indices.rank)))

    if weights is not None and all(
        n in (1, size) for n, size in zip(weights.block, x.shape, strict=True)
    ):
        centred = taken(weights.values).astype("float32") - of_entries(weights.zero)
        return centred * of_entries(weights.scale)
    if x.known is None or x.stored_dtype not in ("float16", "bfloat16"):
        return None
    if x.stored_dtype == "float16":
        return taken(x.known).astype("float32")
    return elementwise(widened, "widen", taken(x.known.view("uint16")))


def from_front(indices: Tensor, size: Size) -> Tensor:
    if indices.dtype.startswith("uint") or (indices.is_constant and (indices.array >= 0).all()):
        return indices
    return (indices < 0).where(indices + size, indices)


def limits(dtype: str) -> tuple[Any, Any]:
    """Return the lowest and the highest value of a type."""
    if dtype.startswith("float"):
        return -math.inf, math.inf
    return (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def reduce(kind: str, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    """Reduce by ``sum``, ``mean``, ``prod``, ``min`` or ``max``."""
    axes, graph = sorted({x.axis(axis) for axis in axes}), x.graph
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keep or axis not in axes]
    if any(has_value(x.shape[axis], 0) for axis in axes):
        low, high = limits(x.dtype)
        neutral = {"prod": 1, "min": high, "max": low}.get(kind, 0)
        return full(graph, shape, neutral, x.dtype)
    if all(has_value(x.shape[axis], 1) for axis in axes):
        return reshape(x, shape)
    if x.dtype == "bool":
        return reduce(kind, x.astype("uint8"), axes, keep).astype("bool")
    if x.known is not None and not x.is_constant and x.rank == 1 and kind != "mean":
        name = {"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}[kind]
        elements = [pick(x, 0, place) for place in range(x.shape[0])]
        return reshape(functools.reduce(functools.partial(graph.apply, name), elements), shape)
    return graph.emit(getattr(relax.op, kind)(x.expr, axes, keep))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply as NumPy does."""
    graph = a.graph
    if not a.rank or not b.rank or a.dtype != b.dtype:
        raise RefusalError("it needs two tensors of one type, neither of them a scalar")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else []
    depths = a.shape[-1], b.shape[-1 - len(columns)]
    if is_fixed(*depths) and depths[0] != depths[1]:
        raise ShapeError(f"{spell(a.shape)} and {spell(b.shape)} cannot be multiplied")
    batch, depth = graph.broadcast_shape(a.shape[:-2], b.shape[:-2]), common_size(depths)
    if has_value(depth, 0):
        return full(graph, [*batch, *rows, *columns], 0, a.dtype)
    a = graph.require_shape(a, [*a.shape[:-1], depth])
    b = graph.require_shape(b, replaced(b.shape, b.rank - 1 - len(columns), depth))
    a, b = graph.conform(a, [*batch, *rows, depth]), graph.conform(b, [*batch, depth, *columns])
    return graph.emit(relax.op.matmul(a.expr, b.expr))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return x.graph.emit(relax.op.nn.softmax(x.expr, axis))
