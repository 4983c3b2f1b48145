"""Writes parallel, vectorised loops for stages that have no register tile, whatever their sizes.

Each line of a stage runs in whole vectors, and what is left of it runs element by element.
"""

import contextlib
from collections.abc import Callable, Sequence

from tvm import tirx

from tunebook._ir.analysis import Stage, constant
from tunebook._ir.formulas import Formula, Place
from tunebook._ir.statements import Expr, coordinates, is_equal, loop, loops, scratch, store
from tunebook._kernels.rows.layout import runs_along_memory, shared_axes
from tunebook._kernels.rows.merging import with_long_lines
from tunebook._tvm.processor import Cpu

# Less work than this is not worth waking other threads for.
_LEAST_PARALLEL = 2**14
# A parallel step finds its indices by dividing, so it should have at least this many elements.
_LEAST_STEP = 256
# What a symbolic extent is taken to be, in deciding whether to use threads.
_LIKELY_EXTENT = 256
_COMBINERS = (tirx.Add, tirx.Mul, tirx.Max, tirx.Min)


def write_lines(formulas: Sequence[Formula], cpu: Cpu, vectors: int, may_be_parallel: bool) -> None:
    """Stages that need only the same row of each other run row by row, while it is in cache."""
    shared = _shared_axes(formulas) if formulas else 0
    if shared and formulas[-1].long(range(shared)):
        _write_group(formulas, range(shared), cpu, vectors, may_be_parallel)
        return
    for formula in map(with_long_lines, formulas):
        rows = [
            a for a in formula.long(formula.stage.spatial)[:-1] if a not in formula.stage.selectors
        ]
        _write_group([formula], rows, cpu, vectors, may_be_parallel)


def _likely(formula: Formula, axes: Sequence[int]) -> int:
    count = 1
    for axis in axes:
        count *= formula.stage.extents[axis] or _LIKELY_EXTENT
    return count


def _write_group(
    formulas: Sequence[Formula], rows: Sequence[int], cpu: Cpu, vectors: int, may_be_parallel: bool
) -> None:
    last = formulas[-1]
    work = sum(_likely(f, range(len(f.stage.extents))) for f in formulas)
    kind = "parallel" if may_be_parallel and work >= _LEAST_PARALLEL else "serial"
    outer, inner = last.long(rows), list[int]()
    if not outer:
        _write_stage(last, {}, cpu, vectors, kind)
        return
    while len(outer) > 1 and (kind == "serial" or work // _likely(last, outer) < _LEAST_STEP):
        inner.insert(0, outer.pop())
    with loop(last.count(outer), kind) as step, loops(last.extents(inner)) as rest:
        indices = [*coordinates(step, last.extents(outer)), *rest]
        for formula in formulas:
            _write_stage(formula, dict(zip(outer + inner, indices, strict=True)), cpu, vectors)


def _write_stage(
    formula: Formula, row: Place, cpu: Cpu, vectors: int, kind: str = "serial"
) -> None:
    stage = formula.stage
    spatial = [axis for axis in formula.long(stage.spatial) if axis not in row]
    reduced, lanes = formula.long(stage.reduced), cpu.lanes(max(stage.write.item_bytes, 4))
    if _keeps_partials(formula, reduced, lanes):
        with loop(formula.count(spatial), kind) as step:
            indices = coordinates(step, formula.extents(spatial))
            place = {**row, **dict(zip(spatial, indices, strict=True))}
            _write_sum_of_lanes(formula, place, reduced, lanes * vectors)
        return
    if not spatial:
        _write_run(formula, lambda _: row, reduced, 1)
        return
    *outer, axis = spatial
    with contextlib.ExitStack() as nest:
        # Unrolling an axis that selects the formula settles the choice while compiling.
        kinds = ("unroll" if own in stage.selectors else "serial" for own in outer)
        indices = [
            nest.enter_context(loop(*own))
            for own in zip(formula.extents(outer), kinds, strict=True)
        ]
        line = {**row, **dict(zip(outer, indices, strict=True))}

        def run(start: Expr, width: int) -> None:
            _write_run(formula, lambda lane: {**line, axis: start + lane}, reduced, width)

        widths = [lanes * vectors, lanes] if reduced and vectors > 1 else [lanes]
        _in_runs(formula.extent(axis), widths, run, kind)


def _in_runs(
    extent: Expr, widths: Sequence[int], run: Callable[[Expr, int], None], kind: str = "serial"
) -> None:
    """Cover an extent with runs of each width in turn, and then with whatever is left."""
    done, size = extent * 0, constant(extent)
    for width in widths:
        count = tirx.truncdiv(extent - done, width)
        if constant(count) != 0:
            with loop(count, kind) as step:
                run(done + step * width, width)
        done, kind = done + count * width, "serial"
    if size is None:
        with loop(extent - done) as step:
            run(done + step, 1)
    elif left := size % widths[-1]:
        run(done, left)


def _write_run(
    formula: Formula, place_of: Callable[[Expr], Place], reduced: Sequence[int], width: int
) -> None:
    """Compute ``width`` neighbouring results."""

    def lanes() -> Expr:
        return loop(formula.index(width), "vectorized" if width > 1 else "serial")

    if formula.block.init is None:
        with lanes() as lane:
            formula.store(place_of(lane), formula.value(place_of(lane)))
        return
    with loop(1):  # a scope for the totals
        totals = scratch([width], formula.dtype)
        with lanes() as lane:
            store(totals, lane, formula.first_value(place_of(lane)))
        with loops(formula.extents(reduced)) as steps, lanes() as lane:
            place = {**place_of(lane), **dict(zip(reduced, steps, strict=True))}
            store(totals, lane, formula.value(place, formula.buffer, totals[lane]))
        with lanes() as lane:
            formula.store(place_of(lane), totals[lane])


def _keeps_partials(formula: Formula, reduced: Sequence[int], lanes: int) -> bool:
    """Tell whether a reduction may keep a partial result in each lane, and should."""
    value = formula.block.body.value
    if not reduced or not isinstance(value, _COMBINERS) or formula.block.init is None:
        return False
    own = [getattr(side, "source", None) for side in (value.a, value.b)]
    is_plain = any(source is not None and source.same_as(formula.buffer) for source in own)
    return is_plain and runs_along_memory(formula.stage, lanes)


def _write_sum_of_lanes(formula: Formula, place: Place, reduced: Sequence[int], width: int) -> None:
    *outer, axis = reduced
    combine, first = type(formula.block.body.value), formula.first_value(place)
    partials = scratch([width], formula.dtype)
    with loop(formula.index(width), "vectorized") as lane:
        # A sum or a product must take its first value in once, and a maximum may take it often.
        neutral = {tirx.Add: 0, tirx.Mul: 1}.get(combine)
        store(partials, lane, first if neutral is None else neutral)

    with loops(formula.extents(outer)) as steps:

        def run(start: Expr, count: int) -> None:
            with loop(formula.index(count), "vectorized" if count > 1 else "serial") as lane:
                at = {**place, **dict(zip(outer, steps, strict=True)), axis: start + lane}
                store(partials, lane, formula.value(at, formula.buffer, partials[lane]))

        _in_runs(formula.extent(axis), [width], run)
    while width := width // 2:
        with loop(formula.index(width), "vectorized") as lane:
            store(partials, lane, combine(partials[lane], partials[lane + width]))
    formula.store(place, combine(first, partials[formula.index(0)]))


def _shared_axes(formulas: Sequence[Formula]) -> int:
    last, by_index = formulas[-1], {formula.stage.index: formula for formula in formulas}

    def suits(stage: Stage, axis: int) -> bool:
        is_outer = axis < len(last.stage.spatial) - 1
        return is_outer and is_equal(by_index[stage.index].extent(axis), last.extent(axis))

    return shared_axes([formula.stage for formula in formulas], suits)
