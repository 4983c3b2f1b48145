"""Reductions, running sums and the softmax family."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.kernels import sequential
from tunebook._compiler.frontend.builder.sizes import LARGEST, ShapeError, has_value
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, converts, integers
from tunebook._ir.statements import Variable, loop, loops, store

Reducer = Callable[[Tensor, Sequence[int], bool], Tensor]


def _in_floats(reducer: Reducer) -> Reducer:
    def reduce(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
        return reducer(x if x.is_float else x.astype("float64"), axes, keep).astype(x.dtype)

    return reduce


def _log_sum_exp(x: Tensor, axes: Sequence[int], keep: bool) -> Tensor:
    largest = arrays.reduce("max", x, axes)
    shift = largest.apply("isfinite").where(largest, 0)
    total = arrays.reduce("sum", (x - shift).apply("exp"), axes, keep)
    return total.apply("log") + arrays.reshape(shift, total.shape)


def norm(p: int, x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    """Return the L1 or the L2 norm."""
    return _sum(x.apply("abs"), axes, keep) if p == 1 else _sum(x * x, axes, keep).apply("sqrt")


_sum = partial(arrays.reduce, "sum")
_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": partial(norm, 1),
    "ReduceL2": _in_floats(partial(norm, 2)),
    "ReduceLogSum": _in_floats(lambda x, *how: _sum(x, *how).apply("log")),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
    "ReduceMax": partial(arrays.reduce, "max"),
    "ReduceMean": _in_floats(partial(arrays.reduce, "mean")),
    "ReduceMin": partial(arrays.reduce, "min"),
    "ReduceProd": partial(arrays.reduce, "prod"),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, *how: _sum(x * x, *how),
}


@converts(*_REDUCERS)
def reduce(
    node: Node,
    x: Tensor,
    given: Tensor | None,
    *,
    axes: Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    listed = integers(given or axes) or ([] if noop_with_empty_axes else range(x.rank))
    return _REDUCERS[node.operator](x, listed, bool(keepdims))


def place_of(kind: str, x: Tensor, axis: int, keep: bool = True) -> Tensor:
    """Return the first place of the ``max`` or the ``min``. A NaN is both, as in NumPy."""
    length = x.shape[x.axis(axis)]
    if has_value(length, 0):
        raise ShapeError("it looks for an entry of an empty axis")
    # TVM's own operator gives -1 where all entries are the type's extreme, and has no vectors.
    is_it = x.equals(arrays.reduce(kind, x, [axis]))
    is_it = is_it | x.apply("isnan") if x.is_float else is_it
    dtype = "int32" if x.graph.sizes.bounds(length)[1] <= LARGEST else "int64"
    places = arrays.along(arrays.arange(x.graph, length, dtype), axis, x.rank)
    found = is_it.where(places, arrays.limits(dtype)[1])
    return arrays.reduce("min", found, [axis], keep).astype("int64")


@converts("ArgMax", "ArgMin")
def extreme_place(
    node: Node, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    searched = arrays.flip(x, axis) if select_last_index else x
    place = place_of(node.operator.removeprefix("Arg").lower(), searched, axis, bool(keepdims))
    return (x.shape[axis] - 1) - place if select_last_index else place


def running(
    x: Tensor, axis: int, is_product: bool = False, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """Return the running sum or product along an axis."""
    axis, combine = x.axis(axis), operator.mul if is_product else operator.add
    length = x.shape[axis]

    def write(result: Any) -> None:
        with loops(arrays.replaced(x.shape, axis)) as outer:
            total = Variable(int(is_product), x.dtype)
            with loop(length) as step:
                at = (*outer[:axis], length - 1 - step if reverse else step, *outer[axis:])
                if exclusive:
                    store(result, at, total.value)
                total.set(combine(total.value, x[at]))
                if not exclusive:
                    store(result, at, total.value)

    return sequential(x.graph, [(x.shape, x.dtype)], write, "running")[0]


@converts("CumSum", "CumProd")
def cumulative(
    node: Node, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    is_product = node.operator == "CumProd"
    return running(x, int(axis.array.item()), is_product, bool(exclusive), bool(reverse))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - arrays.reduce("max", x, [axis])
    return shifted - arrays.reduce("sum", shifted.apply("exp"), [axis]).apply("log")


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = arrays.along(arrays.arange(x.graph, x.shape[axis]), axis, x.rank)
    return places.equals(place_of("max", x, axis)).astype(x.dtype)


_SOFTMAXES = {"Softmax": arrays.softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}


def over_axis(
    function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int, opset: int
) -> Tensor:
    """Apply one of the softmaxes. Before opset 13 they take all axes from ``axis`` on as one."""
    axis = x.axis(axis)
    if opset >= 13 or axis == x.rank - 1:
        return function(x, axis)
    merged = arrays.reshape(x, [*x.shape[:axis], x.graph.sizes.product(x.shape[axis:])])
    return arrays.reshape(function(merged, axis), x.shape)


@converts(*_SOFTMAXES)
def softmax(node: Node, x: Tensor) -> Tensor:
    axis = node.attribute("axis", -1 if node.opset >= 13 else 1)
    return over_axis(_SOFTMAXES[node.operator], x, axis, node.opset)
