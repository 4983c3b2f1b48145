"""Chooses how each 3x3 convolution is computed, and emits the kernels of Winograd's method."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, te
from tvm.target import Target

from tunebook._ir.analysis import find
from tunebook._ir.calls import Array, op_name, rewrite, values_of
from tunebook._ir.flow import Flow, sizes_of
from tunebook._ir.kernel_calls import ALONE, ANCHOR, INJECTIVE, call_kernel
from tunebook._kernels import layers
from tunebook._kernels.choices import Site, ask, site_at, stored_number
from tunebook._kernels.dense import narrow
from tunebook._kernels.dense.operators import Window, is_depthwise, is_packable, widened_groups
from tunebook._kernels.formats.halves import narrowest
from tunebook._kernels.formats.table import FLOAT32, Format, gain, named
from tunebook._kernels.kind import as_note
from tunebook._kernels.layers import Layer, Surroundings
from tunebook._kernels.operands import as_it_is, operand_of
from tunebook._kernels.rounding.rounding import emit_rounded
from tunebook._kernels.rounding.stages import TOLERANCE, rounded
from tunebook._kernels.winograd.planes import Planes
from tunebook._kernels.winograd.stages import KIND, POINTS, Steps, packed_weights
from tunebook._tvm.processor import cpu_of

# The rough cost of transforming a value, in multiply-adds, measured on whole models.
_TRANSFORM_IN_ONE_KERNEL, _TRANSFORM_IN_CACHE, _TRANSFORM_THROUGH_MEMORY = 16, 24, 72
# One kernel works on about this many patches on each core, however few the image has.
_PATCHES_IN_JOB = 15
_DIRECT = "direct"
#: By its stored name, each way's size of tile, and whether its steps are one kernel.
_WAYS = {
    f"winograd {tile} in {kernels}": (tile, kernels == "one kernel")
    for tile in POINTS
    for kernels in ("three kernels", "one kernel")
}


def by_winograd(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    around = Surroundings(mod, Flow(mod), cpu_of(target))

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        convolution = _Convolution.of(around, var, call)
        return (
            convolution.emit(builder, FLOAT32, convolution.direct_cost()) if convolution else None
        )

    return rewrite(mod, rule)


def layer(around: Surroundings, var: Any, call: Any) -> Layer | None:
    """In 16 bits the method still pays. In 8, its transforms would magnify the error too much."""
    convolution, dense = _Convolution.of(around, var, call), narrow.Dense.of(around, call)
    direct, int16 = dense.layer() if dense else None, named(layers.INT16, around.cpu)
    if convolution is None or direct is None or int16 is None:
        return None
    costs = dict(direct.costs)
    for name, format in ((layers.FLOAT32, FLOAT32), (layers.INT16, int16)):
        options, default = convolution.options(format, costs[name])
        costs[name] = options[default]

    def emit(builder: Any, name: str) -> Any:
        if name == layers.INT16 and np.isfinite(convolution.weights).all():
            replacement = convolution.emit(builder, int16, direct.costs[name])
            if replacement is not None:
                return replacement
        return direct.emit(builder, name)

    return replace(direct, costs=costs, emit=emit)


class _Convolution:
    """A convolution with channels last whose window ends in 3x3, and that the method suits."""

    def __init__(
        self, around: Surroundings, var: Any, call: Any, weights: Array, site: Site, planes: Planes
    ) -> None:
        self._around, self._cpu, self._var, self._call = around, around.cpu, var, call
        self.weights, self._site, self._planes, self._depth = weights, site, planes, planes.depth
        self._filters = -(-len(weights) // planes.lanes) * planes.lanes

    @classmethod
    def of(cls, around: Surroundings, var: Any, call: Any) -> "_Convolution | None":
        if op_name(call) not in ("nn.conv2d", "nn.conv3d") or not is_packable(call):
            return None
        weights, groups = values_of(call.args[1]), int(call.attrs.groups)
        window, lanes = (
            Window.of(call, weights),
            around.cpu.block_lanes(-(-len(weights) // 16) * 16),
        )
        if window is None or is_depthwise(weights, groups):
            return None
        form = [[*own[-2:]] for own in (window.sizes, window.strides, window.dilation)]
        sizes = sizes_of(call.args[0]) or []
        if form != [[3, 3], [1, 1], [1, 1]] or not all(isinstance(n, int) for n in sizes[1:-3]):
            return None
        weights, groups = widened_groups(weights, groups, lanes)
        (filters, depth), taps = weights.shape[:2], "x".join(map(str, window.sizes))
        site = site_at(around.mod, "convolution", f"{taps}, {depth} to {filters}", call)
        if site is None or groups > 1 or min(filters, depth) < lanes:
            return None
        return cls(around, var, call, weights, site, Planes(window, [*sizes[:-1], depth], lanes))

    def _patches(self, tile: int) -> int:
        *images, height, width, _ = self._site.sizes
        return math.prod(images) * -(-height // tile) * -(-width // tile)

    def direct_cost(self) -> float:
        steps = round(self.weights[0].size * self._planes.share_inside)
        return narrow.matmul_cost(FLOAT32, self._patches(1), steps, self._filters, self._cpu)

    def _cost(self, tile: int, is_whole: bool, format: Format) -> float:
        cpu, depth, filters = self._cpu, self._depth, self._filters
        count, transform = self._patches(tile), _TRANSFORM_IN_ONE_KERNEL
        if is_whole:
            count = max(count, _PATCHES_IN_JOB * cpu.cores)
        else:
            is_far = 4 * (tile + 2) ** 2 * count * (depth + filters) > 4 * cpu.cores * cpu.l2_bytes
            transform = _TRANSFORM_THROUGH_MEMORY if is_far else _TRANSFORM_IN_CACHE
        fetching = narrow.WEIGHT_FROM_MEMORY * np.dtype(format.weights).itemsize / 4
        at_a_point = depth * filters * (count / gain(format, cpu) + fetching)
        at_a_point += transform * count * (depth + filters)
        if format is not FLOAT32:
            rounding = narrow.ROUNDED_ROW + narrow.ROUNDED_ELEMENT * depth
            at_a_point += count * (rounding + narrow.SCALED_RESULT * filters)
        return float((tile + 2) ** 2 * at_a_point)

    def _outgrows_cache(self, tile: int, format: Format) -> bool:
        """Tell whether the transformed patches are too large for the cache, and the weights not."""
        points, cache = (tile + 2) ** 2, self._cpu.l2_bytes
        patch_bytes = 4 * points * self._patches(tile) * (self._depth + self._filters)
        weight_bytes = np.dtype(format.weights).itemsize * points * self._depth * self._filters
        return bool(patch_bytes > self._cpu.cores * cache and weight_bytes <= 3 * cache)

    def options(self, format: Format, direct_cost: float) -> tuple[dict[str, float], str]:
        """Return the cost of each way, and the one to take unless they are measured."""
        costs = {name: self._cost(*way, format) for name, way in _WAYS.items()}
        usual = [n for n, (tile, one) in _WAYS.items() if one == self._outgrows_cache(tile, format)]
        best = min(usual, key=costs.__getitem__)
        # Transformed weights need all 32 bits, so halves must gain more to be worth their new size.
        is_half = format is FLOAT32 and narrowest(self.weights, self._cpu)[0].is_widened
        is_worth_it = costs[best] < (0.5 if is_half else 0.85) * direct_cost
        return costs | {_DIRECT: direct_cost}, best if is_worth_it else _DIRECT

    def emit(self, builder: Any, format: Format, direct_cost: float) -> Any:
        """Return the replacement of the call, or None if the direct method is chosen."""
        site, call, lanes = self._site, self._call, self._planes.lanes
        if format is not FLOAT32:
            site = site._replace(form=f"{site.form}, {format.name}")
        if (way := ask(site, *self.options(format, direct_cost), [self._var])) == _DIRECT:
            return None
        (tile, is_whole), planes = _WAYS[way], self._planes
        padding = planes.window.padding[: len(planes.window.sizes)][-2:]
        steps, blocks = Steps(sizes_of(call) or [], padding, tile, format), self._filters // lanes
        # One kernel takes two or three vectors of filters at a time.
        spare = is_whole and blocks > 1 and math.gcd(blocks, 6) == 1
        taps = planes.weights(self.weights, (blocks + spare) * lanes)
        weights = list(map(relax.const, packed_weights(taps, tile, format, lanes)))
        if not is_whole:
            return _in_three_kernels(builder, call.args[0], planes, weights, steps, format)
        settings: dict[str, Any] = {"padding": padding}
        settings |= stored_number(site._replace(kind=f"{KIND} {tile}"), "patches")
        image = operand_of(self._around.flow, call.args[0], self._cpu.lanes(4), may_choose=True)
        inputs = image.placeholders()
        load = functools.partial(image.element, inputs)
        pixels = te.compute(planes.shape, lambda *at: planes.element(load, *at), "source")
        held = [
            te.placeholder(w.ty.shape.values, w.ty.dtype.dtype, f"w{n}")
            for n, w in enumerate(weights)
        ]
        data = [steps.conv2d_winograd_in(planes.shape, pixels)]
        if format is not FLOAT32:
            data = rounded(data[0], format)
            settings |= {"format": format.name, "tolerance": TOLERANCE}
        note, products = as_note(KIND, **settings), steps.conv2d_winograd(*data, *held)
        result = steps.conv2d_untile(steps.conv2d_winograd_out(products), note)
        func = te.create_prim_func([*inputs.values(), *held, result], "int64")
        variables = find([tensor.shape for tensor in (pixels, *inputs.values())], tvm.ir.Var)
        operands = [*image.sources, *weights]
        func = func.with_attrs(note | ANCHOR)
        return call_kernel(builder, func, operands, variables, "conv2d_winograd_whole")


def _in_three_kernels(
    builder: Any, image: Any, planes: Planes, weights: list[Any], steps: Steps, format: Format
) -> Any:
    def conv2d_winograd_in(pixels: te.Tensor) -> te.Tensor:
        element = functools.partial(planes.element, lambda at: pixels(*at))
        return steps.conv2d_winograd_in(planes.shape, element)

    emit = functools.partial(builder.emit_te, primfunc_attrs=ALONE)
    data = [emit(conv2d_winograd_in, image)]
    if format is not FLOAT32:
        data = emit_rounded(builder, data[0], as_it_is(data[0]), format, None)
    tiles = emit(steps.conv2d_winograd_out, emit(steps.conv2d_winograd, *data, *weights))
    return builder.call_te(steps.conv2d_untile, tiles, primfunc_attrs=INJECTIVE)
