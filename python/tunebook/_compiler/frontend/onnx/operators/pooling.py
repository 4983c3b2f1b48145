"""Pools."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.checks import require
from tunebook._compiler.frontend.builder.kernels import reduction_axis
from tunebook._compiler.frontend.builder.sizes import RefusalError, Size, is_fixed
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, converts
from tunebook._compiler.frontend.onnx.operators.indexing import scatter
from tunebook._compiler.frontend.onnx.operators.window import Window, relax_padding
from tunebook._ir.statements import as_expr

Pads = Sequence[tuple[Size, Size]]


def _rounded_up(x: Tensor, window: Window, pads: Pads) -> Pads:
    """Return pads with room for a last, partial window, unless it would start in the padding."""
    sizes, wider = x.graph.sizes, []
    for axis, (before, after) in enumerate(pads):
        length, span, stride = x.shape[2 + axis], window.spans[axis], window.strides[axis]
        last = (length + before + after - span + stride - 1) // stride
        last = sizes.smaller(last, (length + before - 1) // stride)
        # A fixed pad serves every length, as long as it makes the same number of windows.
        fixed = min(after + stride - 1, span - 1) if is_fixed(after) else None
        needed = sizes.larger(last * stride + span - length - before, after)
        is_valid = not is_fixed(length) and fixed is not None and fixed >= after
        wider.append((before, fixed if is_valid else needed))
    return wider


def _pool(kind: str, x: Tensor, window: Window, pads: Pads, count_pads: bool = False) -> Tensor:
    rank = x.rank - 2
    if rank > 3:
        raise RefusalError("it has more than three spatial axes")
    for count in window.counts(x, pads):
        if not x.graph.sizes.proves(count > 0):  # ONNX Runtime may pool what there is
            require(x.graph.known(count) > 0, "an input is too small for the window of a pool")
    if not is_fixed(*relax_padding(pads)):
        x, pads = arrays.pad(x, pads, arrays.limits(x.dtype)[0] if kind == "max" else 0), []
    operator = getattr(relax.op.nn, f"{kind}_pool{rank}d")
    settings = window.kernel, window.strides, relax_padding(pads or [(0, 0)] * rank)
    return x.graph.emit(operator(x.expr, *settings, window.dilations, False, count_pads))


@converts("MaxPool")
def max_pool(
    node: Node, x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0
) -> tuple[Tensor, Tensor | None]:
    window = Window.of(node)
    pads = _rounded_up(x, window, window.pads_for(x)) if ceil_mode else window.pads_for(x)
    y = _pool("max", x, window, pads)
    return y, _places_of(y, x, window, pads, bool(storage_order)) if node.wants(1) else None


def _places_of(y: Tensor, x: Tensor, window: Window, pads: Pads, by_columns: bool) -> Tensor:
    """Return where in the flat input each maximum first occurs."""
    sizes, lengths = x.graph.sizes, x.shape[2:]
    taps = [reduction_axis(size, f"k{axis}") for axis, size in enumerate(window.kernel)]
    strides = [sizes.product(lengths[axis + 1 :]) for axis in range(len(lengths))]

    def element(*at: Any) -> Any:
        source = [
            place * window.strides[axis] + tap.var * window.dilations[axis] - pads[axis][0]
            for axis, (place, tap) in enumerate(zip(at[2:], taps, strict=True))
        ]
        inside = [tirx.all(i >= 0, i < n) for i, n in zip(source, lengths, strict=True)]
        value = x[*at[:2], *source]
        is_it = tirx.if_then_else(tirx.all(*inside), (value == y[at]) | tirx.isnan(value), False)
        flat = sum(i * stride for i, stride in zip(source, strides, strict=True))
        return te.min(tirx.Select(is_it, flat, as_expr(sizes.product(lengths) - 1)), taps)

    places = x.graph.compute(y.shape, element, "pool_places")
    if by_columns:
        parts = [
            places.apply("floor_divide", stride).apply("floor_mod", n)
            * sizes.product(lengths[:axis])
            for axis, (stride, n) in enumerate(zip(strides, lengths, strict=True))
        ]
        places = sum(parts[1:], parts[0])
    planes = arrays.arange(x.graph, sizes.product(x.shape[:2])) * sizes.product(lengths)
    return places + arrays.reshape(planes, [*x.shape[:2], *[1] * len(lengths)])


@converts("AveragePool")
def average_pool(
    node: Node, x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0
) -> Tensor:
    graph, window = x.graph, Window.of(node)
    stated = window.pads_for(x)
    pads = _rounded_up(x, window, stated) if ceil_mode else stated
    is_plain = is_fixed(*relax_padding(pads)) and pads == stated and max(window.dilations) == 1
    if is_plain:
        return _pool("avg", x, window, pads, bool(count_include_pad))
    y = _pool("avg", x, window, pads, count_pads=True)
    for axis, (before, after) in enumerate(stated):
        # Each sum was divided by the whole window, and not by the entries that count.
        size, length = window.kernel[axis], x.shape[2 + axis]
        starts = arrays.unsqueeze(arrays.arange(graph, y.shape[2 + axis]), 1) * window.strides[axis]
        places = starts + arrays.arange(graph, size) * window.dilations[axis] - before
        low, high = (-before, length + after) if count_include_pad else (0, length)
        counts = arrays.reduce("sum", ((places >= low) & (places < high)).astype(x.dtype), [1])
        y = y * arrays.along(size / counts.apply("maximum", 1), 2 + axis, x.rank)
    return y


@converts("LpPool")
def lp_pool(node: Node, x: Tensor, *, ceil_mode: int = 0, p: int = 2) -> Tensor:
    window = Window.of(node)
    pads = _rounded_up(x, window, window.pads_for(x)) if ceil_mode else window.pads_for(x)
    means = _pool("avg", x.apply("abs").apply("power", p), window, pads, count_pads=True)
    return (means * math.prod(window.kernel)).apply("power", 1 / p)


@converts("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return arrays.reduce("mean", x, range(2, x.rank))


@converts("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return arrays.reduce("max", x, range(2, x.rank))


@converts("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    powers = x.apply("abs").apply("power", p)
    return arrays.reduce("sum", powers, range(2, x.rank)).apply("power", 1 / p)


@converts("MaxUnpool")
def max_unpool(node: Node, x: Tensor, places: Tensor, wanted: Tensor | None) -> Tensor:
    graph, window = x.graph, Window.of(node)
    steps = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    lengths = [(n - 1) * stride + size - sum(pads) for n, stride, size, pads in steps]
    shape = graph.read_sizes(wanted) if wanted else [*x.shape[:2], *lengths]
    places = graph.require_shape(places, x.shape)
    zeros = arrays.full(graph, [graph.sizes.product(shape)], 0, x.dtype)
    return arrays.reshape(scatter(zeros, x, lambda *at: (places[at],)), shape)
