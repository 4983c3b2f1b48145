"""Follows reshapes, transposes, slices and broadcasts back to the tensor with the elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tunebook._ir.analysis import constant
from tunebook._ir.calls import op_name
from tunebook._ir.flow import Flow, number_of, sizes_of
from tunebook._ir.statements import Expr, as_expr, coordinates, is_equal

#: An axis as the runs that it is merged from, outermost first. A run is a count and a stride.
Runs = tuple[tuple[Any, Any], ...]


@dataclass(frozen=True)
class View:
    """A tensor as ``scale`` times some of the elements of ``base``, by their flat places."""

    base: Any
    axes: tuple[Runs, ...]
    offset: Any = 0
    scale: float = 1.0

    def step(self, axis: int, index: Expr) -> Expr:
        """Return how far an index along one axis lies from the start."""
        return _distance(self.axes[axis], index)

    @property
    def repeats(self) -> int:
        """How many matrices in a row are the same one."""
        count, stride = ([(1, 1)] + [run for axis in self.axes[:-2] for run in axis])[-1]
        return count if isinstance(count, int) and isinstance(stride, int) and not stride else 1

    def start(self, batch: Expr) -> Expr:
        """Return where a matrix starts, given its place among the flattened leading axes."""
        return self.offset + _distance([run for axis in self.axes[:-2] for run in axis], batch)


def _distance(runs: Sequence[tuple[Any, Any]], index: Expr) -> Expr:
    indices = coordinates(as_expr(index), [as_expr(count) for count, _ in runs])
    return sum((i * stride for i, (_, stride) in zip(indices, runs, strict=True)), as_expr(0))


def whole(tensor: Any) -> View:
    sizes = sizes_of(tensor) or []
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    runs = (() if is_equal(n, 1) else ((n, s),) for n, s in zip(sizes, strides, strict=True))
    return View(tensor, tuple(runs))


def view_of(flow: Flow, tensor: Any) -> View:
    call = flow.maker(tensor)
    if call is None or not call.args or sizes_of(call.args[0]) is None:
        return whole(tensor)
    name, sizes = op_name(call), sizes_of(tensor) or []
    if name in ("multiply", "divide"):
        source, factor = call.args
        if name == "multiply" and number_of(source) is not None:
            source, factor = factor, source
        number = number_of(factor)
        if not number or not math.isfinite(number) or source.ty.ndim != tensor.ty.ndim:
            return whole(tensor)
        view = view_of(flow, source)
        return replace(view, scale=view.scale * (number if name == "multiply" else 1 / number))
    if name in ("reshape", "expand_dims", "squeeze"):
        return _reshaped(view_of(flow, call.args[0]), sizes) or whole(tensor)
    if name == "broadcast_to":
        return broadcast(view_of(flow, call.args[0]), sizes)
    if name == "permute_dims" and call.attrs.axes is not None:
        view = view_of(flow, call.args[0])
        return replace(view, axes=tuple(view.axes[int(axis)] for axis in call.attrs.axes))
    if name == "strided_slice":
        return _sliced(view_of(flow, call.args[0]), call, sizes) or whole(tensor)
    return whole(tensor)


def broadcast(view: View, sizes: Sequence[Any]) -> View:
    axes = [*[()] * (len(sizes) - len(view.axes)), *view.axes]
    pairs = zip(axes, sizes, strict=True)
    return replace(
        view, axes=tuple(runs if runs or is_equal(n, 1) else ((n, 0),) for runs, n in pairs)
    )


def _reshaped(view: View, sizes: Sequence[Any]) -> View | None:
    """Share the runs out among new axes, from the last, and cut a run where an axis ends in it."""
    runs, axes = [run for axis in view.axes for run in axis], list[Runs]()
    for size in reversed(sizes):
        own, taken = list[tuple[Any, Any]](), 1
        while not is_equal(taken, size):
            if not runs:
                return None
            count, stride = runs.pop()
            wanted = size // taken if isinstance(size, int) and isinstance(taken, int) else 0
            if wanted > 1 and isinstance(count, int) and count > wanted and count % wanted == 0:
                runs.append((count // wanted, stride * wanted))
                count = wanted
            if own and is_equal(own[0][0] * own[0][1], stride):
                own[0] = (own[0][0] * count, own[0][1])
            else:
                own.insert(0, (count, stride))
            taken = taken * count
        axes.insert(0, tuple(own))
    return None if runs else replace(view, axes=tuple(axes))


def _sliced(view: View, call: Any, sizes: Sequence[Any]) -> View | None:
    axes, begins, _, *steps = ([constant(n) for n in part.fields] for part in call.args[1:])
    for axis, begin, step in zip(axes, begins, steps[0] if steps else [1] * len(axes), strict=True):
        if axis is None or begin is None or step is None or min(begin, step) < 0:
            return None
        if len(view.axes[axis]) != 1:
            return None
        ((_, stride),) = view.axes[axis]
        sliced = list(view.axes)
        sliced[axis] = () if is_equal(sizes[axis], 1) else ((sizes[axis], stride * step),)
        view = replace(view, axes=tuple(sliced), offset=view.offset + begin * stride)
    return view
