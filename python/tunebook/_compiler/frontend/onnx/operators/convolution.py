"""Convolutions, plain and transposed."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import relax, te, tirx

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.checks import require
from tunebook._compiler.frontend.builder.kernels import reduction_axis
from tunebook._compiler.frontend.builder.sizes import RefusalError, Size, is_fixed, is_same
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, converts, integers
from tunebook._compiler.frontend.onnx.operators.window import Window, relax_padding
from tunebook._ir.statements import scalar


def convolve(x: Tensor, weights: Tensor, window: Window, groups: int) -> Tensor:
    graph, rank, pads = x.graph, x.rank - 2, window.pads_for(x)
    if rank > 3 or weights.fixed(0, "the number of filters") % groups:
        raise RefusalError("it has over three spatial axes, or filters that no group takes")
    x = graph.require_shape(x, arrays.replaced(x.shape, 1, weights.shape[1] * groups))
    for length, count in zip(x.shape[2:], window.counts(x, pads), strict=True):
        if not is_same(length, count) and not graph.sizes.proves(count >= 1):
            require(graph.known(count) >= 1, "a convolution's input is smaller than its window")
    if not is_fixed(*relax_padding(pads)) or min(relax_padding(pads)) < 0:
        x, pads = arrays.pad(x, pads), [(0, 0)] * rank
    operator = getattr(relax.op.nn, f"conv{rank}d")
    settings = window.strides, relax_padding(pads), window.dilations, groups
    return graph.emit(operator(x.expr, weights.expr, *settings))


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y + arrays.along(bias, 1, y.rank) if bias else y


@converts("Conv")
def conv(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None, *, group: int = 1) -> Tensor:
    return with_bias(convolve(x, weights, Window.of(node, weights.shape[2:]), group), bias)


def _phase_filters(weights: Tensor, window: Window, groups: int) -> Tensor:
    """Return ordinary filters for each phase: each place of an output modulo the strides."""
    inputs, outputs = weights.shape[0] // groups, weights.shape[1]
    rank = len(window.kernel)
    for axis, (dilation, span) in enumerate(zip(window.dilations, window.spans, strict=True), 2):
        spaced = arrays.move_axis(arrays.unsqueeze(weights, axis + 1), axis + 1, -1)
        spaced = arrays.move_axis(arrays.pad(spaced, [(0, dilation - 1)]), -1, axis + 1)
        spaced = arrays.reshape(spaced, arrays.replaced(weights.shape, axis, -1))
        weights = arrays.strided(spaced, axis, 0, span)
    steps = list(zip(window.spans, window.strides, strict=True))
    taps = [-(-span // stride) for span, stride in steps]
    weights = arrays.pad(weights, [(0, -span % stride) for span, stride in steps])
    apart = [size for pair in zip(taps, window.strides, strict=True) for size in pair]
    weights = arrays.reshape(weights, [groups, inputs, outputs, *apart])
    tap_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    for axis in tap_axes:
        weights = arrays.flip(weights, axis)
    weights = arrays.transpose(weights, [0, *phase_axes, 2, 1, *tap_axes])
    return arrays.reshape(weights, [-1, inputs, *taps])


@converts("ConvTranspose")
def conv_transpose(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Tensor:
    """One plain convolution gives all phases, which are then interleaved."""
    graph, window, rank = x.graph, Window.of(node, weights.shape[2:]), x.rank - 2
    filters = _phase_filters(weights, window, group)
    pads, crops = [], []
    for axis, (length, stride) in enumerate(zip(x.shape[2:], window.strides, strict=True)):
        whole = (length - 1) * stride + window.spans[axis] + (output_padding or [0] * rank)[axis]
        before, after = window.pads[axis]
        if output_shape or window.auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else length * stride
            excess = graph.sizes.simplify(whole - wanted)
            before = window.halves(graph.sizes.larger(excess, 0))[0]
            after = excess - before
        size, taps = graph.sizes.simplify(whole - before - after), filters.shape[2 + axis]
        first, end = before // stride, (before + size + stride - 1) // stride
        pads.append((taps - 1 - first, graph.sizes.simplify(end - length)))
        crops.append((before - first * stride, size))
    plain = Window(filters.shape[2:], [1] * rank, [1] * rank, pads, "NOTSET")
    phases = convolve(x, filters, plain, group)

    each, count = weights.shape[1], math.prod(window.strides)

    def element(image: Any, channel: Any, *at: Any) -> Any:
        phase, places = 0, []
        for place, (start, _), stride in zip(at, crops, window.strides, strict=True):
            phase = phase * stride + (place + start) % stride
            places.append((place + start) // stride)
        own = (
            phase * each + channel
            if group == 1
            else (channel // each * count + phase) * each + channel % each
        )
        return phases[image, own, *places]

    shape = [x.shape[0], group * each, *(size for _, size in crops)]
    return with_bias(graph.compute(shape, element, "interleave"), bias)


@converts("Col2Im")
def columns_to_image(node: Node, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    graph, window = x.graph, Window.of(node, integers(block))
    blocks = graph.sizes.product(window.kernel)
    shape: list[Size] = [x.shape[0], x.shape[1] // blocks, *graph.read_sizes(image)]
    counts = window.counts(Tensor(graph, shape, x.dtype), window.pads)
    columns = arrays.reshape(x, [*shape[:2], *window.kernel, *counts])
    taps = [reduction_axis(size, f"k{axis}") for axis, size in enumerate(window.kernel)]

    def element(batch: Any, channel: Any, *at: Any) -> Any:
        places, tests = [], []
        for axis, (place, tap) in enumerate(zip(at, taps, strict=True)):
            start = place + window.pads[axis][0] - tap.var * window.dilations[axis]
            places.append(start // window.strides[axis])
            tests += [start % window.strides[axis] == 0, start >= 0, places[-1] < counts[axis]]
        value = columns[batch, channel, *(tap.var for tap in taps), *places]
        return te.sum(tirx.if_then_else(tirx.all(*tests), value, scalar(0, x.dtype)), taps)

    return graph.compute(shape, element, "col2im")
