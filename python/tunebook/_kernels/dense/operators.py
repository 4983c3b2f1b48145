"""The formulas of matmuls and convolutions whose weights are packed, in whatever format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from tunebook._ir.calls import Array, dtype_of, is_weights, op_name, shape_of
from tunebook._ir.statements import Expr, as_expr
from tunebook._kernels.formats.packing import Packed
from tunebook._kernels.sketch import divisors

#: For each convolution, the layouts of data, weights and result in which it can be packed.
LAYOUTS = {
    "nn.conv1d": ("NWC", "OIW", "NWC"),
    "nn.conv2d": ("NHWC", "OIHW", "NHWC"),
    "nn.conv3d": ("NDHWC", "OIDHW", "NDHWC"),
}


@dataclass(frozen=True)
class Window:
    """How a convolution slides over an image with channels last."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dilation: Sequence[int]
    #: The widths before each spatial axis, and then those after.
    padding: Sequence[int]
    #: The sizes of the result, without its channels.
    pixels: Sequence[Any]

    @staticmethod
    def of(call: Any, weights: Array) -> "Window | None":
        """Return None for a convolution in other layouts."""
        attrs = call.attrs
        layouts = str(attrs.data_layout), str(attrs.kernel_layout), str(attrs.out_layout)
        if layouts != LAYOUTS[op_name(call)]:
            return None
        strides, dilation, padding = (
            [int(n) for n in values] for values in (attrs.strides, attrs.dilation, attrs.padding)
        )
        pixels = list(call.ty.shape.values)[:-1]
        return Window(list(weights.shape[2:]), strides, dilation, padding, pixels)

    def taps(self) -> list[Any]:
        names = ("rz", "ry", "rx")[-len(self.sizes) :]
        return [
            te.reduce_axis((0, as_expr(n)), name) for n, name in zip(self.sizes, names, strict=True)
        ]

    def source(self, pixel: Sequence[Expr], taps: Sequence[Expr]) -> list[Expr]:
        """Return the pixel of the padded image that a tap reads for a pixel of the result."""
        steps = zip(pixel[1:], self.strides, taps, self.dilation, strict=True)
        return [pixel[0], *(place * stride + tap * gap for place, stride, tap, gap in steps)]


def is_packable(call: Any) -> bool:
    return (
        op_name(call) in ("matmul", *LAYOUTS)
        and is_weights(call.args[1])
        and dtype_of(call.args[0]) == dtype_of(call) == "float32"
        and bool(shape_of(call.args[0]))
        and shape_of(call) is not None
    )


def is_dense_matmul(call: Any) -> bool:
    if op_name(call) != "matmul" or not is_packable(call):
        return False
    data, weights = (shape_of(arg) or [] for arg in call.args)
    is_one_matrix = 2 <= len(weights) <= max(len(data), 2) and set(weights[:-2]) <= {1}
    return is_one_matrix and data[-1] == weights[-2]


def _depth(packed: Packed, name: str) -> tuple[list[Any], Expr]:
    """Return the axes that run over input channels, and the channel that they stand for."""
    axes = [
        te.reduce_axis((0, as_expr(n)), name + "i" * place) for place, n in enumerate(packed.steps)
    ]
    channel = axes[0]
    for axis, size in zip(axes[1:], packed.steps[1:], strict=True):
        channel = channel * size + axis
    return axes, channel


def _summed(
    shape: Sequence[Any],
    data: Callable[[Sequence[Expr], Expr], Expr],
    axes: list[Any],
    packed: Packed,
    tensors: Sequence[te.Tensor],
    name: str,
) -> te.Tensor:
    lanes = packed.lanes

    def element(*at: Any) -> Any:
        weight = packed.weight(tensors, at[-1] // lanes, axes, at[-1] % lanes)
        return te.sum(data(at[:-1], at[-1]).astype(str(weight.ty.dtype)) * weight, axes)

    columns = as_expr(-(-packed.channels // lanes) * lanes)
    sums = te.compute((*shape, columns), element, name, attrs=dict(packed.notes))
    if packed.channels % lanes == 0:
        return sums
    # Drop the channels that only filled the last block.
    return te.compute((*shape, packed.channels), lambda *index: sums[index], "cropped")


def matmul(data: te.Tensor, packed: Packed, tensors: Sequence[te.Tensor]) -> te.Tensor:
    axes, channel = _depth(packed, "k")
    rows = list(data.shape)[:-1]
    return _summed(rows, lambda row, _: data[(*row, channel)], axes, packed, tensors, "matmul")


def convolution(
    image: te.Tensor,
    window: Window,
    groups: tuple[int, int],
    packed: Packed,
    tensors: Sequence[te.Tensor],
) -> te.Tensor:
    """The image is padded already. ``groups`` are their number, and the input channels of each."""
    taps, (axes, within), (count, depth) = window.taps(), _depth(packed, "rc"), groups

    def data(pixel: Sequence[Expr], output: Expr) -> Expr:
        channel = within if count == 1 else output // (packed.channels // count) * depth + within
        return image[(*window.source(pixel, taps), channel)]

    return _summed(window.pixels, data, [*taps, *axes], packed, tensors, "convolution")


def depthwise(image: te.Tensor, window: Window, filters: te.Tensor) -> te.Tensor:
    """The image is padded already, and the filters have their channels last."""
    taps = window.taps()

    def element(*at: Any) -> Any:
        pixel = window.source(at[:-1], taps)
        return te.sum(image[(*pixel, at[-1])] * filters[(*taps, at[-1])], taps)

    return te.compute((*window.pixels, filters.shape[-1]), element, "convolution")


def is_depthwise(weights: Array, groups: int) -> bool:
    return bool(weights.shape[1] == 1 and groups == len(weights))


def widened_groups(weights: Array, groups: int, lanes: int) -> tuple[Array, int]:
    """Join groups, with zeros between them, until no vector of filters spans two."""
    filters, depth, *window = weights.shape
    each = filters // groups
    joined = next(n for n in divisors(groups) if n == groups or n * each % lanes == 0)
    if joined == 1:
        return weights, groups
    wide = np.zeros((groups // joined, joined, each, joined, depth, *window), weights.dtype)
    parts = weights.reshape(groups // joined, joined, each, depth, *window)
    for place in range(joined):
        wide[:, place, :, place] = parts[:, place]
    return wide.reshape(filters, joined * depth, *window), groups // joined
