"""A Winograd convolution as one kernel, for images whose patches would not fit the cache.

A job takes a few patches through all three steps, so that only the image and the result, and not
their larger transforms, pass through memory.
"""

from collections.abc import Callable

from tvm import tirx

from tunebook._ir.calls import Array
from tunebook._ir.formulas import ceiling, formulas_of
from tunebook._ir.statements import (
    Expr,
    apart,
    as_expr,
    coordinates,
    held,
    loop,
    scalar,
    scratch,
    store,
    when,
)
from tunebook._kernels.kind import settings_of
from tunebook._kernels.register_tile import RegisterTile
from tunebook._kernels.sketch import Point
from tunebook._kernels.winograd.stages import backward, forward, weighted_sum
from tunebook._tvm.processor import Cpu


def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
    writer = _Writer(func, point, cpu)
    jobs = ceiling(writer.patches, writer.count)
    with loop(jobs, "parallel" if cpu.cores > 1 else "serial") as job:
        writer.write_job(job * writer.count)


class _Writer:
    def __init__(self, func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
        self.image, *between, self.result = formulas_of(func)
        products = next(formula for formula in between if formula.stage.reduced)
        self.weights, self.padding = products.loads[1].source, settings_of(func)["padding"]
        self.size, _, self.blocks, self.depth, self.lanes = map(int, self.weights.shape)
        self.rows, self.vectors, self.cpu = point["rows"], point["vectors"], cpu
        #: The side of a tile of the result, and the patches that a job takes.
        self.tile, self.count = self.size - 2, point["tiles"] * self.rows
        batch, *sides = self.result.extents(range(3))
        self.grid = [batch, *(ceiling(side, self.tile) for side in sides)]
        self.patches = self.grid[0] * self.grid[1] * self.grid[2]

    def write_job(self, first: Expr) -> None:
        # The spare row keeps the points' slices from falling into the same sets of the cache.
        outer = [self.size**2, self.count + 1]
        self.values = scratch([*outer, self.depth], "float32")
        self.products = scratch([*outer, self.blocks * self.lanes], "float32")
        with loop(self.count) as patch:
            self.evaluate(patch, *self.corner(first + patch))
        with apart("products"), loop(self.size**2) as point:
            self.multiply(point)
        with loop(tirx.min(self.patches - first, self.count)) as patch:
            self.interpolate(patch, *self.corner(first + patch))

    def corner(self, patch: Expr) -> list[Expr]:
        """Return a patch's image, top and left. A patch past the last repeats it."""
        n, row, column = coordinates(tirx.min(patch, self.patches - 1), self.grid)
        return [held(index) for index in (n, row * self.tile, column * self.tile)]

    def evaluate(self, patch: Expr, n: Expr, top: Expr, left: Expr) -> None:
        image, (height, width) = self.image, self.image.extents([1, 2])
        with loop(self.depth // self.lanes) as block:

            def pixel(i: Expr, j: Expr, lane: Expr) -> Expr:
                y, x = top + i - self.padding[0], left + j - self.padding[1]
                value = image.value(dict(enumerate((n, y, x, block * self.lanes + lane))))
                inside = tirx.all(y >= 0, y < height, x >= 0, x < width)
                return tirx.if_then_else(inside, value, scalar(0, "float32"))

            def keep(i: Expr, j: int, lane: Expr, value: Expr) -> None:
                store(self.values, (i * self.size + j, patch, block * self.lanes + lane), value)

            self.transform(forward(self.tile), pixel, keep)

    def multiply(self, point: Expr) -> None:
        """Multiply all the job's patches by the weights, at one of the points."""
        rows, vectors, lanes = self.rows, self.vectors, self.lanes
        with loop(self.blocks // vectors) as panel, loop(self.count // rows) as part:
            tile, top, left = (
                RegisterTile(rows, vectors, lanes, self.cpu),
                part * rows,
                panel * vectors,
            )
            tile.fill(lambda *_: 0)
            with loop(self.depth) as c:
                tile.multiply_add(
                    lambda row, _: self.values[point, top + row, c],
                    # The weights are contiguous, so their second index reaches every point.
                    lambda v, lane: self.weights[as_expr(0), point, left + v, c, lane],
                )
            tile.drain(
                lambda row, v, lane, total: store(
                    self.products, (point, top + row, (left + v) * lanes + lane), total
                )
            )

    def interpolate(self, patch: Expr, n: Expr, top: Expr, left: Expr) -> None:
        height, width = self.result.extents([1, 2])
        with loop(self.blocks) as block:

            def product(i: Expr, j: Expr, lane: Expr) -> Expr:
                return self.products[i * self.size + j, patch, block * self.lanes + lane]

            def put(i: Expr, j: int, lane: Expr, value: Expr) -> None:
                with when(tirx.all(top + i < height, left + j < width)):
                    at = n, top + i, left + j, block * self.lanes + lane
                    self.result.store(dict(enumerate(at)), value)

            self.transform(backward(self.tile), product, put)

    def transform(
        self, matrix: Array, load: Callable[[Expr, Expr, Expr], Expr], put: Callable[..., None]
    ) -> None:
        """Write ``matrix @ square @ matrix.T`` for one vector of channels."""
        size, lanes = self.size, self.lanes
        half = scratch([len(matrix), size, lanes], "float32")
        with loop(size, "unroll") as j:
            column = scratch([size, lanes], "float32")
            with loop(size, "unroll") as k, loop(lanes, "vectorized") as lane:
                store(column, (k, lane), load(k, j, lane))
            for i, row in enumerate(matrix):
                with loop(lanes, "vectorized") as lane:
                    store(half, (i, j, lane), weighted_sum(row, lambda k: column[as_expr(k), lane]))
        with loop(len(matrix), "unroll") as i:
            for j, row in enumerate(matrix):
                with loop(lanes, "vectorized") as lane:
                    put(i, j, lane, weighted_sum(row, lambda k: half[i, as_expr(k), lane]))
