"""A Winograd convolution as one kernel, for images whose patches would not fit the cache.

A job takes a few patches through all three steps, so that only the image and the result, and not
their larger transforms, pass through memory.
"""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tunebook._ir.calls import Array
from tunebook._ir.formulas import Formula, ceiling, formulas_of
from tunebook._ir.statements import (
    Expr,
    apart,
    as_expr,
    coordinates,
    held,
    loop,
    loops,
    scalar,
    scratch,
    store,
)
from tunebook._kernels.epilogue import epilogue_of
from tunebook._kernels.formats.table import FLOAT32, Format, named
from tunebook._kernels.kind import settings_of
from tunebook._kernels.register_tile import RegisterTile
from tunebook._kernels.rounding.rows import round_rows
from tunebook._kernels.rows.writer import write_lines
from tunebook._kernels.sketch import Point
from tunebook._kernels.winograd.stages import backward, forward, weighted_sum
from tunebook._tvm.processor import Cpu


def weights_of(func: tirx.PrimFunc) -> Any:
    return (
        next(formula for formula in formulas_of(func) if formula.name == "products").loads[1].source
    )


def format_of(func: tirx.PrimFunc, cpu: Cpu) -> Format:
    return named(settings_of(func).get("format", FLOAT32.name), cpu) or FLOAT32


def vectors_of(func: tirx.PrimFunc, cpu: Cpu) -> int:
    """Count the vectors of filters. A block of packed weights may hold more than one."""
    *_, blocks, _, width = map(int, weights_of(func).shape)
    return blocks * width // format_of(func, cpu).group // cpu.lanes(4)


def own_stages(formulas: list[Formula]) -> list[Formula]:
    """Leave out the stages that were fused with the convolution."""
    names = [formula.name for formula in formulas]
    return formulas[names.index("source") : names.index("untiled") + 1]


def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
    own = own_stages(formulas := formulas_of(func))
    later = formulas[own[-1].stage.index + 1 :]
    epilogue = epilogue_of(own[-1], later, may_crop=False)
    write_lines(formulas[: own[0].stage.index], cpu, 2, may_be_parallel=True)
    writer = _Writer(func, own, epilogue, point, cpu)
    jobs = ceiling(writer.patches, writer.count)
    with loop(jobs, "parallel") as job:
        writer.write_job(job * writer.count)
    write_lines([] if epilogue else later, cpu, 2, may_be_parallel=True)


class _Writer:
    def __init__(
        self,
        func: tirx.PrimFunc,
        own: list[Formula],
        epilogue: Formula | None,
        point: Point,
        cpu: Cpu,
    ) -> None:
        by_name = {formula.name: formula for formula in own}
        self.image, self.result, self.epilogue = own[0], own[-1], epilogue
        self.weights, self.padding = weights_of(func), settings_of(func)["padding"]
        self.size, self.blocks = int(self.weights.shape[0]), vectors_of(func, cpu)
        self.depth, self.lanes = self.image.stage.size([3]), cpu.lanes(4)
        self.format = format_of(func, cpu)
        #: For whole numbers, the step of each filter at each point.
        self.filter_steps = by_name["scaled"].loads[1].source if "scaled" in by_name else None
        self.rows, self.vectors, self.cpu = point["rows"], point["vectors"], cpu
        #: The side of a tile of the result, and the patches that a job takes.
        self.tile, self.count = self.size - 2, point["tiles"] * self.rows
        *self.images, height, width, _ = self.result.extents(self.result.stage.spatial)
        self.sides = height, width
        self.grid = [self.image.extent(0), *(ceiling(side, self.tile) for side in self.sides)]
        self.patches = self.grid[0] * self.grid[1] * self.grid[2]

    def write_job(self, first: Expr) -> None:
        # The spare row keeps the points' slices from falling into the same sets of the cache.
        outer = [self.size**2, self.count + 1]
        self.values = scratch([*outer, self.depth], self.format.data)
        self.products = scratch([*outer, self.blocks * self.lanes], "float32")
        if self.filter_steps is not None:
            self.steps = scratch(outer, "float32")
        with loop(self.count) as patch:
            corner = self.corner(first + patch)
            if self.filter_steps is None:
                self.evaluate(
                    corner, lambda at, c, value: store(self.values, (at, patch, c), value)
                )
            else:
                self.evaluate_rounded(corner, patch)
        with apart("products"), loop(self.size**2) as point:
            self.multiply(point)
        with loop(tirx.min(self.patches - first, self.count)) as patch:
            self.interpolate(patch, *self.corner(first + patch))

    def corner(self, patch: Expr) -> list[Expr]:
        """Return a patch's image, top and left. A patch past the last repeats it."""
        n, row, column = coordinates(tirx.min(patch, self.patches - 1), self.grid)
        return [held(index) for index in (n, row * self.tile, column * self.tile)]

    def evaluate_rounded(self, corner: list[Expr], patch: Expr) -> None:
        """Round a patch's channels at each point, while they are in the first cache."""
        points, lanes, sizes = self.size**2, self.lanes, (self.depth, self.depth)
        floats = scratch([points, self.depth], "float32")
        self.evaluate(corner, lambda at, c, value: store(floats, (at, c), value))
        with loop(-(-points // lanes)) as group:
            first = group * lanes

            def put(row: Expr, scales: list[Expr]) -> Callable[[Expr, Expr], None]:
                store(self.steps, (first + row, patch), scales[0])
                return lambda c, value: store(self.values, (first + row, patch, c), value)

            def rows(row: Expr) -> Callable[[Expr], Expr]:
                return lambda c: floats[first + row, c]

            round_rows(rows, tirx.min(points - first, lanes), sizes, put, self.format.data, lanes)

    def evaluate(self, corner: list[Expr], put: Callable[[Expr, Expr, Expr], None]) -> None:
        """Call ``put(point, channel, value)`` with the transform of one patch."""
        (n, top, left), image, (height, width) = corner, self.image, self.image.extents([1, 2])
        with loop(self.depth // self.lanes) as block:

            def pixel(i: Expr, j: Expr, lane: Expr) -> Expr:
                y, x = top + i - self.padding[0], left + j - self.padding[1]
                value = image.value(dict(enumerate((n, y, x, block * self.lanes + lane))))
                inside = tirx.all(y >= 0, y < height, x >= 0, x < width)
                return tirx.if_then_else(inside, value, scalar(0, "float32"))

            def keep(i: Expr, j: int, lane: Expr, value: Expr) -> None:
                put(i * self.size + j, block * self.lanes + lane, value)

            self.transform(forward(self.tile), pixel, keep)

    def multiply(self, point: Expr) -> None:
        """Multiply all the job's patches by the weights, at one of the points."""
        rows, vectors, lanes, group = self.rows, self.vectors, self.lanes, self.format.group
        dtype = "float32" if self.filter_steps is None else "int32"
        in_block = self.blocks // int(self.weights.shape[2])
        with loop(self.blocks // vectors) as panel, loop(self.count // rows) as part:
            tile = RegisterTile(rows, vectors, lanes, self.cpu, self.format, dtype)
            top, left, zero = part * rows, panel * vectors, as_expr(0)
            tile.fill(lambda *_: 0)
            # The weights and their steps are contiguous, so their second index reaches every point.
            with loop(self.depth // group) as c:
                tile.multiply_add(
                    lambda row, _: self.values[point, top + row, c * group],
                    lambda vector, lane: self.weights[
                        zero,
                        point,
                        (left + vector) // in_block,
                        c,
                        (left + vector) % in_block * lanes * group + lane,
                    ],
                )

            def put(row: Expr, vector: Expr, lane: Expr, total: Expr) -> None:
                column = (left + vector) * lanes + lane
                if self.filter_steps is not None:
                    total = total.astype("float32") * self.filter_steps[zero, point, column]
                    total *= self.steps[point, top + row]
                store(self.products, (point, top + row, column), total)

            tile.drain(put)

    def interpolate(self, patch: Expr, n: Expr, top: Expr, left: Expr) -> None:
        """A last, partial vector of filters overlaps the one before it."""
        lanes, filters = self.lanes, self.result.stage.size(self.result.stage.spatial[-1:])
        image = [held(index) for index in coordinates(n, self.images)]
        sides = zip(self.sides, (top, left), strict=True)
        inside = [held(tirx.min(side - start, self.tile)) for side, start in sides]
        tiles = scratch([self.tile, self.tile, filters], "float32")

        def first_of(block: Expr) -> Expr:
            return tirx.min(block * lanes, filters - lanes) if filters % lanes else block * lanes

        with loop(-(-filters // lanes)) as block:
            first = first_of(block)
            self.transform(
                backward(self.tile),
                lambda i, j, lane: self.products[i * self.size + j, patch, first + lane],
                lambda i, j, lane, value: store(tiles, (i, j, first + lane), value),
            )
        last = self.epilogue or self.result
        with (
            loops(inside) as (i, j),
            loop(-(-filters // lanes)) as block,
            loop(lanes, "vectorized") as lane,
        ):
            column = first_of(block) + lane
            at, value = dict(enumerate((*image, top + i, left + j, column))), tiles[i, j, column]
            last.store(at, last.value(at, self.result.buffer, value) if self.epilogue else value)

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
