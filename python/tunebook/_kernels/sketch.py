"""What every sketch is, and the scheduling steps that several of them take."""

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage, constant
from tunebook._kernels import knob_names
from tunebook._records.old_tiles import Extents, Tiling

#: The annotation of a loop whose last step is partial.
PEEL = "pragma_loop_partition_hint"

Point = dict[str, Any]


class Sketch(abc.ABC):
    """A family of schedules for one kernel, with a knob for each decision.

    A sketch holds plain data only, so that it can be sent to a worker.
    """

    name: str
    #: What kind of schedule it makes for what kind of kernel, whatever the sizes.
    family: str
    #: Each knob's values, in an order that puts similar programs side by side.
    #: A knob that a release adds lists first the value that does what the sketch did without it.
    knobs: dict[str, Sequence[Any]]
    #: Whether it follows a trace of another tool, such as stock MetaSchedule.
    is_stock = False
    #: Whether it has a register tile, and so can take the tile sizes of other tools.
    has_tiles = False
    #: Whether a point of it serves a whole range of sizes.
    serves_any_size = False
    #: Whether it goes before the sketches that the back end lists earlier, for this kernel.
    leads = False
    #: Why its schedules are slow for this kernel, if they are.
    shortcoming = ""
    #: A rough cost of its best guess, to compare it with other sketches of the same kernel.
    cycles = math.inf
    #: Whether its guesses rest on what is known of the hardware, so that a search should stay near.
    has_good_guesses = True
    #: It is used up after this many points in a row that repeat earlier programs.
    most_repeats = 40

    @abc.abstractmethod
    def guesses(self) -> list[Point]:
        """Return a few points that should be fast, the most promising first."""

    def allowed(self, point: Point) -> bool:
        """Tell, without building it, whether a point is worth a trial."""
        return True

    def settled(self, point: Point) -> Point:
        """Return the one point that stands for all those with the same program."""
        return point

    def features(self, point: Point) -> dict[str, Any]:
        """Describe a point to a rank model, by its decisions and the kernel's sizes.

        Stored models know features by name, so a name must keep its meaning.
        """
        return {"family": self.family, **point}

    def made(self, instructions: list[Any], variables: Mapping[str, str]) -> bool:
        """Tell this sketch's trace from that of another sketch which has the same knobs.

        ``variables`` gives the name that each knob's sample has in the instructions.
        """
        return True

    def carry(self, donor: "Sketch", point: Point) -> Point | None:
        """Return the point most like one of another kernel's sketch, be it good or bad here."""
        if (donor.name, donor.family) != (self.name, self.family):
            return None
        carried = dict(self.guesses()[0])
        for knob in carried.keys() & point.keys():
            carried[knob] = nearest(self.knobs[knob], point[knob])
        return carried

    def fit(self, donor: "Sketch", point: Point) -> Point | None:
        """Return a point like the donor's that should be no slower than the kernel's default."""
        return self.carry(donor, point)

    def with_tile(self, point: Point) -> Point | None:
        """Return a point near the ``rows`` and ``vectors`` of another sketch's, if one is fast."""
        return None

    def old_extents(self) -> list[Extents]:
        """Return the loop extents that an Ansor or AutoTVM record of this kernel may have."""
        return []

    def tiling_of(self, stock: "Sketch", point: Point) -> Tiling | None:
        """Read the tile sizes in a point of a stock sketch for this same kernel."""
        return None

    def translate(self, tiling: Tiling, *, is_measured: bool) -> Point | None:
        """Turn another tool's tile sizes into a point. One that will be measured may look slow."""
        return None

    def unrolling(self, point: Point) -> int | None:
        """Return the most statements that a point unrolls, if the sketch limits them."""
        return None

    @abc.abstractmethod
    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        """Schedule the kernel. The trace is complete, and replays in stock TVM."""

    def _begin(self, mod: tvm.IRModule, point: Point) -> tuple[Schedule, list[Any], dict[str, Any]]:
        """Return a schedule, its stages' blocks, and a sampled variable for each knob."""
        sch = Schedule(mod, seed=1)
        sampled = {
            knob: sch.sample_categorical(
                list(values), [1 / len(values)] * len(values), values.index(point[knob])
            )
            for knob, values in self.knobs.items()
        }
        root = sch.get_sblock(mod["main"].body.block.name_hint)
        blocks = list(sch.get_child_blocks(root))
        # Not on the root: after an annotation there, TVM's later steps alter the caller's module.
        knob_names.label(sch, blocks[0] if blocks else root, self.name, self.knobs)
        return sch, blocks, sampled


def with_distinct_operands(stage: Stage) -> Stage:
    """Count an element once that a reduction loads again, as ``(q - p) * (q - p)`` does."""
    if not stage.reduced or len(stage.reads) <= 2:
        return stage
    reads = stage.reads
    # Only plain indices show that two loads are of the same element.
    distinct = (r for n, r in enumerate(reads) if None in r.plain or r not in reads[:n])
    return replace(stage, reads=tuple(distinct))


def divisors(n: int) -> list[int]:
    small = [d for d in range(1, int(n**0.5) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


def nearest(values: Sequence[Any], wanted: float) -> Any:
    """Return the value whose ratio to ``wanted`` is closest to 1. Either may be zero."""
    return min(values, key=lambda value: abs(math.log((value + 0.5) / (wanted + 0.5))))


def at_most(values: Sequence[int], limit: float) -> int:
    """Return the largest value within the limit, or else the smallest."""
    return max((value for value in values if value <= limit), default=min(values))


def extent(sch: Schedule, loop: Any) -> int | None:
    return constant(sch.get(loop).extent)


def fuse(sch: Schedule, loops: Sequence[Any]) -> Any:
    return loops[0] if len(loops) == 1 else sch.fuse(*loops)


def try_inline(sch: Schedule, block: Any) -> bool:
    try:
        sch.compute_inline(block)
    except tvm.s_tir.ScheduleError:
        return False
    return True


def peel(sch: Schedule, loop: Any) -> None:
    """Have lowering cut off the loop's last, partial step, so the rest runs with no bounds test."""
    sch.annotate(loop, PEEL, 1)


def vectorize(sch: Schedule, loop: Any, width: int) -> list[Any]:
    """Vectorise an innermost loop, ``width`` elements at a time. Return the loops it became."""
    size = extent(sch, loop)
    if size is not None and size <= width:
        sch.vectorize(loop)
        return [loop]
    steps, lanes = sch.split(loop, [None, width])
    sch.vectorize(lanes)
    if size is None or size % width:
        peel(sch, steps)
    return [steps, lanes]
