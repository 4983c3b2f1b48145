"""The back end for the processors that LLVM compiles for."""

import tvm

from tunebook._kernels import kinds
from tunebook._kernels.kind import varies
from tunebook._kernels.sketch import Sketch
from tunebook._schedules.base_backend import Backend
from tunebook._schedules.traced import Traced
from tunebook._tvm.processor import cpu_of


class CpuBackend(Backend):
    """Packed weights, register tiles and vectors. Its limits are those of ``cpu_of``."""

    rules = (kinds.sketches,)
    rewrites = runs_on_host = has_defaults = True

    def sketches(self, mod: tvm.IRModule) -> list[Sketch]:
        found = super().sketches(mod)
        if varies(mod["main"]):
            return [sketch for sketch in found if sketch.serves_any_size] or found
        return sorted(found, key=lambda sketch: not sketch.leads)

    def _from_stock(self, trace: object, mod: tvm.IRModule) -> Sketch:
        return Traced(trace, lanes=cpu_of(self.target).lanes(4))
