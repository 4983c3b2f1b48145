"""3x3 convolutions with fewer multiplications, by Winograd's minimal filtering.

The image is cut into overlapping patches. A patch and the filters are evaluated as polynomials at
a few points, multiplied there, and interpolated back to a tile of the result: 36 products in
place of 144 for a 4x4 tile. Rounding errors grow to about 1e-5 of the result's size.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from tunebook._compiler.passes.check_indices import SAFE_INDICES
from tunebook._ir.analysis import find
from tunebook._ir.calls import Array
from tunebook._ir.flow import Flow, sizes_of
from tunebook._ir.kernel_calls import ALONE, FLOPS, INJECTIVE, call_kernel, handwritten
from tunebook._ir.statements import as_expr, new_buffer, writing
from tunebook._kernels.choices import ask, numbers_at, site_at
from tunebook._kernels.formats.halves import halved
from tunebook._kernels.formats.packing import blocked
from tunebook._kernels.operands import Operand, operand_of
from tunebook._kernels.winograd.writer import Convolution, Job, job_of, write_winograd
from tunebook._tvm.processor import Cpu

# Small points keep the rounding errors small. One more lies at infinity.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 1, -1, 2, -0.5)}
# Rough costs in multiply-adds of one vector, measured on whole models.
_WEIGHT_VECTOR_FROM_MEMORY = 8
_TRANSFORM_IN_ONE_KERNEL, _TRANSFORM_VECTOR, _TRANSFORM_THROUGH_MEMORY = 16, 24, 72
# One kernel works on about this many patches on each core, however few the image has.
_PATCHES_IN_JOB = 15
_DIRECT = "direct"


def by_winograd(
    builder: relax.BlockBuilder,
    mod: tvm.IRModule,
    flow: Flow,
    var: Any,
    call: Any,
    weights: Array,
    cpu: Cpu,
) -> Any:
    """Replace a channels-last convolution, or return None if the direct method is chosen.

    Its ``weights`` are ``[out, in, 3, 3]``, and it has one group, no strides and no dilation.
    """
    (filters, depth), lanes = weights.shape[:2], cpu.lanes(4)
    site = site_at(mod, "convolution", f"3x3, {depth} to {filters}", call)
    if site is None or depth % lanes or filters % lanes:
        return None
    batch, height, width, _ = site.sizes
    patches = {tile: batch * -(-height // tile) * -(-width // tile) for tile in _POINTS}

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

    ways = {_name(tile, whole): (tile, whole) for tile in _POINTS for whole in (False, True)}
    costs = {name: cost(*way) for name, way in ways.items()}
    costs[_DIRECT] = 9 * depth * filters * (batch * height * width + _WEIGHT_VECTOR_FROM_MEMORY)
    usual = [_name(n, _outgrows_cache(patches[n], depth, filters, n, cpu)) for n in _POINTS]
    best = min(usual, key=costs.__getitem__)
    # Transformed weights need all 32 bits, so halves must gain more to be worth their new size.
    share = 0.85 if halved(weights, cpu) is None else 0.5
    way = ask(site, costs, best if costs[best] < share * costs[_DIRECT] else _DIRECT, [var])
    if way == _DIRECT:
        return None
    (tile, is_whole), padding = ways[way], [int(n) for n in call.attrs.padding][:2]
    if not is_whole:
        return _in_three_kernels(builder, call, weights, padding, tile, lanes)
    choose = numbers_at(site._replace(kind=f"winograd {tile}"), costs[way], [var])
    image = operand_of(flow, call.args[0], lanes, may_choose=True)
    job = job_of(patches[tile], depth, filters, tile, cpu, choose)
    return _in_one_kernel(builder, call, image, weights, padding, tile, job, cpu)


def _name(tile: int, is_whole: bool) -> str:
    return f"winograd {tile} in {'one kernel' if is_whole else 'three kernels'}"


def _evaluation(tile: int, terms: int) -> Array:
    """Return the matrix that evaluates a polynomial with this many terms at every point."""
    finite = np.vander(np.array(_POINTS[tile], "float64"), terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])


def _product(weights: Sequence[float], value: Callable[[int], Any]) -> Any:
    """Return a weighted sum, spelt out so that its zeros cost nothing."""
    rounded = [(j, round(float(weight), 9)) for j, weight in enumerate(weights)]
    terms = [value(j) if w == 1 else value(j) * tirx.const(w, "float32") for j, w in rounded if w]
    return functools.reduce(operator.add, terms)


def _combine(matrix: Array, row: Any, value: Callable[[int], Any]) -> Any:
    """Return row ``row`` of ``matrix @ value``."""

    result = _product(matrix[-1], value)
    for i in range(len(matrix) - 1):
        result = tirx.Select(row == i, _product(matrix[i], value), result)
    return result


def _sandwich(matrix: Array, patches: te.Tensor, name: str) -> te.Tensor:
    """Return ``matrix @ patch @ matrix.T`` for each patch and channel."""
    *grid, _, size, channels = patches.shape
    half = te.compute(
        (*grid, len(matrix), size, channels),
        lambda *at: _combine(matrix, at[-3], lambda k: patches[*at[:-3], k, *at[-2:]]),
        f"{name}_rows",
    )
    return te.compute(
        (*grid, len(matrix), len(matrix), channels),
        lambda *at: _combine(matrix, at[-2], lambda k: half[*at[:-2], k, at[-1]]),
        name,
    )


def _in_three_kernels(
    builder: relax.BlockBuilder,
    call: Any,
    weights: Array,
    padding: Sequence[int],
    tile: int,
    lanes: int,
) -> Any:
    batch, height, width, filters = sizes_of(call) or []
    down, across, size = (height + tile - 1) // tile, (width + tile - 1) // tile, tile + 2
    # Patches of fixed sizes are one list. Dividing by a size that varies would be slow.
    is_listed = all(isinstance(n, int) for n in (batch, height, width))
    grid = (batch * down * across,) if is_listed else (batch, down, across)

    def conv2d_winograd_in(image: te.Tensor) -> te.Tensor:
        def pixel(*at: Any) -> Any:
            *patch, i, j, c = at
            p = patch[0]
            n, row, column = (
                (p // (down * across), p // across % down, p % across) if is_listed else patch
            )
            y, x = row * tile + i - padding[0], column * tile + j - padding[1]
            inside = tirx.all(y >= 0, y < image.shape[1], x >= 0, x < image.shape[2])
            zero = tirx.const(0, "float32")
            return tirx.if_then_else(inside, image[n, y, x, c], zero)

        patches = te.compute((*grid, size, size, image.shape[3]), pixel, "patches")
        return _sandwich(np.linalg.inv(_evaluation(tile, size)).T, patches, "evaluated")

    def conv2d_winograd(data: te.Tensor, packed: te.Tensor) -> te.Tensor:
        c = te.reduce_axis((0, data.shape[-1]), "c")

        def product(*at: Any) -> Any:
            *_, i, j, o = at
            return te.sum(data[*at[:-1], c] * packed[i, j, o // lanes, c, o % lanes], c)

        return te.compute((*data.shape[:-1], filters), product, "products")

    def conv2d_winograd_out(products: te.Tensor) -> te.Tensor:
        return _sandwich(_evaluation(tile, tile).T, products, "tiles")

    def conv2d_untile(tiles: te.Tensor) -> te.Tensor:
        def pixel(n: Any, y: Any, x: Any, o: Any) -> Any:
            patch = (
                [(n * down + y // tile) * across + x // tile]
                if is_listed
                else [n, y // tile, x // tile]
            )
            return tiles[*patch, y % tile, x % tile, o]

        return te.compute((batch, height, width, filters), pixel, "untiled")

    packed = relax.const(_transformed(weights, tile, lanes))

    data = builder.emit_te(conv2d_winograd_in, call.args[0], primfunc_attrs=ALONE)
    products = builder.emit_te(conv2d_winograd, data, packed, primfunc_attrs=ALONE)
    tiles = builder.emit_te(conv2d_winograd_out, products, primfunc_attrs=ALONE)
    return builder.call_te(conv2d_untile, tiles, primfunc_attrs=INJECTIVE)


def _transformed(weights: Array, tile: int, lanes: int) -> Array:
    # [block, in, 3, 3, lane] to [size, size, block, in, lane]. The sums are written out, as a BLAS
    # call would leave threads spinning beside the first timings.
    taps, evaluate = np.moveaxis(blocked(weights, lanes), (2, 3), (0, 1)), _evaluation(tile, 3)
    for _ in range(2):
        taps = np.stack(
            [sum(float(w) * tap for w, tap in zip(row, taps, strict=True)) for row in evaluate], 1
        )
    return np.ascontiguousarray(taps, "float32")


def _outgrows_cache(patches: int, depth: int, filters: int, tile: int, cpu: Cpu) -> bool:
    """Tell whether the transformed patches are too large for the cache, and the weights are not."""
    point_bytes = 4 * (tile + 2) ** 2
    is_large = point_bytes * patches * (depth + filters) > cpu.cores * cpu.l2_bytes
    return is_large and point_bytes * depth * filters <= 3 * cpu.l2_bytes


def _in_one_kernel(
    builder: relax.BlockBuilder,
    call: Any,
    image: Operand,
    weights: Array,
    padding: Sequence[int],
    tile: int,
    job: Job,
    cpu: Cpu,
) -> Any:
    """Take the three steps together, for a few patches at a time."""
    taps = _transformed(weights, tile, cpu.lanes(4))
    taps, sizes = taps.reshape(-1, *taps.shape[2:]), sizes_of(call) or []
    held = {
        x: new_buffer(sizes_of(x) or [], "float32", f"in{n}") for n, x in enumerate(image.sources)
    }
    packed, result = (
        new_buffer(taps.shape, "float32", "weights"),
        new_buffer(sizes, "float32", "result"),
    )
    matrices = np.linalg.inv(_evaluation(tile, tile + 2)).T, _evaluation(tile, tile).T
    shape = [as_expr(size) for size in sizes_of(call.args[0]) or ()]
    with writing() as writer:
        convolution = Convolution(
            lambda *at: image.element(held, list(at)),
            shape,
            packed,
            result,
            padding,
            *matrices,
            _product,
        )
        write_winograd(convolution, job, cpu)
    func = handwritten([*held.values(), packed, result], writer.get()).with_attr(SAFE_INDICES, True)
    if all(isinstance(size, int) for size in sizes):
        patches = sizes[0] * -(-sizes[1] // tile) * -(-sizes[2] // tile)
        func = func.with_attr(FLOPS, 2.0 * patches * taps.size)
    variables = find([*shape, *(n for buffer in held.values() for n in buffer.shape)], tvm.ir.Var)
    return call_kernel(
        builder, func, [*held, relax.const(taps)], variables, "conv2d_winograd_whole"
    )
