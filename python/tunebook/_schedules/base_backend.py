"""What every back end gives: its sketches in order, its default and its limits."""

import logging
from collections.abc import Callable, Sequence

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._errors import TunebookError
from tunebook._ir.analysis import Stage, describe
from tunebook._kernels.kind import settings_of
from tunebook._kernels.sketch import Sketch
from tunebook._schedules.given import is_given
from tunebook._schedules.outer_loops import OuterLoops
from tunebook._schedules.traced import Traced
from tunebook._tvm import meta_schedule
from tunebook._tvm.messages import TVM_ERRORS, reason

#: Given a kernel, its stages (None unless it is a sequence of plain loop nests) and the target,
#: returns the sketches of one kind that suit the kernel, if any do.
Rule = Callable[[tvm.IRModule, list[Stage] | None, Target], list[Sketch]]

# A sketch that the cycle count puts this far behind the best is not worth its trials.
_HOPELESS = 2.5

_log = logging.getLogger(__name__)


class Backend:
    """All that differs between kinds of target.

    This class itself serves the kinds that we know nothing of. It leaves their kernels to TVM.
    """

    #: Whether it takes the optional passes of ``_compiler.pipeline``.
    rewrites = False
    #: Its kinds of sketch, the most promising first.
    rules: Sequence[Rule] = ()
    #: Whether a kernel is a plain function on the host's memory and threads, with no device.
    runs_on_host = False
    #: Whether a search starts with stock's sketches too, because none of ours has tiles.
    leads_with_stock = False
    #: Whether ``compile`` gives a kernel with no record our default, or leaves it to TVM.
    has_defaults = False

    def __init__(self, target: Target) -> None:
        self.target = target

    def decodable(self, mod: tvm.IRModule) -> list[Sketch]:
        """Return every sketch of ours that a record of this kernel may have come from."""
        stages = describe(mod["main"])
        found = [sketch for rule in self.rules for sketch in rule(mod, stages, self.target)]
        return found or [OuterLoops(mod)]

    def sketches(self, mod: tvm.IRModule) -> list[Sketch]:
        """Return our sketches that are worth a search, the most promising first."""
        found = self.decodable(mod)
        fewest = min(sketch.cycles for sketch in found)
        return [s for s in found if not s.has_tiles or s.cycles <= _HOPELESS * fewest]

    def stock_sketches(self, mod: tvm.IRModule) -> list[Sketch]:
        """Return the sketches that stock MetaSchedule would search."""
        if settings_of(mod["main"]):
            return []  # a kernel that is reserved for one kind is beyond stock's rules
        return [
            self._from_stock(trace, mod) for trace in meta_schedule.design_space(mod, self.target)
        ]

    def default(self, mod: tvm.IRModule) -> Schedule:
        """Return the schedule that a kernel gets with no measuring."""
        return self.explained_default(mod)[0]

    def explained_default(self, mod: tvm.IRModule) -> tuple[Schedule, str]:
        """Also say why the default is slow for this kind of kernel, if it is."""
        if is_given(mod):
            return Schedule(mod), ""
        refusal = ""
        for sketch in self.sketches(mod):
            try:
                schedule = sketch.apply(mod, self.target, sketch.guesses()[0])
                return schedule, sketch.shortcoming and (refusal or sketch.shortcoming)
            except (*TVM_ERRORS, TunebookError) as error:
                # TVM refused a step, and the next sketch asks less of it.
                _log.debug("the sketch %s does not apply: %s", sketch.name, reason(error))
                refusal = refusal or f"TVM refuses its sketch {sketch.name}: {reason(error)}"
        return self._last_resort(mod), refusal

    def lowering(self) -> Callable[[tvm.IRModule], tvm.IRModule]:
        """Return TVM's passes from a graph of scheduled kernels to one that its VM can run."""
        return tvm.relax.get_pipeline("default")  # type: ignore[no-any-return]

    def verify(self, sch: Schedule) -> None:
        """Raise ``TunebookError`` if a schedule is beyond the target's limits."""

    def _from_stock(self, trace: object, mod: tvm.IRModule) -> Sketch:
        return Traced(trace, lanes=4)

    def _last_resort(self, mod: tvm.IRModule) -> Schedule:
        return OuterLoops(mod).apply(mod, self.target, {"parallel": 1})
