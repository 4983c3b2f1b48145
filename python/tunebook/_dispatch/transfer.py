"""Fits a donor's decisions to the sketches of another kernel."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tunebook._records.old_tiles import Extents, Tiling, extents_of
from tunebook._schedules.backends import Point, Sketch, Traced
from tunebook._schedules.cpu.rows import Rows
from tunebook._schedules.cpu.tile_shape import TileShape
from tunebook._schedules.cpu.tiles import Tiles

# How much worse the cycle count may find a borrowed point, beside the default, than it found the
# donor beside the donor's default. Beyond that the tile is changed, as little as will do.
_SLACK = 1.05
# Decisions that were not measured with our sketches have no such record to go by.
_FOREIGN_SLACK = 1.1


def nearest(values: Sequence[Any], wanted: float) -> Any:
    return min(values, key=lambda value: abs(math.log((value + 0.5) / (wanted + 0.5))))


def carry(donor: Sketch, point: Point, sketch: Sketch) -> Point | None:
    """Return the point that is most like the donor's, be it good or bad for this kernel."""
    if isinstance(donor, Traced) and isinstance(sketch, Traced):
        return _carry_decisions(point, sketch)
    if (donor.name, donor.family) != (sketch.name, sketch.family):
        return None
    carried = dict(sketch.guesses()[0])
    for knob in carried.keys() & point.keys():
        is_whole = knob in ("chunk", "depth") and point[knob] == donor.knobs[knob][-1]
        values = sketch.knobs[knob]
        carried[knob] = values[-1] if is_whole else nearest(values, point[knob])
    if isinstance(donor, Rows) and isinstance(sketch, Rows) and sketch.steps > donor.steps:
        carried["parallel"] = 1  # a kernel too small for threads says nothing of a larger one
    return sketch.settled(carried)


def fit(donor: Sketch, point: Point, sketch: Sketch) -> Point | None:
    """Return a point like the donor's that should be no slower than the kernel's default."""
    carried = carry(donor, point, sketch)
    if carried is None or not (isinstance(donor, Tiles) and isinstance(sketch, Tiles)):
        return carried
    behind = max(1, donor.model.cycles(donor.settled(point)) / donor.cycles)
    return _within(sketch, carried, _SLACK * behind)


def _within(sketch: Tiles, wanted: Point, slack: float) -> Point | None:
    model = sketch.model
    fits = (p for p in _ever_further(sketch, wanted) if model.cycles(p) <= slack * sketch.cycles)
    return next(fits, None)


def _ever_further(sketch: Tiles, wanted: Point) -> Iterator[Point]:
    """Yield allowed points: the one wanted, its tile blocked anew, then ever more distant tiles."""
    model, default = sketch.model, sketch.guesses()[0]
    if model.allowed(wanted):
        yield wanted

    def distance(tile: tuple[int, int]) -> float:
        return abs(math.log(tile[0] / wanted["rows"])) + abs(math.log(tile[1] / wanted["vectors"]))

    tiles = [
        (rows, vectors) for rows in sketch.knobs["rows"] for vectors in sketch.knobs["vectors"]
    ]
    for rows, vectors in sorted(tiles, key=distance):
        for unroll in dict.fromkeys([wanted["unroll"], default["unroll"]]):
            if point := model.around({"rows": rows, "vectors": vectors, "unroll": unroll}):
                yield point


def _roles(shape: TileShape) -> dict[int, str]:
    """Name each spatial axis by the operands that it runs over. The data is the first."""
    data, weights = shape.anchor.reads[0].strides, shape.anchor.reads[-1].strides
    return {
        axis: "columns" if axis not in data else "shared" if axis in weights else "rows"
        for axis in shape.anchor.spatial
    }


def extents(shape: TileShape) -> Extents:
    anchor, roles = shape.anchor, _roles(shape)
    shared, rows, columns = (
        anchor.size([axis for axis in roles if roles[axis] == role])
        for role in ("shared", "rows", "columns")
    )
    return extents_of(shared, rows, columns, [anchor.size([axis]) for axis in anchor.reduced])


def translate(tiling: Tiling, sketch: Tiles, *, is_measured: bool) -> Point | None:
    """Turn another tool's tiles into a point. One that will be measured may look slow."""
    shape, roles = sketch.shape, _roles(sketch.shape)
    across, wider = getattr(tiling, roles[shape.vector])
    down, taller = (1, 1) if shape.row is None else getattr(tiling, roles[shape.row])
    if shape.row is not None and roles[shape.row] == roles[shape.vector]:
        down, taller = 1, 1
    # The next level joins the tile where the innermost alone would leave most registers idle.
    room = sketch.cpu.registers * 3 // 4
    across *= wider if across * wider * down <= room * shape.lanes else 1
    vectors = nearest(sketch.knobs["vectors"], across / shape.lanes)
    rows = nearest(sketch.knobs["rows"], down * (taller if down * taller * vectors <= room else 1))
    steps = tiling.steps
    if tiling.unroll is not None:
        steps = min(steps, max(1, tiling.unroll // (rows * vectors)))
    tile = {"rows": rows, "vectors": vectors, "unroll": nearest(sketch.knobs["unroll"], steps)}
    wanted = sketch.model.around(tile) or sketch.guesses()[0] | tile
    return _within(sketch, sketch.settled(wanted), math.inf if is_measured else _FOREIGN_SLACK)


def tiling_of(donor: Traced, point: Point, shape: TileShape) -> Tiling | None:
    """Read the tiles of one of stock's traces, given the shape of the kernel that it is for."""
    anchor, roles = shape.anchor, _roles(shape)
    tiles = [value for value in point.values() if isinstance(value, tuple)]
    sizes = [anchor.size([axis]) for axis in range(len(anchor.extents))]
    if [math.prod(tile) for tile in tiles[: len(sizes)]] != sizes:
        return None
    long = [axis for axis in anchor.spatial if sizes[axis] > 1 and len(tiles[axis]) > 1]
    by_role: dict[str, Any] = {roles[axis]: (tiles[axis][-1], tiles[axis][-2]) for axis in long}
    steps = math.prod(tiles[axis][-1] for axis in anchor.reduced)
    return Tiling(**by_role, steps=steps, unroll=donor.unrolling(point))


def _carry_decisions(point: Point, sketch: Traced) -> Point | None:
    """Match the decisions of two traces in order. Tiles keep their inner factors where they can."""

    def of_kind(knobs: Any, kind: str) -> list[str]:
        return [knob for knob in knobs if knob.rstrip("0123456789") == kind]

    carried = dict(sketch.guesses()[0])
    theirs, ours = of_kind(point, "tile"), of_kind(carried, "tile")
    if [len(point[knob]) for knob in theirs] != [len(carried[knob]) for knob in ours]:
        return None
    for source, knob in zip(theirs, ours, strict=True):

        def distance(tiling: tuple[int, ...], wanted: tuple[int, ...] = point[source]) -> Any:
            return [abs(math.log(a / b)) for a, b in zip(tiling[::-1], wanted[::-1], strict=True)]

        carried[knob] = min(sketch.knobs[knob], key=distance)
    for kind in ("choice", "location", "parallel", "vectorize"):
        theirs, ours = of_kind(point, kind), of_kind(carried, kind)
        for source, knob in zip(theirs, ours, strict=True) if len(theirs) == len(ours) else ():
            if point[source] in sketch.knobs[knob]:
                carried[knob] = point[source]
    return carried
