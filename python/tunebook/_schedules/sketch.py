"""What every sketch is, and the scheduling steps that several of them take."""

import abc
from collections.abc import Sequence
from typing import Any

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._schedules.analysis import constant

Point = dict[str, Any]


class Sketch(abc.ABC):
    """A family of schedules for one kernel, with a knob for each decision.

    A sketch holds plain data only, so that it can be sent to a worker.
    """

    name: str
    #: What kind of schedule it makes for what kind of kernel, whatever the sizes.
    family: str
    #: Each knob's values, in an order that puts similar programs side by side.
    knobs: dict[str, Sequence[Any]]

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

    def made(self, instructions: list[Any]) -> bool:
        """Tell this sketch's trace from that of another sketch which has the same knobs."""
        return True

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
        return sch, list(sch.get_child_blocks(root)), sampled


def divisors(n: int) -> list[int]:
    small = [d for d in range(1, int(n**0.5) + 1) if n % d == 0]
    return sorted({*small, *(n // d for d in small)})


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
    sch.annotate(loop, "pragma_loop_partition_hint", 1)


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
