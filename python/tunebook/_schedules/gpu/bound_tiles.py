"""Stock's tiles for a GPU, within what a block can hold."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import tvm
from tvm.target import Target

from tunebook._ir.analysis import Stage, describe
from tunebook._kernels.sketch import Point, at_most
from tunebook._schedules.gpu.limits import Limits
from tunebook._schedules.traced import Traced

# Stock's post-processing refuses more.
_MOST_VIRTUAL_THREADS = 8
# More values than this for each thread spill out of its registers.
_MOST_ACCUMULATORS = 128


class BoundTiles(Traced):
    """One of stock's sketches for a GPU, less the points that a block could not hold.

    Stock tiles a spatial loop into blocks, virtual threads, threads and two inner levels, and a
    reduction into steps and two inner levels. Each step's operands are copied to shared memory.
    """

    def __init__(self, trace: Any, mod: tvm.IRModule, target: Target) -> None:
        super().__init__(trace, lanes=1)
        self._limits = Limits.of(target)
        self._tiles = [knob for knob in self.knobs if knob.startswith("tile")]
        self._stage = next(filter(self._is_tiled, describe(mod["main"]) or ()), None)
        # Operands are fetched one value at a time, which suits every size.
        first = {k: v[0] for k, v in self.knobs.items() if self._is_fetch_width(k)}
        self._guesses = [self._start | first]
        if self._stage is not None:
            ranked = sorted(filter(self.allowed, self._drafts(self._guesses[0])), key=self._promise)
            self._guesses = ranked[:3]

    def _is_fetch_width(self, knob: str) -> bool:
        if not knob.startswith("choice"):
            return False
        variable = self._instructions[int(knob.removeprefix("choice"))][3][0]
        return any(variable in i[1] and "fetch" in str(i[2]) for i in self._instructions)

    def _is_tiled(self, stage: Stage) -> bool:
        levels = [3 if axis in stage.reduced else 5 for axis in range(len(stage.extents))]
        tiles = [self._start[knob] for knob in self._tiles]
        return [(math.prod(t), len(t)) for t in tiles] == list(
            zip(stage.extents, levels, strict=True)
        )

    def _usage(self, point: Point) -> tuple[int, int, int, int]:
        """Return threads, virtual threads, each thread's results, and the least shared bytes."""
        assert self._stage is not None
        tiles = [point[knob] for knob in self._tiles]
        spatial = [tiles[axis] for axis in self._stage.spatial]
        threads, virtual = (math.prod(tile[level] for tile in spatial) for level in (2, 1))
        results = virtual * math.prod(tile[3] * tile[4] for tile in spatial)
        shared = 0
        for read in self._stage.reads:
            # A window's axes overlap the spatial ones, so only the larger of the two is certain.
            mixed = [axis for axis in read.strides if axis not in read.plain]
            plain = [axis for axis in read.strides if axis in read.plain]
            own, window = (
                math.prod(math.prod(tiles[a][1:]) for a in mixed if (a in self._stage.reduced) == r)
                for r in (False, True)
            )
            size = math.prod(math.prod(tiles[axis][1:]) for axis in plain) * max(own, window)
            shared += read.item_bytes * size
        return threads, virtual, results, shared

    def allowed(self, point: Point) -> bool:
        if self._stage is None:
            return True
        threads, virtual, results, shared = self._usage(point)
        fewest = (
            self._limits.warp
            if self._stage.size(self._stage.spatial) > 2 * self._limits.warp
            else 1
        )
        return (
            fewest <= threads <= self._limits.threads
            and virtual <= _MOST_VIRTUAL_THREADS
            and results <= _MOST_ACCUMULATORS
            and shared <= self._limits.shared_bytes
        )

    def _drafts(self, start: Point) -> Iterator[Point]:
        """Yield tilings that give threads and a few results each to the last three long axes."""
        assert self._stage is not None
        stage, choices = self._stage, []
        long = [axis for axis in stage.spatial if stage.extents[axis] != 1][-3:]
        deepest = max(stage.reduced, key=lambda axis: stage.size([axis]), default=None)
        for axis, knob in enumerate(self._tiles):
            tilings = self.knobs[knob]
            if axis in stage.reduced:
                most = 16 if axis == deepest else 3
                inner = at_most([t[2] for t in tilings], most)
                choices.append([(stage.size([axis]) // inner, 1, inner)])
            else:
                plain = (t for t in tilings if t[1] == t[3] == 1 and t[4] in (1, 2, 4))
                choices.append(
                    [t for t in plain if t[2] * t[4] == 1 or (axis in long and t[2] <= 64)]
                )
        for tiles in itertools.islice(itertools.product(*choices), 20_000):
            yield start | dict(zip(self._tiles, tiles, strict=True))

    def _promise(self, point: Point) -> float:
        """Lower is better: about 128 threads with 16 results each, and much work for each byte."""
        threads, _, results, shared = self._usage(point)
        distance = abs(math.log(threads / 128)) + abs(math.log(results / 16)) / 2
        # Neighbouring threads should write neighbouring addresses, in whole warps.
        across = [point[knob][2] for knob in self._tiles if len(point[knob]) == 5][-1]
        waste = (threads % self._limits.warp > 0) / 2 + max(0, math.log(8 / across)) / 2
        return distance + waste + math.log(shared / (threads * results))
