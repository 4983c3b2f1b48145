"""The back end for the processors that LLVM compiles for."""

import tvm

from tunebook._kernels import written
from tunebook._kernels.dense import panels
from tunebook._kernels.rows import lines, rows
from tunebook._kernels.sketch import Sketch
from tunebook._kernels.tiles import tiles
from tunebook._schedules import outer_loops
from tunebook._schedules.base_backend import Backend
from tunebook._schedules.traced import Traced
from tunebook._tvm.processor import cpu_of


class CpuBackend(Backend):
    """Packed weights, register tiles and vectors. Its limits are those of ``cpu_of``."""

    passes = frozenset(
        {
            "integer_graph",
            "pack_blocks",
            "fold_constants",
            "restore_clips",
            "fold_into_weights",
            "fuse_norms",
            "merge_projections",
            "fuse_attention",
            "channels_last",
            "pack_integers",
            "pack_weights",
            "turn_in_registers",
            "widen_long_sums",
            "keep_views",
            "narrow_indices",
            "vector_math",
        }
    )
    rules = (
        tiles.sketches,
        panels.sketches,
        lines.sketches,
        rows.sketches,
        outer_loops.sketches,
    )
    runs_on_host = True
    has_defaults = True

    def sketches(self, mod: tvm.IRModule) -> list[Sketch]:
        found = super().sketches(mod)
        if written.varies(mod):
            return [sketch for sketch in found if sketch.serves_any_size] or found
        return sorted(found, key=lambda sketch: not sketch.leads)

    def _from_stock(self, trace: object, mod: tvm.IRModule) -> Sketch:
        return Traced(trace, lanes=cpu_of(self.target).lanes(4))
