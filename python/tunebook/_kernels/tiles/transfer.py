"""Fits the decisions of a donor, ours or another tool's, to the tiles sketch of a kernel."""

import math
from collections.abc import Iterator
from typing import Any

from tunebook._kernels.sketch import Point, Sketch, nearest
from tunebook._kernels.tiles.cost_model import TileModel
from tunebook._kernels.tiles.shape import TileShape
from tunebook._records.old_tiles import Extents, Tiling, extents_of

# How much worse the cycle count may find a borrowed point, beside the default, than it found the
# donor beside the donor's default. Beyond that the tile is changed, as little as will do.
_SLACK = 1.05
# Decisions that were not measured with our sketches have no such record to go by.
_FOREIGN_SLACK = 1.1


def fit(donor: TileModel, point: Point, model: TileModel, carried: Point) -> Point | None:
    """Return the point nearest to ``carried`` that suits the kernel as ``point`` did the donor."""
    behind = max(1, donor.cycles(donor.fitted(point)) / donor.fewest_cycles)
    usual = donor.guesses[0]
    changed = {knob: carried[knob] for knob in carried if point[knob] != usual[knob]}
    if changed and not changed.keys() & {"rows", "vectors"}:
        # The tile was only the rule's answer to the donor's sizes. What tuning found is the rest.
        departed = model.fitted(model.guesses[0] | changed)
        carried = departed if model.allowed(departed) else carried
    return _within(model, _evened(model, carried), _SLACK * behind)


def _evened(model: TileModel, point: Point) -> Point:
    """Share the rows evenly among as many tiles, if the last tile would be nearly empty."""
    tiles = math.ceil(model.shape.rows / point["rows"])
    even = point | {"rows": math.ceil(model.shape.rows / tiles)}
    is_better = model.allowed(even) and model.cycles(even) < model.cycles(point)
    return even if is_better else point


def with_tile(model: TileModel, point: Point) -> Point | None:
    tile = {knob: nearest(model.knobs[knob], point[knob]) for knob in ("rows", "vectors")}
    return _within(model, model.fitted(model.guesses[0] | tile), _SLACK)


def _within(model: TileModel, wanted: Point, slack: float) -> Point | None:
    fits = (
        p for p in _ever_further(model, wanted) if model.cycles(p) <= slack * model.fewest_cycles
    )
    return next(fits, None)


def _ever_further(model: TileModel, wanted: Point) -> Iterator[Point]:
    """Yield allowed points: the one wanted, its tile blocked anew, then ever more distant tiles."""
    default = model.guesses[0]
    if model.allowed(wanted):
        yield wanted

    def distance(tile: tuple[int, int]) -> float:
        return abs(math.log(tile[0] / wanted["rows"])) + abs(math.log(tile[1] / wanted["vectors"]))

    tiles = [(rows, vectors) for rows in model.knobs["rows"] for vectors in model.knobs["vectors"]]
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


def old_extents(shape: TileShape) -> list[Extents]:
    """Return the extents that an old record of this kernel may have."""
    anchor, roles = shape.anchor, _roles(shape)
    if len(anchor.reads) != 2:
        return []
    shared, rows, columns = (
        anchor.size([axis for axis in roles if roles[axis] == role])
        for role in ("shared", "rows", "columns")
    )
    reductions = [anchor.size([axis]) for axis in anchor.reduced]
    shared, rows, columns, reduced = extents_of(shared, rows, columns, reductions)
    # Packing rounds the columns up to whole vectors, so the record may have had fewer.
    is_packed = len(anchor.reads[1].plain) > len(anchor.reads[1].strides)
    spare = shape.lanes if is_packed else 1
    return [(shared, rows, columns - fewer, reduced) for fewer in range(spare)]


def translate(tiling: Tiling, model: TileModel, *, is_measured: bool) -> Point | None:
    """Turn another tool's tiles into a point. One that will be measured may look slow."""
    shape, roles = model.shape, _roles(model.shape)
    across, wider = getattr(tiling, roles[shape.vector])
    down, taller = (1, 1) if shape.row is None else getattr(tiling, roles[shape.row])
    if shape.row is not None and roles[shape.row] == roles[shape.vector]:
        down, taller = 1, 1
    # The next level joins the tile where the innermost alone would leave most registers idle.
    room = model.cpu.registers * 3 // 4
    across *= wider if across * wider * down <= room * shape.lanes else 1
    vectors = nearest(model.knobs["vectors"], across / shape.lanes)
    rows = nearest(model.knobs["rows"], down * (taller if down * taller * vectors <= room else 1))
    steps = tiling.steps
    if tiling.unroll is not None:
        steps = min(steps, max(1, tiling.unroll // (rows * vectors)))
    tile = {"rows": rows, "vectors": vectors, "unroll": nearest(model.knobs["unroll"], steps)}
    wanted = model.around(tile) or model.guesses[0] | tile
    return _within(model, model.fitted(wanted), math.inf if is_measured else _FOREIGN_SLACK)


def tiling_of(donor: Sketch, point: Point, shape: TileShape) -> Tiling | None:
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
