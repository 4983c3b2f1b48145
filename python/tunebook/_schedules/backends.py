"""Schedule spaces: our own sketches, stock's beside them, and the default schedule."""

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._errors import TunebookError
from tunebook._schedules import gpu
from tunebook._schedules.analysis import describe
from tunebook._schedules.cpu.rows import OuterLoops, Rows
from tunebook._schedules.cpu.tile_shape import tile_shapes
from tunebook._schedules.cpu.tiles import Tiles
from tunebook._schedules.sketch import Point, Sketch
from tunebook._schedules.traced import Traced
from tunebook._tvm import meta_schedule
from tunebook._tvm.targets import cpu_of, is_cpu, is_gpu

__all__ = [
    "Point",
    "Sketch",
    "Traced",
    "decodable",
    "default_schedule",
    "own_sketches",
    "stock_sketches",
]

# A sketch that the cycle count puts this far behind the best is not worth its trials.
_HOPELESS = 2.5


def own_sketches(mod: tvm.IRModule, target: Target) -> list[Sketch]:
    """Return our sketches for a kernel, the most promising first."""
    if is_gpu(target):
        return list(filter(None, [gpu.by_rule(mod, target), gpu.Threads(mod, target)]))
    if not is_cpu(target):
        return [OuterLoops()]
    stages, cpu = describe(mod["main"]), cpu_of(target)
    if stages is None:
        return [OuterLoops()]
    tiles = [Tiles(shape, cpu) for shape in tile_shapes(stages, cpu)]
    tiles = sorted((sketch for sketch in tiles if sketch.guesses()), key=lambda s: s.cycles)
    return [*(s for s in tiles if s.cycles <= _HOPELESS * tiles[0].cycles), Rows(stages, cpu)]


def decodable(mod: tvm.IRModule, target: Target) -> list[Sketch]:
    """Return those of our sketches that have decisions to carry from one kernel to another."""
    return [gpu.Threads(mod, target)] if is_gpu(target) else own_sketches(mod, target)


def stock_sketches(mod: tvm.IRModule, target: Target) -> list[Sketch]:
    if is_gpu(target):
        bound = (
            gpu.BoundTiles(trace, mod, target) for trace in meta_schedule.design_space(mod, target)
        )
        return [sketch for sketch in bound if sketch.guesses()]
    lanes = cpu_of(target).lanes(4) if is_cpu(target) else 4
    return [Traced(trace, lanes=lanes) for trace in meta_schedule.design_space(mod, target)]


def default_schedule(mod: tvm.IRModule, target: Target) -> Schedule:
    """Return the schedule that a kernel gets with no measuring."""
    for sketch in own_sketches(mod, target):
        try:
            return sketch.apply(mod, target, sketch.guesses()[0])
        except (RuntimeError, ValueError, TunebookError):
            continue  # TVM refused a step, and the next sketch asks less of it
    if is_gpu(target):
        return Schedule(mod)  # it has threads of its own, or else building will say what it lacks
    return OuterLoops().apply(mod, target, {"parallel": 1})
