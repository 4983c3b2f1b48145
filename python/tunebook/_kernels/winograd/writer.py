"""A Winograd convolution as one kernel, for images whose patches would not fit the cache.

A job takes a few patches through all three steps, so that only the image and the result, and not
their larger transforms, pass through memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvm import tirx

from tunebook._ir.calls import Array
from tunebook._ir.statements import (
    Expr,
    Variable,
    apart,
    as_expr,
    coordinates,
    loop,
    scalar,
    scratch,
    store,
    when,
)
from tunebook._kernels.choices import Choose
from tunebook._tvm.processor import Cpu

#: Takes a row of a matrix and a function from its places to values, and returns their product.
Product = Callable[[Sequence[float], Callable[[int], Expr]], Expr]


@dataclass(frozen=True)
class Convolution:
    #: Takes the four indices of a pixel's channel, which lie inside the image.
    pixel: Callable[..., Expr]
    image_shape: Sequence[Any]
    #: Buffers: the weights by point, block, channel and lane, and the result with channels last.
    weights: Any
    result: Any
    padding: Sequence[int]
    #: The matrices that take a patch to its values at the points, and products back to a tile.
    forward: Array
    backward: Array
    product: Product


class Job(NamedTuple):
    """The register tile of the products, and the patches that a job takes."""

    rows: int
    vectors: int
    patches: int


def job_of(patches: int, depth: int, filters: int, tile: int, cpu: Cpu, choose: Choose) -> Job:
    blocks = filters // cpu.lanes(4)
    vectors = next(n for n in (4, 3, 2, 1) if blocks % n == 0 and 5 * n + 1 <= cpu.registers)
    rows = min(12, (cpu.registers - 1) // vectors - 1)
    # The transforms of a job's patches share the second cache with the weights.
    room = cpu.l2_bytes // 3 // (4 * (tile + 2) ** 2 * (depth + filters))
    usual = max(-(-12 // rows), min(room, 36) // rows)
    counts = [rows * n for n in range(max(usual - 1, 1), usual + 2)]
    # The busiest core's patches, among them those that only fill the last job.
    loads = {count: -(-patches // (count * cpu.cores)) * count for count in counts}
    return Job(rows, vectors, choose("patches", loads, rows * usual))


def write_winograd(conv: Convolution, shape: Job, cpu: Cpu) -> None:
    (tile, size), lanes = conv.backward.shape, cpu.lanes(4)
    batch, height, width = list(conv.result.shape)[:3]
    depth, blocks = int(conv.image_shape[3]), int(conv.result.shape[3]) // lanes
    rows, vectors, count = shape
    grid = [batch, *(tirx.truncdiv(length + tile - 1, tile) for length in (height, width))]
    patches = grid[0] * grid[1] * grid[2]

    def sandwich(
        matrix: Array, load: Callable[[int, int, Expr], Expr], put: Callable[..., None]
    ) -> None:
        """Write ``matrix @ square @ matrix.T`` for one vector of channels."""
        half = scratch([len(matrix), size, lanes], "float32")
        with loop(size, "unroll") as j:
            column = scratch([size, lanes], "float32")
            with loop(size, "unroll") as k, loop(lanes, "vectorized") as lane:
                store(column, (k, lane), load(k, j, lane))
            for i, line in enumerate(matrix):
                with loop(lanes, "vectorized") as lane:
                    store(
                        half, (i, j, lane), conv.product(line, lambda k: column[as_expr(k), lane])
                    )
        with loop(len(matrix), "unroll") as i:
            for j, line in enumerate(matrix):
                with loop(lanes, "vectorized") as lane:
                    put(i, j, lane, conv.product(line, lambda k: half[i, as_expr(k), lane]))

    with loop(
        tirx.truncdiv(patches + count - 1, count), "parallel" if cpu.cores > 1 else "serial"
    ) as job:
        # The spare row keeps the points' slices from falling into the same sets of the cache.
        values = scratch([size * size, count + 1, depth], "float32")
        products = scratch([size * size, count + 1, blocks * lanes], "float32")

        def corner(patch: Expr) -> list[Expr]:
            n, row, column = coordinates(tirx.min(job * count + patch, patches - 1), grid)
            return [Variable(index).value for index in (n, row * tile, column * tile)]

        with loop(count) as patch:
            n, top, left = corner(patch)
            with loop(depth // lanes) as block:

                def pixel(i: Expr, j: Expr, lane: Expr) -> Expr:
                    y, x = top + i - conv.padding[0], left + j - conv.padding[1]
                    inside = tirx.all(
                        y >= 0, y < conv.image_shape[1], x >= 0, x < conv.image_shape[2]
                    )
                    value = conv.pixel(n, y, x, block * lanes + lane)
                    return tirx.if_then_else(inside, value, scalar(0, "float32"))

                def keep(i: Expr, j: int, lane: Expr, value: Expr) -> None:
                    store(values, (i * size + j, patch, block * lanes + lane), value)

                sandwich(conv.forward, pixel, keep)

        with (
            apart("products"),
            loop(size * size) as point,
            loop(blocks // vectors) as panel,
            loop(count // rows) as part,
        ):
            sums = scratch([rows, vectors, lanes], "float32")

            def for_sums(write: Callable[..., None]) -> None:
                with (
                    loop(rows, "unroll") as row,
                    loop(vectors, "unroll") as vector,
                    loop(lanes, "vectorized") as lane,
                ):
                    write((row, vector, lane), part * rows + row, panel * vectors + vector, lane)

            for_sums(lambda at, *_: store(sums, at, 0))
            with loop(depth) as c:

                def add(at: Any, patch: Expr, block: Expr, lane: Expr) -> None:
                    weight = conv.weights[point, block, c, lane]
                    store(sums, at, sums[at] + values[point, patch, c] * weight)

                for_sums(add)
            for_sums(
                lambda at, p, block, lane: store(
                    products, (point, p, block * lanes + lane), sums[at]
                )
            )

        with loop(tirx.min(patches - job * count, count)) as patch:
            n, top, left = corner(patch)
            with loop(blocks) as block:

                def put(i: Expr, j: int, lane: Expr, value: Expr) -> None:
                    with when(tirx.all(top + i < height, left + j < width)):
                        store(conv.result, (n, top + i, left + j, block * lanes + lane), value)

                sandwich(
                    conv.backward,
                    lambda i, j, lane: products[i * size + j, patch, block * lanes + lane],
                    put,
                )
