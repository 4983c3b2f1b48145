"""Operators that read an image between its pixels, at places which come from the data."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tvm import tirx

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.checks import require, require_within
from tunebook._compiler.frontend.builder.kernels import each_row, sequential
from tunebook._compiler.frontend.builder.sizes import LARGEST, Size
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, choose, converts, one_of
from tunebook._compiler.frontend.onnx.operators.convolution import with_bias
from tunebook._compiler.frontend.onnx.operators.resize import cubic_weight, linear_weight
from tunebook._compiler.frontend.onnx.operators.window import Window
from tunebook._compiler.passes.check_indices import with_safe_indices
from tunebook._ir.statements import Variable, held, loop, loops, scalar, store, when

_OFFSETS = {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}
# A place this many pixels out is beyond any image, and still fits an integer.
_FAR = 2**40
_MANY_CHANNELS = 8


def _taps(
    source: Tensor, length: Size, mode: str, border: str, aligned: bool
) -> list[tuple[Tensor, Tensor]]:
    """Return the places along one axis that a sample is made from, each with its weight."""
    source = source.apply("isnan").where(-_FAR, source.clip(-_FAR, _FAR))
    base, taps = source.apply("round" if mode == "nearest" else "floor"), []
    fraction = (base if mode == "nearest" else source) - base
    for offset in _OFFSETS[mode]:
        place, distance = base.astype("int64") + offset, fraction - offset
        weight = cubic_weight(distance) if mode == "cubic" else linear_weight(distance)
        if border == "zeros":
            weight = ((place >= 0) & (place < length)).where(weight, 0)
        elif border == "reflection":
            period = source.graph.sizes.larger(2 * (length - aligned), 1)
            place = place.apply("floor_mod", period)
            place = place.apply("minimum", period - (not aligned) - place)
        taps.append((place.clip(0, length - 1), weight))
    return taps


def _sampled(x: Tensor, sources: Sequence[Tensor], *how: Any) -> Tensor:
    """Sample images at places, given as one tensor of batch by points for each spatial axis."""
    axes = [_taps(source, n, *how) for source, n in zip(sources, x.shape[2:], strict=True)]
    # With channels last, a sample's places and weights serve a whole vector of neighbouring values.
    is_last = x.graph.sizes.proves(x.shape[1] >= _MANY_CHANNELS)
    pixels = arrays.move_axis(x, 1, -1) if is_last else x

    def element(image: Any, channel: Any, *point: Any) -> Any:
        def blend(places: list[Any]) -> Any:
            if len(places) == len(axes):
                return pixels[image, *places, channel] if is_last else x[image, channel, *places]
            terms = [
                weight[image, *point] * blend([*places, place[image, *point]])
                for place, weight in axes[len(places)]
            ]
            return sum(terms[1:], terms[0])

        return blend([])

    (batch, channels), points = x.shape[:2], sources[0].shape[1:]
    if not is_last:
        return x.graph.compute([batch, channels, *points], element, "sample")
    shape = [batch, *points, channels]
    samples = x.graph.compute(shape, lambda n, *at: element(n, at[-1], *at[:-1]), "sample")
    # As one list, the points are enough for a transpose in whole vectors.
    listed = arrays.reshape(samples, [batch, x.graph.sizes.product(points), channels])
    return arrays.reshape(arrays.move_axis(listed, -1, 1), [batch, channels, *points])


@converts("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = one_of("mode", mode.removeprefix("bi"), *_OFFSETS)
    border = one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    grid = x.graph.require_shape(grid, [x.shape[0], *grid.shape[1:-1], x.rank - 2])
    dtype, sources = x.dtype if x.is_float else grid.dtype, []
    for axis, length in enumerate(x.shape[2:]):
        shifted = arrays.pick(grid, -1, x.rank - 3 - axis).astype(dtype) + 1
        # As in ONNX Runtime, a coordinate that is not finite stands for the image's first edge.
        shifted = shifted.apply("isfinite").where(shifted, 0)
        size = x.graph.known(length).astype(dtype)
        sources.append(shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2)
    return _sampled(x.astype(dtype), sources, mode, border, bool(align_corners)).astype(x.dtype)


@converts("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    graph, rank = theta.graph, theta.fixed(1, "the number of spatial axes")
    lengths = graph.read_sizes(size)[2:]

    def column(place: int) -> Tensor:
        return arrays.reshape(arrays.pick(theta, 2, place), [theta.shape[0], *[1] * rank, rank])

    grid = column(rank)
    for axis, length in enumerate(lengths):
        count = graph.known(length).astype(theta.dtype)
        steps = arrays.arange(graph, length, theta.dtype)
        line = (
            2 * steps / (count - 1).apply("maximum", 1)
            if align_corners
            else (2 * steps + 1) / count
        )
        grid = grid + arrays.along(line - 1, 1 + axis, rank + 2) * column(rank - 1 - axis)
    return grid


@converts("DeformConv")
def deformable_conv(
    node: Node,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *,
    group: int = 1,
    offset_group: int = 1,
) -> Tensor:
    graph, window, rank = x.graph, Window.of(node, weights.shape[2:]), x.rank - 2
    batch, channels, *lengths = x.shape
    counts, planes = window.counts(x, window.pads_for(x)), batch * offset_group
    offsets = arrays.reshape(offsets, [planes, *window.kernel, rank, *counts])
    sources = []
    for axis in range(rank):
        taps = arrays.arange(graph, window.kernel[axis], x.dtype) * window.dilations[axis]
        starts = arrays.arange(graph, counts[axis], x.dtype) * window.strides[axis]
        regular = arrays.along(taps, axis, 2 * rank) + arrays.along(starts, rank + axis, 2 * rank)
        sources.append(arrays.pick(offsets, 1 + rank, axis) + (regular - window.pads[axis][0]))
    images = arrays.reshape(x, [planes, channels // offset_group, *lengths])
    columns = _sampled(images, sources, "linear", "zeros", False)
    if mask:
        columns = columns * arrays.reshape(mask, [planes, 1, *window.kernel, *counts])
    depth = weights.shape[1] * math.prod(window.kernel)
    columns = arrays.reshape(columns, [batch, group, depth, graph.sizes.product(counts)])
    y = arrays.matmul(arrays.reshape(weights, [group, -1, depth]), columns)
    return with_bias(arrays.reshape(y, [batch, weights.shape[0], *counts]), bias)


@converts("RoiAlign")
def roi_align(
    node: Node,
    x: Tensor,
    regions: Tensor,
    images: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    name = "coordinate_transformation_mode"
    shift = choose(name, node.attribute(name, default), {"half_pixel": 0.5, "output_half_pixel": 0})
    is_mean, cells = one_of("mode", mode, "avg", "max") == "avg", (output_height, output_width)
    count, dtype = regions.shape[0], x.dtype
    regions = x.graph.require_shape(regions, [count, 4]) * spatial_scale - shift
    images = x.graph.require_shape(images, [count])
    require_within(images, 0, x.shape[0] - 1, "a region's batch index is out of range")
    require(regions.apply("isfinite"), "a region has a coordinate that is not finite")
    starts, ends = arrays.split(arrays.flip(arrays.reshape(regions, [count, 2, 2]), 2), 1, [1, 1])
    extents = ends - starts if shift else (ends - starts).apply("maximum", 1)
    bins = extents / x.graph.constant(cells, dtype)
    samples = arrays.full(x.graph, bins.shape, sampling_ratio, "int64")
    if not sampling_ratio:
        # This kernel may run before the check, and must end all the same.
        samples = bins.apply("isfinite").where(bins.apply("ceil"), 0).clip(0, LARGEST)
        samples = samples.astype("int64")

    def neighbours(source: Any, length: Size) -> list[tuple[Any, Any]]:
        last = scalar(length - 1, "int64")
        source = Variable(tirx.min(tirx.max(source, scalar(0, dtype)), last.astype(dtype)), dtype)
        low = source.value.astype("int64")
        share = source.value - low.astype(dtype)
        return [(low, 1 - share), (tirx.min(low + 1, last), share)]

    # With channels last, a sample's places and weights serve a whole run of neighbouring values.
    pixels, channels = arrays.move_axis(x, 1, -1), x.shape[1]

    def add_sample(result: Any, at: tuple[Any, ...], sources: list[Any], is_first: Any) -> None:
        def add(value: Callable[[Any], Any]) -> None:
            with loop(channels) as channel:
                old, new = result[*at, channel], Variable(value(channel), dtype).value
                best = tirx.Select(is_first, new, tirx.max(old, new))
                store(result, (*at, channel), old + new if is_mean else best)

        pairs = list(zip(sources, x.shape[2:], strict=True))
        is_inside = tirx.all(*(tirx.all(s >= -1, s <= scalar(n, dtype)) for s, n in pairs))
        with when(is_inside):
            # This kernel may run before the check of the batch indices.
            last = scalar(x.shape[0] - 1, "int64")
            image = held(tirx.max(tirx.min(images[at[0]].astype("int64"), last), 0))
            corners = [
                (held(i), held(j), Variable(a * b, dtype).value)
                for (i, a), (j, b) in itertools.product(*(neighbours(*pair) for pair in pairs))
            ]
            combine = operator.add if is_mean else tirx.max
            add(lambda c: reduce(combine, (w * pixels[image, i, j, c] for i, j, w in corners)))
        with when(tirx.Not(is_inside)):
            add(lambda _: 0)

    def write(result: Any) -> None:
        with each_row(x.graph, [count, *cells], channels) as (region, *cell):
            at, grid = (region, *cell), [samples[region, 0, axis] for axis in (0, 1)]
            with loop(channels) as channel:
                store(result, (*at, channel), 0)
            with loops(grid) as steps:
                shares = (
                    place.astype(dtype) + (step.astype(dtype) + 0.5) / size.astype(dtype)
                    for place, step, size in zip(cell, steps, grid, strict=True)
                )
                sources = [
                    starts[region, 0, axis] + bins[region, 0, axis] * share
                    for axis, share in enumerate(shares)
                ]
                add_sample(result, at, sources, steps[0] + steps[1] == 0)
            divisor = Variable(tirx.max(grid[0] * grid[1], scalar(1, "int64")), dtype).value
            with loop(channels if is_mean else 0) as channel:
                store(result, (*at, channel), result[*at, channel] / divisor)

    shape = [count, *cells, channels]
    (pooled,) = sequential(x.graph, [(shape, dtype)], write, "roi_align", with_safe_indices)
    return arrays.move_axis(pooled, -1, 1)
