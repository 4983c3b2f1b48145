"""Writes the loops of the pairs sketch::

parallel jobs: a panel of lanes, at one index of any batch axes
  pack what the lanes would have to gather
  tiles of rows, if the result is a matrix
    the reductions, and their producers
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import find
from tunebook._ir.statements import (
    Expr,
    coordinates,
    held,
    loop,
    loops,
    scalar,
    scratch,
    store,
    substituted,
    when,
)
from tunebook._kernels.fused import nans
from tunebook._kernels.fused.definitions import SHORT, Definition, index_dtype
from tunebook._kernels.fused.values import Element, Expansion, Tile, TileWriter, elements
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu

# Short axes of the result are unrolled up to this many elements together.
_MOST_UNROLLED = 9
# A packed panel has at most this many elements.
_LARGEST_PANEL = 2**18
_JOBS_PER_CORE = 4
# Scanning an input for NaN must be paid for by this many minima for each of its elements.
_SCAN_COST = 48
# Inputs with NaN are rare, so their loops should take little time to build.
_SMALL_TILE = {"rows": 2, "vectors": 2, "unroll": 1}


def write_group(
    stored: Sequence[Definition], fused: Sequence[Definition], lanes: int, point: Point, cpu: Cpu
) -> None:
    """Compute stages of one shape into their buffers."""
    axes = [tirx.Var("axis", index_dtype(stored)) for _ in stored[0].shape]
    exact = Expansion(fused, axes)
    for own in stored:
        exact.value(own, axes)
    stages = [*(own for own in fused if own in exact.stages), *stored]
    inputs = list(dict.fromkeys(load.source for load in exact.loads))
    extremes = sum(own.work * nans.count_extremes(own.updates) for own in stages)
    is_worth_a_scan = extremes >= _SCAN_COST * sum(math.prod(map(int, x.shape)) for x in inputs)
    if not (extremes and is_worth_a_scan and (safe := nans.safe_inputs(stages))):
        _write_jobs(stored, exact, lanes, point, cpu)
        return
    scan = nans.Scan(safe, lanes)
    for buffer in inputs:
        scan.add_all(buffer)
    is_safe = scan.is_clean()
    with when(is_safe):
        one = scan.hidden_one() if point.get("fma") else None
        plain = Expansion(fused, axes, lambda formula, _: nans.with_plain_extremes(formula, one))
        _write_jobs(stored, plain, lanes, point, cpu)
    with when(tirx.Not(is_safe)):
        _write_jobs(stored, exact, lanes, point | _SMALL_TILE, cpu)


def _write_jobs(
    stored: Sequence[Definition], expansion: Expansion, lanes: int, point: Point, cpu: Cpu
) -> None:
    axes = expansion.axes
    sizes, dtype = dict(zip(axes, stored[0].shape, strict=True)), index_dtype(stored)
    values = [expansion.value(own, axes) for own in stored]
    *others, lane = [axis for axis in axes if sizes[axis] > SHORT] or [None]
    row = others[-1] if others and _shares_vectors(expansion, others[-1], lane) else None
    counts = {} if row is None else {row: min(point["rows"], sizes[row])}
    unrolled = 1
    for axis in reversed(axes):
        if sizes[axis] <= SHORT and unrolled * sizes[axis] <= _MOST_UNROLLED:
            counts[axis], unrolled = sizes[axis], unrolled * sizes[axis]
    columns = sizes.get(lane, 1)
    lanes = min(lanes, 1 << columns.bit_length() - 1)
    vectors = min(point["vectors"], columns // lanes)
    widths = dict.fromkeys(axes, 1) | counts | ({} if lane is None else {lane: vectors * lanes})
    tiles = {axis: -(-sizes[axis] // widths[axis]) for axis in axes}
    row_tiles = tiles.pop(row, 1)
    chunks = min(row_tiles, -(-_JOBS_PER_CORE * cpu.cores // math.prod(tiles.values())))
    jobs = [scalar(count, dtype) for count in (*tiles.values(), chunks)]
    buffers = [buffer for own in stored for buffer in own.buffers]

    def start(axis: Expr, tile: Expr) -> Expr:
        """A last, partial tile overlaps the one before it, and stores the same values again."""
        if widths[axis] == sizes[axis]:
            return scalar(0, dtype)
        first = tile * widths[axis]
        is_whole = sizes[axis] % widths[axis] == 0
        return held(first if is_whole else tirx.min(first, sizes[axis] - widths[axis]))

    def put(number: int, element: Element, value: Expr) -> None:
        store(buffers[number], tuple(element.place[axis] for axis in axes), value)

    is_parallel = point["parallel"] and math.prod(tiles.values()) * chunks > 1
    with loop(math.prod(jobs), "parallel" if is_parallel else "serial") as job:
        *numbers, chunk = coordinates(job, jobs)
        starts = {axis: start(axis, n) for axis, n in zip(tiles, numbers, strict=True)}
        panels = _Panels(expansion, Tile(starts, lane, vectors, lanes, counts), row)
        steps = point["rows"] if row is None else 1
        writer = TileWriter(expansion, panels.read, point["unroll"], steps)
        first, each = held(chunk * -(-row_tiles // chunks)), -(-row_tiles // chunks)
        with loop(held(tirx.min(scalar(each, dtype), row_tiles - first))) as number:
            starts |= {} if row is None else {row: start(row, first + number)}
            writer.write(values, Tile(starts, lane, vectors, lanes, counts), put)


def _shares_vectors(expansion: Expansion, axis: Expr, lane: Expr) -> bool:
    """Tell whether an axis suits a tile's rows: whether its indices reduce the same vectors."""
    reduced = (expansion.variables_in(load) for load in expansion.loads)
    vectors = [own for own in reduced if lane in own]
    is_nested = any(expansion.depths.values())
    return not is_nested and any(axis not in own for own in vectors)


class _Panels:
    """Copies of the operands of one job's lanes, in which each vector is contiguous."""

    def __init__(self, expansion: Expansion, tile: Tile, row: Expr | None) -> None:
        self._lane = tile.lane
        #: For each load, its panel and the dimensions that the panel has in full.
        self._packed: dict[Any, tuple[Any, list[int]]] = {}
        panels: dict[Any, Any] = {}
        fixed = tile.starts.keys() - tile.counts.keys()
        for load in expansion.loads:
            uses = [expansion.variables_in(index) for index in load.indices]
            along = [dim for dim, own in enumerate(uses) if tile.lane in own]
            free = [dim for dim, own in enumerate(uses) if not own <= fixed]
            shape = [*(int(load.source.shape[dim]) for dim in free), tile.vectors, tile.lanes]
            is_contiguous = along == [len(uses) - 1] and load.indices[-1].same_as(tile.lane)
            if (
                not along
                or set(along) & set(free)
                or find(list(load.indices), tvm.ir.TensorLoad)
                or math.prod(shape) > _LARGEST_PANEL
                or any(row in own for own in uses)
                or (is_contiguous and (row is None or not free))
            ):
                continue
            kept = [index for dim, index in enumerate(load.indices) if dim not in free]
            key = tuple(free), tvm_ffi.StructuralKey(tvm_ffi.Array([load.source, *kept]))
            if key not in panels:
                panels[key] = _pack(load, free, shape, tile)
            self._packed[tvm_ffi.StructuralKey(load)] = panels[key], free

    def read(self, load: Expr, element: Element) -> Expr:
        if (found := self._packed.get(tvm_ffi.StructuralKey(load))) is None:
            return load
        panel, free = found
        return panel[(*(load.indices[dim] for dim in free), *element.loops[self._lane])]


def _pack(load: Expr, free: list[int], shape: list[int], tile: Tile) -> Any:
    assert tile.lane is not None
    panel = scratch(shape, str(load.source.dtype))
    extents = [scalar(size, str(tile.lane.ty.dtype)) for size in shape[:-2]]
    with loops(extents) as outer, elements(tile, [tile.lane]) as element:
        moved = dict(zip(free, outer, strict=True))
        indices = [
            moved.get(dim, substituted(i, element.place)) for dim, i in enumerate(load.indices)
        ]
        store(panel, (*outer, *element.loops[tile.lane]), load.source[tuple(indices)])
    return panel
