"""Gathers and scatters: operators that index one tensor with another."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.checks import require_within
from tunebook._compiler.frontend.builder.kernels import broadcast_load, sequential
from tunebook._compiler.frontend.builder.sizes import ShapeError, Size
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import choose, converts, one_of
from tunebook._ir.calls import op_name
from tunebook._ir.statements import loops, store

_COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "none": lambda _, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": tirx.max,
    "min": tirx.min,
}


def _from_front(place: Any, size: Size) -> Any:
    place = place.astype("int64")
    return tirx.Select(place < 0, place + size, place)


@converts("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return arrays.take(x, indices, axis)


def _element_index(x: Tensor, indices: Tensor, axis: int) -> Callable[..., tuple[Any, ...]]:
    """Return the map from a place in ``indices`` to the place in ``x`` that it stands for."""
    axis, sizes = x.axis(axis), x.graph.sizes
    pairs = arrays.replaced(list(zip(indices.shape, x.shape, strict=False)), axis)
    if indices.rank != x.rank or any(sizes.proves(own > size) for own, size in pairs):
        raise ShapeError("its indices do not fit inside its data")
    # PyTorch's gather and scatter make their users expand the indices, which need not be done.
    call = None if indices.known is not None else x.graph.builder.lookup_binding(indices.expr)
    if isinstance(call, tvm.ir.Call) and op_name(call) == "broadcast_to":
        indices = x.graph.emit(call.args[0])

    def place(*at: Any) -> tuple[Any, ...]:
        return arrays.replaced(at, axis, _from_front(broadcast_load(indices, at), x.shape[axis]))

    return place


@converts("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    source = _element_index(x, indices, axis)
    return x.graph.compute(indices.shape, lambda *at: x[source(*at)], "gather_elements")


def _slice_index(
    x: Tensor, indices: Tensor, batch: int
) -> tuple[list[Size], Callable[..., tuple[Any, ...]]]:
    """Return the shape of the slices that ``indices`` lists, and where in ``x`` each lies."""
    depth, outer = indices.fixed(-1, "the length of an index"), indices.rank - 1

    def place(*at: Any) -> tuple[Any, ...]:
        listed = (_from_front(indices[*at[:outer], n], x.shape[batch + n]) for n in range(depth))
        return (*at[:batch], *listed, *at[outer:])

    return [*indices.shape[:-1], *x.shape[batch + depth :]], place


@converts("GatherND")
def gather_slices(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    x = x.graph.require_shape(x, [*indices.shape[:batch_dims], *x.shape[batch_dims:]])
    shape, source = _slice_index(x, indices, batch_dims)
    return x.graph.compute(shape, lambda *at: x[source(*at)], "gather_nd")


def scatter(
    x: Tensor, updates: Tensor, target: Callable[..., tuple[Any, ...]], reduction: str = "none"
) -> Tensor:
    """Return a copy of ``x`` with each update written, in order, to where ``target`` says."""
    combine = choose("reduction", reduction, _COMBINERS)

    def write(result: Any) -> None:
        with loops(x.shape) as at:
            store(result, at, x[at])
        with loops(updates.shape) as at:
            place = target(*at)
            store(result, place, combine(result[place], updates[at]))

    return sequential(x.graph, [(x.shape, x.dtype)], write, "scatter")[0]


@converts("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    updates = x.graph.require_shape(updates, indices.shape)
    return scatter(x, updates, _element_index(x, indices, axis), reduction)


@converts("ScatterND")
def scatter_slices(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    shape, target = _slice_index(x, indices, 0)
    return scatter(x, x.graph.require_shape(updates, shape), target, reduction)


@converts("TensorScatter")
def update_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None, *, mode: str = "linear", axis: int = -2
) -> Tensor:
    graph, axis = cache.graph, cache.axis(axis)
    is_circular = one_of("mode", mode, "linear", "circular") == "circular"
    update = graph.require_shape(update, arrays.replaced(cache.shape, axis, update.shape[axis]))
    starts = starts and graph.require_shape(starts, cache.shape[:1])
    if starts:
        last = np.iinfo("int64").max if is_circular else cache.shape[axis] - update.shape[axis]
        require_within(starts, 0, last, "an index to write at is out of range")

    def target(*at: Any) -> tuple[Any, ...]:
        place = at[axis] + (starts[at[0]] if starts else 0)
        return arrays.replaced(at, axis, place % cache.shape[axis] if is_circular else place)

    return scatter(cache, update, target)


@converts("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    lengths = x.graph.require_shape(lengths, [x.shape[batch_axis]])
    require_within(lengths, 0, x.shape[time_axis], "a length in sequence_lens is out of range")

    def element(*at: Any) -> Any:
        step, length = at[time_axis], lengths[at[batch_axis]]
        source = tirx.Select(step < length, length - 1 - step, step)
        return x[arrays.replaced(at, time_axis, source)]

    return x.graph.compute(x.shape, element, "reverse_sequence")
