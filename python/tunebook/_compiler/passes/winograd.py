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
from tvm import relax, te, tirx

from tunebook._compiler.passes.calls import Array
from tunebook._compiler.passes.packing import ALONE, INJECTIVE, blocked

# Small points keep the rounding errors small. One more lies at infinity.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -0.5)}
# Rough costs in multiply-adds of one vector, measured on whole models.
_WEIGHT_VECTOR_FROM_MEMORY = 8
_TRANSFORM_VECTOR = 24


def best_tile(shape: list[int | None] | None, depth: int, lanes: int) -> int | None:
    """Return the tile size that pays for a result of this shape, or None if none clearly does."""
    if shape is None or None in shape:
        return None
    batch, height, width, filters = (size or 0 for size in shape)
    if depth % lanes or filters % lanes:
        return None

    def cost(tile: int) -> float:
        patches, points = batch * -(-height // tile) * -(-width // tile), (tile + 2) ** 2
        transforms = _TRANSFORM_VECTOR * patches * (depth + filters)
        return points * (depth * filters * (patches + _WEIGHT_VECTOR_FROM_MEMORY) + transforms)

    direct = 9 * depth * filters * (batch * height * width + _WEIGHT_VECTOR_FROM_MEMORY)
    tile = min(_POINTS, key=cost)
    return tile if cost(tile) < 0.85 * direct else None


def _evaluation(tile: int, terms: int) -> Array:
    """Return the matrix that evaluates a polynomial with this many terms at every point."""
    finite = np.vander(np.array(_POINTS[tile], "float64"), terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])


def _combine(matrix: Array, row: Any, value: Callable[[int], Any]) -> Any:
    """Return row ``row`` of ``matrix @ value``, spelt out so that its zeros cost nothing."""

    def line(weights: Sequence[float]) -> Any:
        rounded = [(j, round(float(weight), 9)) for j, weight in enumerate(weights)]
        terms = [
            value(j) if w == 1 else value(j) * tirx.const(w, "float32") for j, w in rounded if w
        ]
        return functools.reduce(operator.add, terms)

    result = line(matrix[-1])
    for i in range(len(matrix) - 1):
        result = tirx.Select(row == i, line(matrix[i]), result)
    return result


def _sandwich(matrix: Array, patches: te.Tensor, name: str) -> te.Tensor:
    """Return ``matrix @ patch @ matrix.T`` for each patch and channel."""
    count, _, size, channels = patches.shape
    half = te.compute(
        (count, len(matrix), size, channels),
        lambda p, i, j, c: _combine(matrix, i, lambda k: patches[p, k, j, c]),
        f"{name}_rows",
    )
    return te.compute(
        (count, len(matrix), len(matrix), channels),
        lambda p, i, j, c: _combine(matrix, j, lambda k: half[p, i, k, c]),
        name,
    )


def convolve(
    builder: relax.BlockBuilder,
    call: Any,
    weights: Array,
    padding: tuple[int, int],
    tile: int,
    lanes: int,
) -> Any:
    """Replace a channels-last convolution whose ``weights`` are ``[out, in, 3, 3]``."""
    batch, height, width, filters = (int(size) for size in call.ty.shape.values)
    down, across, size = -(-height // tile), -(-width // tile), tile + 2

    def conv2d_winograd_in(image: te.Tensor) -> te.Tensor:
        def pixel(p: Any, i: Any, j: Any, c: Any) -> Any:
            y, x = p // across % down * tile + i - padding[0], p % across * tile + j - padding[1]
            inside = tirx.all(y >= 0, y < image.shape[1], x >= 0, x < image.shape[2])
            zero = tirx.const(0, "float32")
            return tirx.if_then_else(inside, image[p // (down * across), y, x, c], zero)

        patches = te.compute((batch * down * across, size, size, image.shape[3]), pixel, "patches")
        return _sandwich(np.linalg.inv(_evaluation(tile, size)).T, patches, "evaluated")

    def conv2d_winograd(data: te.Tensor, packed: te.Tensor) -> te.Tensor:
        c = te.reduce_axis((0, data.shape[3]), "c")
        return te.compute(
            (*data.shape[:3], filters),
            lambda p, i, j, o: te.sum(data[p, i, j, c] * packed[i, j, o // lanes, c, o % lanes], c),
            "products",
        )

    def conv2d_winograd_out(products: te.Tensor) -> te.Tensor:
        return _sandwich(_evaluation(tile, tile).T, products, "tiles")

    def conv2d_untile(tiles: te.Tensor) -> te.Tensor:
        def pixel(n: Any, y: Any, x: Any, o: Any) -> Any:
            return tiles[(n * down + y // tile) * across + x // tile, y % tile, x % tile, o]

        return te.compute((batch, height, width, filters), pixel, "untiled")

    # [block, in, 3, 3, lane] to [size, size, block, in, lane]. The sums are written out, as a BLAS
    # call would leave threads spinning beside the first timings.
    taps, evaluate = np.moveaxis(blocked(weights, lanes), (2, 3), (0, 1)), _evaluation(tile, 3)
    for _ in range(2):
        taps = np.stack(
            [sum(float(w) * tap for w, tap in zip(row, taps, strict=True)) for row in evaluate], 1
        )
    packed = relax.const(np.ascontiguousarray(taps, "float32"))

    data = builder.emit_te(conv2d_winograd_in, call.args[0], primfunc_attrs=ALONE)
    products = builder.emit_te(conv2d_winograd, data, packed, primfunc_attrs=ALONE)
    tiles = builder.emit_te(conv2d_winograd_out, products, primfunc_attrs=ALONE)
    return builder.call_te(conv2d_untile, tiles, primfunc_attrs=INJECTIVE)
