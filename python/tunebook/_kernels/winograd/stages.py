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
from tvm import te, tirx

from tunebook._ir.calls import Array
from tunebook._ir.statements import as_expr
from tunebook._kernels.formats.packing import blocked, interleaved
from tunebook._kernels.formats.rounding import rounded_weights
from tunebook._kernels.formats.table import FLOAT32, PAIRS_FIT, Format

KIND = "winograd"
#: For each size of tile. Small points keep the rounding errors small. One more lies at infinity.
POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 1, -1, 2, -0.5)}


def _evaluation(tile: int, terms: int) -> Array:
    """Return the matrix that evaluates a polynomial with this many terms at every point."""
    finite = np.vander(np.array(POINTS[tile], "float64"), terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])


def forward(tile: int) -> Array:
    """Return the matrix that takes a patch to its values at the points."""
    return np.linalg.inv(_evaluation(tile, tile + 2)).T


def backward(tile: int) -> Array:
    """Return the matrix that takes the products at the points to a tile of the result."""
    return _evaluation(tile, tile).T


def weighted_sum(weights: Sequence[float], value: Callable[[int], Any]) -> Any:
    """The terms are spelt out, so that weights of zero cost nothing."""
    rounded = [(j, round(float(weight), 9)) for j, weight in enumerate(weights)]
    terms = [value(j) if w == 1 else value(j) * tirx.const(w, "float32") for j, w in rounded if w]
    return functools.reduce(operator.add, terms)


def _combine(matrix: Array, row: Any, value: Callable[[int], Any]) -> Any:
    """Return row ``row`` of ``matrix @ value``."""

    result = weighted_sum(matrix[-1], value)
    for i in range(len(matrix) - 1):
        result = tirx.Select(row == i, weighted_sum(matrix[i], value), result)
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


def packed_weights(weights: Array, tile: int, format: Format, lanes: int) -> list[Array]:
    """Return the weights at the points, and for whole numbers the step of each point's filters."""
    taps = _transformed(weights, tile, lanes)
    if format is FLOAT32:
        return [taps]
    *outer, depth, _ = taps.shape
    whole, steps = rounded_weights(taps.swapaxes(-1, -2).reshape(-1, depth), format)
    stored = interleaved(whole, format, lanes)
    return [stored.reshape(*outer, *stored.shape[1:]), steps.reshape(*outer[:2], -1)]


def _transformed(weights: Array, tile: int, lanes: int) -> Array:
    # [block, in, 3, 3, lane] to [size, size, block, in, lane]. The sums are written out, as a BLAS
    # call would leave threads spinning beside the first timings.
    taps, evaluate = np.moveaxis(blocked(weights, lanes), (2, 3), (0, 1)), _evaluation(tile, 3)
    for _ in range(2):
        taps = np.stack(
            [sum(float(w) * tap for w, tap in zip(row, taps, strict=True)) for row in evaluate], 1
        )
    return np.ascontiguousarray(taps, "float32")


class Steps:
    """The steps of one convolution with channels last, as plain loop nests."""

    def __init__(
        self, shape: Sequence[Any], padding: Sequence[int], tile: int, format: Format
    ) -> None:
        """``shape`` is the result's, and ``padding`` is that above and to the left.

        A video's frames count as images of their own.
        """
        self._shape, self._padding, self._tile, self._format = shape, padding, tile, format
        self._down, self._across = ((length + tile - 1) // tile for length in shape[-3:-1])
        # Patches of fixed sizes are one list. Dividing by a size that varies would be slow.
        self._is_listed = all(isinstance(size, int) for size in shape)

    def conv2d_winograd_in(self, shape: Sequence[Any], image: Callable[..., Any]) -> te.Tensor:
        down, across, tile = self._down, self._across, self._tile
        batch = functools.reduce(operator.mul, self._shape[:-3])

        def pixel(*at: Any) -> Any:
            *patch, i, j, c = at
            if self._is_listed:
                patch = [patch[0] // (down * across), patch[0] // across % down, patch[0] % across]
            n, row, column = patch
            y, x = row * tile + i - self._padding[0], column * tile + j - self._padding[1]
            inside = tirx.all(y >= 0, y < shape[1], x >= 0, x < shape[2])
            return tirx.if_then_else(inside, image(n, y, x, c), tirx.const(0, "float32"))

        grid = (batch * down * across,) if self._is_listed else (batch, down, across)
        patches = te.compute((*grid, tile + 2, tile + 2, shape[3]), pixel, "patches")
        return _sandwich(forward(tile), patches, "evaluated")

    def conv2d_winograd(self, data: te.Tensor, *others: te.Tensor) -> te.Tensor:
        """``others`` are the weights. For whole numbers, the steps of both lie around those."""
        packed, group = others[len(others) // 2], self._format.group
        lanes = int(packed.shape[-1]) // group
        shape = (*data.shape[:-1], int(packed.shape[2]) * lanes)
        c = te.reduce_axis((0, packed.shape[-2]), "c")
        inner = [te.reduce_axis((0, as_expr(group)), "ci")] * (group > 1)

        def product(*at: Any) -> Any:
            *_, i, j, o = at
            weight = packed[i, j, o // lanes, c, sum(inner, o % lanes * group)]
            value = data[*at[:-1], sum(inner, c * group)]
            dtype = "float32" if self._format is FLOAT32 else "int32"
            return te.sum(value.astype(dtype) * weight.astype(dtype), [c, *inner])

        sums = te.compute(shape, product, "products", attrs={PAIRS_FIT: 0} if inner else None)
        if self._format is FLOAT32:
            return sums
        by_row, _, by_filter = others
        return te.compute(
            shape,
            lambda *at: sums[at].astype("float32") * by_filter[at[-3:]] * by_row[at[:-1]],
            "scaled",
        )

    def conv2d_winograd_out(self, products: te.Tensor) -> te.Tensor:
        return _sandwich(backward(self._tile), products, "tiles")

    def conv2d_untile(self, tiles: te.Tensor, notes: dict[str, str] | None = None) -> te.Tensor:
        tile = self._tile

        def pixel(*at: Any) -> Any:
            *outer, y, x, o = at
            n = outer[0] * self._shape[1] + outer[1] if outer[1:] else outer[0]
            patch = [n, y // tile, x // tile]
            if self._is_listed:
                patch = [(n * self._down + y // tile) * self._across + x // tile]
            return tiles[*patch, y % tile, x % tile, o]

        return te.compute(tuple(self._shape), pixel, "untiled", attrs=notes)
