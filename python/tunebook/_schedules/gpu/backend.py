"""The back end for GPUs."""

from collections.abc import Callable

import tvm
from tvm.s_tir import Schedule

from tunebook._ir.analysis import describe
from tunebook._kernels.sketch import Sketch
from tunebook._schedules.base_backend import Backend
from tunebook._schedules.gpu import dlight, limits, threads
from tunebook._schedules.gpu.bound_tiles import BoundTiles
from tunebook._schedules.gpu.sequential import bind_sequential


class GpuBackend(Backend):
    """Loops bound to blocks and threads, within a block's ``limits``. It rewrites no graph."""

    rules = (threads.sketches,)
    leads_with_stock = True
    has_defaults = True

    def sketches(self, mod: tvm.IRModule) -> list[Sketch]:
        # dlight is not among the rules, since it is slow to ask and has no knobs to decode.
        return [*dlight.sketches(mod, describe(mod["main"]), self.target), *super().sketches(mod)]

    def stock_sketches(self, mod: tvm.IRModule) -> list[Sketch]:
        return [sketch for sketch in super().stock_sketches(mod) if sketch.guesses()]

    def lowering(self) -> Callable[[tvm.IRModule], tvm.IRModule]:
        try:
            stock = tvm.relax.get_default_pipeline(self.target)  # it binds what we left to threads
        except ValueError:
            stock = super().lowering()

        def lower(mod: tvm.IRModule) -> tvm.IRModule:
            # Fusing again could move a kernel before the cast that gives it a size.
            with tvm.transform.PassContext(disabled_pass=["FuseOps", "FuseTIR"]):
                return stock(bind_sequential(mod))

        return lower

    def verify(self, sch: Schedule) -> None:
        limits.verify(sch, self.target)

    def _from_stock(self, trace: object, mod: tvm.IRModule) -> Sketch:
        return BoundTiles(trace, mod, self.target)

    def _last_resort(self, mod: tvm.IRModule) -> Schedule:
        return Schedule(mod)  # it has threads of its own, or else building will say what it lacks
