"""The kind of kernel that rounds a layer's input: rows with a step each, or whole images."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import tvm
from tvm import relax, te, tirx

from tunebook._ir.analysis import Stage, find
from tunebook._ir.formulas import ceiling, formulas_of
from tunebook._ir.kernel_calls import call_kernel
from tunebook._ir.statements import (
    Expr,
    Variable,
    as_expr,
    coordinates,
    held,
    loop,
    scratch,
    store,
    when,
)
from tunebook._kernels.formats.table import Format
from tunebook._kernels.kind import Kind, reserved, settings_of
from tunebook._kernels.operands import Operand
from tunebook._kernels.rounding.rows import Rows, measure, round_row, round_rows, scales_of
from tunebook._kernels.rounding.stages import KIND, TOLERANCE, rounded
from tunebook._kernels.sketch import Point, at_most
from tunebook._tvm.processor import Cpu

# A job should have about this many elements, and fewer in all are not worth other threads.
_JOB_ELEMENTS, _LEAST_PARALLEL = 2**13, 2**13


def emit_rounded(
    builder: Any, tensor: Any, operand: Operand, format: Format, padding: Sequence[int] | None
) -> list[Any]:
    """Emit the kernel for ``stages.rounded``, which reads ``tensor`` as ``operand``."""
    data, inputs = operand.as_stage(tensor)
    settings = {"padding": padding, "tolerance": TOLERANCE}
    results = rounded(data, format, padding)
    func = reserved(te.create_prim_func([*inputs, *results], "int64"), KIND, **settings)
    variables = find([x.shape for x in (data, *inputs)], tvm.ir.Var)
    whole = builder.emit(call_kernel(builder, func, operand.sources, variables, "round"))
    return [builder.emit(relax.TupleGetItem(whole, place)) for place in range(len(results))]


class Rounding(Kind):
    name = family = KIND
    serves_any_size = True

    def __init__(self, stages: list[Stage], cpu: Cpu) -> None:
        self._data, self._lanes = stages[0], cpu.lanes(4)
        # A job takes so many groups, of as many rows as a vector has lanes.
        self.knobs = {"groups": [1, 2, 4, 8, 16, 32], "parallel": [0, 1]}

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        data = [formula.stage for formula in formulas_of(func) if formula.name == "source"]
        return [cls(data, cpu)] if settings_of(func) else []

    def guesses(self) -> list[Point]:
        group = self._lanes * (self._data.extents[-1] or 1)
        groups = at_most(self.knobs["groups"], _JOB_ELEMENTS / group)
        return [{"groups": groups, "parallel": int(self._data.size() >= _LEAST_PARALLEL)}]

    @staticmethod
    def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
        writer = _Writer(func, point, cpu)
        padding = settings_of(func)["padding"]
        writer.write_rows() if padding is None else writer.write_images(padding)


class _Writer:
    def __init__(self, func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
        by_name = {formula.name: formula for formula in formulas_of(func)}
        self.data, self.whole = by_name["source"], by_name["whole"]
        self.scales = [by_name[name] for name in ("steps", "zeros") if name in by_name]
        self.axes = self.data.stage.spatial[:-1]
        self.sizes = tuple(f.stage.extents[-1] or 0 for f in (self.data, self.whole))
        self.lanes, self.groups, self.dtype = cpu.lanes(4), point["groups"], self.whole.dtype
        self.kind = "parallel" if point["parallel"] else "serial"

    def row(self, at: Sequence[Expr]) -> Callable[[Expr], Expr]:
        place = dict(enumerate(map(held, at)))
        return lambda entry: self.data.value(place | {len(at): entry})

    def put(self, at: Sequence[Expr]) -> Callable[[Expr, Expr], None]:
        place = dict(enumerate(map(held, at)))
        return lambda entry, value: self.whole.store(place | {len(at): entry}, value)

    def in_groups(self, job: Expr, count: Expr, write: Callable[[Expr, Expr], None]) -> None:
        """Call ``write(first, number)`` for each group of a job's rows, of ``count`` in all."""
        start = job * (self.groups * self.lanes)
        with loop(tirx.min(ceiling(count - start, self.lanes), self.groups)) as group:
            first = held(start + group * self.lanes)
            write(first, held(tirx.min(count - first, self.lanes)))

    def write_rows(self) -> None:
        extents, count = self.data.extents(self.axes), self.data.count(self.axes)

        def write_group(first: Expr, number: Expr) -> None:
            def put(row: Expr, scales: list[Expr]) -> Callable[[Expr, Expr], None]:
                at = list(map(held, coordinates(first + row, extents)))
                for formula, scale in zip(self.scales, scales, strict=True):
                    formula.store(dict(enumerate(at)), scale)
                return self.put(at)

            rows: Rows = lambda row: self.row(coordinates(first + row, extents))  # noqa: E731
            round_rows(rows, number, (self.sizes[0], self.sizes[1]), put, self.dtype, self.lanes)

        with loop(ceiling(count, self.groups * self.lanes), self.kind) as job:
            self.in_groups(job, count, write_group)

    def write_images(self, padding: Sequence[int]) -> None:
        images, pixels = self.data.extent(0), self.data.count(self.axes[1:])
        jobs = ceiling(pixels, self.groups * self.lanes)
        largest = scratch([images * jobs + 1, len(self.scales)], "float32", is_shared=True)
        with loop(images * jobs, self.kind) as job:
            self.measure_job(largest, job, *map(held, coordinates(job, [images, jobs])))
        with loop(images) as image:
            measures = [Variable(0, "float32") for _ in self.scales]
            with loop(jobs) as job:
                for number, own in enumerate(measures):
                    own.set(tirx.max(own.value, largest[image * jobs + job, as_expr(number)]))
            found = scales_of([own.value for own in measures], self.dtype)
            for formula, scale in zip(self.scales, found, strict=True):
                formula.store({0: image}, scale)
        self.round_images(padding)

    def measure_job(self, largest: Any, job: Expr, image: Expr, part: Expr) -> None:
        sides, lanes = self.data.extents(self.axes[1:]), self.lanes
        so_far = scratch([len(self.scales), lanes], "float32")
        with loop(len(self.scales)) as number, loop(lanes, "vectorized") as lane:
            store(so_far, (number, lane), 0)

        def write_group(first: Expr, count: Expr) -> None:
            def pixel(row: Expr) -> Callable[[Expr], Expr]:
                return self.row([image, *coordinates(first + tirx.min(row, count - 1), sides)])

            for number, own in enumerate(measure(pixel, self.sizes[0], lanes, self.dtype)):
                with loop(lanes, "vectorized") as lane:
                    at = as_expr(number), lane
                    store(so_far, at, tirx.max(so_far[at], own[lane]))

        self.in_groups(part, self.data.count(self.axes[1:]), write_group)
        with loop(len(self.scales)) as number:
            store(largest, (job, number), 0)
            with loop(lanes) as lane:
                store(largest, (job, number), tirx.max(largest[job, number], so_far[number, lane]))

    def round_images(self, padding: Sequence[int]) -> None:
        """A job takes a stretch of one line of the padded image."""
        *outer, width = self.whole.extents(self.axes)
        length = self.groups * self.lanes
        extents = [*outer, ceiling(width, length)]
        with loop(self.whole.count(self.axes[:-1]) * extents[-1], self.kind) as job:
            *line, part = map(held, coordinates(job, extents))
            step, *zero = (formula.buffer[line[0]] for formula in self.scales)
            scales = [Variable(1 / step, "float32").value, *zero]
            with loop(tirx.min(width - part * length, length)) as pixel:
                at = [*line, part * length + pixel]
                source = [at[0], *(i - before for i, before in zip(at[1:], padding, strict=False))]
                pairs = list(zip(source, self.data.extents(self.axes), strict=True))[1:]
                inside = tirx.all(*(tirx.And(i >= 0, i < size) for i, size in pairs))
                for is_inside in (True, False) if any(padding) else (True,):
                    with when(inside if is_inside else tirx.Not(inside)):
                        value = self.row(source) if is_inside else None
                        sizes = self.sizes[0], self.sizes[1]
                        round_row(value, sizes, scales, self.put(at), self.dtype, 4 * self.lanes)
