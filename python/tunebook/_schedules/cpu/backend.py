"""The back end for the processors that LLVM compiles for."""

import tvm

from tunebook._schedules import outer_loops
from tunebook._schedules.base_backend import Backend
from tunebook._schedules.cpu import rows, tiles
from tunebook._schedules.sketch import Sketch
from tunebook._schedules.traced import Traced
from tunebook._tvm.processor import cpu_of


class CpuBackend(Backend):
    """Packed weights, register tiles and vectors. Its limits are those of ``cpu_of``."""

    passes = frozenset(
        {
            "fold_constants",
            "restore_clips",
            "fold_into_weights",
            "channels_last",
            "pack_weights",
            "narrow_indices",
            "vector_math",
        }
    )
    rules = (
        tiles.sketches,
        rows.sketches,
        outer_loops.sketches,
    )
    runs_on_host = True
    has_defaults = True

    def _from_stock(self, trace: object, mod: tvm.IRModule) -> Sketch:
        return Traced(trace, lanes=cpu_of(self.target).lanes(4))
