"""Resize and Upsample. Each axis is resized on its own, from a table of places and weights."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from tvm import relax

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.sizes import RefusalError, Size, is_same
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, choose, converts, one_of

# More taps than this are summed in a loop, and not written out.
_MOST_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class _Axis:
    """One axis, before and after. The tensors are float32 scalars, as in ONNX Runtime."""

    before: Tensor
    after: Tensor
    scale: Tensor
    start: Tensor
    end: Tensor


def _half_pixel(x: Tensor, axis: _Axis) -> Tensor:
    return (x + 0.5) / axis.scale - 0.5


def _crop(x: Tensor, axis: _Axis) -> Tensor:
    last = axis.before - 1
    spread = axis.start * last + x * (axis.end - axis.start) * last / (axis.after - 1)
    return (axis.after > 1).where(spread, (axis.start + axis.end) * last * 0.5)


#: Where in the input a place of the output lies.
_SOURCES: dict[str, Callable[[Tensor, _Axis], Tensor]] = {
    "align_corners": lambda x, a: x * (a.before - 1) / (a.after - 1).apply("maximum", 1),
    "asymmetric": lambda x, a: x / a.scale,
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda x, a: (
        a.before / 2 * (1 - a.after / (a.scale * a.before)) + _half_pixel(x, a)
    ),
    "pytorch_half_pixel": lambda x, a: (a.after > 1).where(_half_pixel(x, a), 0),
    "tf_crop_and_resize": _crop,
    "tf_half_pixel_for_nn": lambda x, a: (x + 0.5) / a.scale,
}
_ROUNDINGS: dict[str, Callable[[Tensor, _Axis], Tensor]] = {
    "ceil": lambda x, _: x.apply("ceil"),
    "floor": lambda x, _: x.apply("floor"),
    "round_prefer_ceil": lambda x, _: (x + 0.5).apply("floor"),
    "round_prefer_floor": lambda x, _: (x - 0.5).apply("ceil"),
    "before opset 11": lambda x, a: (a.scale < 1).where(x.apply("ceil"), x.apply("floor")),
}


def linear_weight(distance: Tensor) -> Tensor:
    return (1 - distance.apply("abs")).apply("maximum", 0)


def cubic_weight(distance: Tensor, a: float = -0.75) -> Tensor:
    d = distance.apply("abs")
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return (d <= 1).where(near, (d < 2).where(far, 0))


def _scaled_size(size: Size, scale: Tensor) -> Size:
    graph = scale.graph
    if scale.is_constant and (ratio := Fraction(float(scale.array))).denominator <= 64:
        return graph.size(size * ratio.numerator // ratio.denominator)
    return graph.read_sizes((graph.known(size).astype("float32") * scale).astype("int64"))[0]


def _is_given(setting: Tensor | None) -> bool:
    return setting is not None and setting.graph.sizes.product(setting.shape) != 0


def _targets(
    before: Sequence[Size], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[tuple[Size, Tensor]]:
    """Return the new size and the scale of each axis."""
    if _is_given(scales) == _is_given(sizes):
        raise RefusalError("it needs either scales or sizes")
    if scales and _is_given(scales):
        scales = scales.graph.require_shape(scales, [len(before)])
        each = [arrays.pick(scales, 0, place) for place in range(len(before))]
        return [(_scaled_size(n, scale), scale) for n, scale in zip(before, each, strict=True)]
    assert sizes is not None
    graph, after = sizes.graph, sizes.graph.read_sizes(sizes)
    old, new = ([graph.known(n).astype("float32") for n in side] for side in (before, after))
    each = [
        graph.constant(1, "float32") if is_same(before[place], size) else new[place] / old[place]
        for place, size in enumerate(after)
    ]
    options = {"stretch": None, "not_larger": "minimum", "not_smaller": "maximum"}
    if (pick := choose("keep_aspect_ratio_policy", policy, options)) is None:
        return list(zip(after, each, strict=True))
    scale = functools.reduce(functools.partial(graph.apply, pick), each)
    return [(graph.read_sizes((n * scale + 0.5).astype("int64"))[0], scale) for n in old]


def _blended(x: Tensor, tables: Mapping[int, tuple[Tensor, Tensor]]) -> Tensor:
    """Return weighted sums of entries. Each axis has places and weights, a row for each result."""
    first = min(tables, default=0)
    # The last axis needs gathers, so it goes first, while the other axes are still short.
    grows = len(tables) > 1 and x.graph.sizes.proves(
        tables[first][0].shape[0] >= 3 * x.shape[first]
    )
    if grows or math.prod(places.shape[1] for places, _ in tables.values()) > _MOST_UNROLLED_TAPS:
        for axis, (places, weights) in sorted(tables.items(), reverse=grows):
            if places.shape[1] <= _MOST_UNROLLED_TAPS:
                x = _blended(x, {axis: (places, weights)})
                continue
            spread = arrays.reshape(weights, [*weights.shape, *[1] * (x.rank - 1 - axis)])
            x = arrays.reduce("sum", arrays.take(x, places, axis) * spread, [axis + 1], keep=False)
        return x

    def element(at: Sequence[Any], axes: Sequence[int]) -> Any:
        if not axes:
            return x[tuple(at)]
        (places, weights), row = tables[axes[0]], at[axes[0]]
        terms = [
            weights[row, tap] * element(arrays.replaced(at, axes[0], places[row, tap]), axes[1:])
            for tap in range(places.shape[1])
        ]
        return sum(terms[1:], terms[0])

    shape = [tables[axis][0].shape[0] if axis in tables else n for axis, n in enumerate(x.shape)]
    return x.graph.compute(shape, lambda *at: element(at, list(tables)), "resize") if tables else x


def _taps(
    node: Node, x: Tensor, axis: int, source: Tensor, scale: Tensor, mode: str
) -> tuple[Tensor, Tensor]:
    graph, length = x.graph, x.shape[axis]
    cubic = functools.partial(cubic_weight, a=node.attribute("cubic_coeff_a", -0.75))
    radius, weigh = (2, cubic) if mode == "cubic" else (1, linear_weight)
    # Against aliasing, the filter is widened by as much as the image shrinks.
    narrowing = min(float(scale.array), 1) if node.attribute("antialias") else 1
    reach = math.ceil(radius / narrowing)
    offsets = graph.constant(np.arange(1 - reach, reach + 1), "float32")
    source = arrays.unsqueeze(source, 1)
    places = source.apply("floor") + offsets
    weights, places = weigh((places - source) * narrowing), places.astype("int64")
    if node.attribute("exclude_outside"):
        weights = ((places >= 0) & (places < length)).where(weights, 0)
    if node.attribute("exclude_outside") or narrowing < 1:
        weights = weights / arrays.reduce("sum", weights, [1])
    return places.clip(0, length - 1), weights.astype(x.dtype)


def _enlarged(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Repeat the pixels of images a whole number of times."""
    settings = {"method": "nearest_neighbor", "coordinate_transformation_mode": "asymmetric"}
    return x.graph.emit(relax.op.image.resize2d(x.expr, shape, rounding_method="floor", **settings))


def _is_repetition(places: Tensor, length: Size) -> bool:
    if not places.is_constant or not isinstance(length, int) or places.shape[0] % length:
        return False
    return bool(np.array_equal(places.array, np.arange(length).repeat(places.shape[0] // length)))


@converts("Resize", "Upsample")
def resize(
    node: Node,
    x: Tensor,
    *settings: Tensor | None,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    graph, dtype = x.graph, x.dtype
    roi, scales, sizes = (*settings, None, None, None)[:3]
    if node.opset < 11:
        listed = node.attribute("scales")
        roi, scales = None, graph.constant(listed, "float32") if listed else roi
        coordinate_transformation_mode, nearest_mode = "asymmetric", "before opset 11"
    for name in ("antialias", "cubic_coeff_a", "exclude_outside"):
        node.attribute(name)  # read by the interpolation, where there is one
    locate = choose("coordinate_transformation_mode", coordinate_transformation_mode, _SOURCES)
    to_whole = choose("nearest_mode", nearest_mode, _ROUNDINGS)
    is_nearest = one_of("mode", mode, "nearest", "linear", "bilinear", "cubic") == "nearest"
    is_cropped = locate is _crop and _is_given(roi)
    axes = [x.axis(axis) for axis in axes or range(x.rank)]
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    ends = roi if roi and is_cropped else graph.constant([0] * len(axes) + [1] * len(axes))

    y = x if is_nearest or x.is_float else x.astype("float32")
    # ONNX Runtime rounds whole numbers only with a filter. A plain blend is cut towards zero,
    # and for 8-bit images with channels last it finds its places to a 1024th of a pixel.
    is_cut = y is not x and mode != "cubic" and not node.attribute("antialias")
    resized = {a for a, (n, _) in zip(axes, targets, strict=True) if not is_same(n, x.shape[a])}
    is_fixed_point = is_cut and dtype.endswith("int8") and x.rank == 4 and 1 in resized
    nearest, tables, outside = {}, {}, []
    for place, (axis, (size, scale)) in enumerate(zip(axes, targets, strict=True)):
        length = x.shape[axis]
        start, end = (arrays.pick(ends, 0, place + n).astype("float32") for n in (0, len(axes)))
        is_whole = ends.is_constant and (start.array.item(), end.array.item()) == (0, 1)
        if is_whole and scale.is_constant and scale.array == 1:
            continue
        before, after = (graph.known(n).astype("float32") for n in (length, size))
        geometry = _Axis(before, after, scale, start, end)
        source = locate(arrays.arange(graph, size, "float32"), geometry)
        if is_cropped:
            outside.append(arrays.along((source < 0) | (source > before - 1), axis, x.rank))
        if is_fixed_point:
            source = (source * 1024).apply("floor") / 1024
        if is_nearest:
            nearest[axis] = to_whole(source, geometry).astype("int64").clip(0, length - 1)
        else:
            tables[axis] = _taps(node, y, axis, source, scale, mode)
    y = _blended(y, tables)

    is_image = x.rank == 4 and nearest.keys() == {2, 3} and x.is_float
    if is_image and all(_is_repetition(places, x.shape[axis]) for axis, places in nearest.items()):
        y = _enlarged(y, [nearest[2].shape[0], nearest[3].shape[0]])
    else:
        for axis, places in nearest.items():
            y = arrays.take(y, places, axis)
    for is_outside in outside:
        y = is_outside.where(extrapolation_value, y)
    if y.dtype == dtype:
        return y
    return (y if is_cut else y.apply("round")).clip(*arrays.limits(dtype)).astype(dtype)
