"""The kind of kernel for a Winograd convolution in one piece: its knobs and its first guesses."""

from typing import Any, Self

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage, item_bytes
from tunebook._ir.formulas import formulas_of
from tunebook._kernels import register_tile
from tunebook._kernels.epilogue import joins_epilogue
from tunebook._kernels.kind import Kind, settings_of, spread_for_stock
from tunebook._kernels.sketch import Point, nearest, try_inline
from tunebook._kernels.winograd import carving, writer
from tunebook._kernels.winograd.stages import KIND
from tunebook._tvm.processor import Cpu

_MOST_ROWS = 12
# A job has at least so many patches, and at most so many more if the cache has room.
_FEWEST_PATCHES, _MOST_PATCHES = 12, 36


class Winograd(Kind):
    name = family = KIND
    serves_any_size = True
    carve = staticmethod(carving.by_winograd)
    layer = staticmethod(carving.layer)
    write = staticmethod(writer.write)

    def __init__(self, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> None:
        own = writer.own_stages(formulas_of(func))
        self._stages, self._first, self._last = stages, own[0].stage, own[-1].stage
        size, blocks = int(writer.weights_of(func).shape[0]), writer.vectors_of(func, cpu)
        self._cpu, self._patches = cpu, settings_of(func).get("patches")
        self._format = writer.format_of(func, cpu)
        depth = self._first.size([3]) * item_bytes(self._format.data)
        self._patch_bytes = size**2 * (depth + blocks * cpu.vector_bytes)
        self.knobs = {
            # The register tile of the matmuls, and how many such tiles of patches a job takes.
            "rows": list(range(2, _MOST_ROWS + 1)),
            "vectors": [n for n in (1, 2, 3, 4) if blocks % n == 0],
            "tiles": list(range(1, 13)),
        }

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        return [cls(func, stages, cpu)] if settings_of(func) else []

    def allowed(self, point: Point) -> bool:
        return register_tile.fits(point["rows"], point["vectors"], self._cpu, self._format)

    def guesses(self) -> list[Point]:
        cpu = self._cpu
        vectors = max(
            n for n in self.knobs["vectors"] if register_tile.most_rows(n, cpu, self._format) >= 4
        )
        rows = min(_MOST_ROWS, register_tile.most_rows(vectors, cpu, self._format))
        # The transforms of a job's patches share the second cache with the weights.
        room = min(cpu.l2_bytes // 3 // self._patch_bytes, _MOST_PATCHES)
        usual = (self._patches or max(_FEWEST_PATCHES + rows - 1, room)) // rows
        counts = (nearest(self.knobs["tiles"], usual + more) for more in (0, 1, -1))
        return [{"rows": rows, "vectors": vectors, "tiles": n} for n in dict.fromkeys(counts)]

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        sch, blocks, _ = self._begin(mod, point)
        for stage, block in zip(self._stages, blocks, strict=False):
            is_own = self._first.index <= stage.index <= self._last.index
            if not is_own and joins_epilogue(stage, self._last, self._stages):
                try_inline(sch, block)
        self._note(sch, blocks, point)
        spread_for_stock(sch, 4)
        return sch

    def features(self, point: Point) -> dict[str, Any]:
        sizes = {"family": self.family, "patch_bytes": self._patch_bytes}
        return sizes | {f"winograd.{knob}": value for knob, value in point.items()}
