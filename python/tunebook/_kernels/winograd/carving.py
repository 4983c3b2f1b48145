"""Chooses how each 3x3 convolution is computed, and emits the kernels of Winograd's method."""

from typing import Any

import tvm
from tvm import relax, te
from tvm.target import Target

from tunebook._ir.analysis import find
from tunebook._ir.calls import Array, op_name, rewrite, values_of
from tunebook._ir.flow import Flow, sizes_of
from tunebook._ir.kernel_calls import ALONE, INJECTIVE, call_kernel
from tunebook._ir.statements import as_expr
from tunebook._kernels.choices import Site, ask, site_at, stored_number
from tunebook._kernels.dense.operators import Window, is_depthwise, is_packable, widened_groups
from tunebook._kernels.formats.halves import narrowest
from tunebook._kernels.kind import reserved
from tunebook._kernels.operands import Operand, operand_of
from tunebook._kernels.winograd.stages import KIND, POINTS, Steps, transformed_weights
from tunebook._tvm.processor import Cpu, cpu_of

# Rough costs in multiply-adds of one vector, measured on whole models.
_WEIGHT_VECTOR_FROM_MEMORY = 8
_TRANSFORM_IN_ONE_KERNEL, _TRANSFORM_VECTOR, _TRANSFORM_THROUGH_MEMORY = 16, 24, 72
# One kernel works on about this many patches on each core, however few the image has.
_PATCHES_IN_JOB = 15
_DIRECT = "direct"


def by_winograd(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    cpu, flow = cpu_of(target), Flow(mod)

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        if (weights := _weights(call, cpu.lanes(4))) is None:
            return None
        site = site_at(mod, "convolution", f"3x3, {weights.shape[1]} to {len(weights)}", call)
        if site is None or (way := _chosen_way(site, var, weights, cpu)) is None:
            return None
        (tile, is_whole), padding = way, [int(n) for n in call.attrs.padding][:2]
        steps = Steps(sizes_of(call) or [], padding, tile)
        packed = relax.const(transformed_weights(weights, tile, cpu.lanes(4)))
        if not is_whole:
            return _in_three_kernels(builder, call.args[0], packed, steps)
        image = operand_of(flow, call.args[0], cpu.lanes(4), may_choose=True)
        settings = stored_number(site._replace(kind=f"winograd {tile}"), "patches")
        return _in_one_kernel(builder, call, image, packed, steps, padding=padding, **settings)

    return rewrite(mod, rule)


def _weights(call: Any, lanes: int) -> Array | None:
    """Return ``[out, in, 3, 3]`` for a convolution that the method suits, in whole vectors."""
    if op_name(call) != "nn.conv2d" or not is_packable(call):
        return None
    weights, groups = values_of(call.args[1]), int(call.attrs.groups)
    window = Window.of(call, weights)
    if not window or (window.sizes, window.strides, window.dilation) != ([3, 3], [1, 1], [1, 1]):
        return None
    if is_depthwise(weights, groups):
        return None
    weights, groups = widened_groups(weights, groups, lanes)
    return (
        weights if groups == 1 and len(weights) % lanes == weights.shape[1] % lanes == 0 else None
    )


def _chosen_way(site: Site, var: Any, weights: Array, cpu: Cpu) -> tuple[int, bool] | None:
    """Return the size of tile and whether the steps are one kernel, or None for no Winograd."""
    filters, depth = weights.shape[:2]
    batch, height, width, _ = site.sizes
    patches = {tile: batch * -(-height // tile) * -(-width // tile) for tile in POINTS}

    def cost(tile: int, is_whole: bool) -> float:
        count, transform = patches[tile], _TRANSFORM_IN_ONE_KERNEL
        if is_whole:
            count = max(count, _PATCHES_IN_JOB * cpu.cores)
        else:
            transformed_bytes = 4 * (tile + 2) ** 2 * count * (depth + filters)
            is_far = transformed_bytes > 4 * cpu.cores * cpu.l2_bytes
            transform = _TRANSFORM_THROUGH_MEMORY if is_far else _TRANSFORM_VECTOR
        products = depth * filters * (count + _WEIGHT_VECTOR_FROM_MEMORY)
        return float((tile + 2) ** 2 * (products + transform * count * (depth + filters)))

    ways = {_name(tile, whole): (tile, whole) for tile in POINTS for whole in (False, True)}
    costs = {name: cost(*way) for name, way in ways.items()}
    costs[_DIRECT] = 9 * depth * filters * (batch * height * width + _WEIGHT_VECTOR_FROM_MEMORY)
    usual = [_name(n, _outgrows_cache(patches[n], depth, filters, n, cpu)) for n in POINTS]
    best = min(usual, key=costs.__getitem__)
    # Transformed weights need all 32 bits, so halves must gain more to be worth their new size.
    share = 0.85 if not narrowest(weights, cpu)[0].is_widened else 0.5
    return ways.get(
        ask(site, costs, best if costs[best] < share * costs[_DIRECT] else _DIRECT, [var])
    )


def _name(tile: int, is_whole: bool) -> str:
    return f"winograd {tile} in {'one kernel' if is_whole else 'three kernels'}"


def _outgrows_cache(patches: int, depth: int, filters: int, tile: int, cpu: Cpu) -> bool:
    """Tell whether the transformed patches are too large for the cache, and the weights are not."""
    point_bytes = 4 * (tile + 2) ** 2
    is_large = point_bytes * patches * (depth + filters) > cpu.cores * cpu.l2_bytes
    return is_large and point_bytes * depth * filters <= 3 * cpu.l2_bytes


def _in_three_kernels(builder: relax.BlockBuilder, image: Any, packed: Any, steps: Steps) -> Any:
    data = builder.emit_te(steps.conv2d_winograd_in, image, primfunc_attrs=ALONE)
    products = builder.emit_te(steps.conv2d_winograd, data, packed, primfunc_attrs=ALONE)
    tiles = builder.emit_te(steps.conv2d_winograd_out, products, primfunc_attrs=ALONE)
    return builder.call_te(steps.conv2d_untile, tiles, primfunc_attrs=INJECTIVE)


def _in_one_kernel(
    builder: relax.BlockBuilder,
    call: Any,
    image: Operand,
    packed: Any,
    steps: Steps,
    **settings: Any,
) -> Any:
    def shape(tensor: Any) -> list[Any]:
        return [as_expr(size) for size in sizes_of(tensor) or ()]

    operands = [*image.sources, packed]
    held = {x: te.placeholder(shape(x), "float32", f"in{n}") for n, x in enumerate(operands)}
    pixels = te.compute(shape(call.args[0]), lambda *at: image.element(held, list(at)), "image")
    products = steps.conv2d_winograd(steps.conv2d_winograd_in(pixels), held[packed])
    result = steps.conv2d_untile(steps.conv2d_winograd_out(products))
    func = reserved(te.create_prim_func([*held.values(), result], "int64"), KIND, **settings)
    variables = find([shape(x) for x in (call.args[0], *operands)], tvm.ir.Var)
    return call_kernel(builder, func, operands, variables, "conv2d_winograd_whole")
