"""The kind of kernel for a Winograd convolution in one piece: its knobs and its first guesses."""

from typing import Any, Self

from tvm import tirx

from tunebook._ir.analysis import Stage, item_bytes
from tunebook._ir.formulas import formulas_of
from tunebook._kernels import register_tile
from tunebook._kernels.kind import Kind, settings_of
from tunebook._kernels.sketch import Point, nearest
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

    def __init__(self, func: tirx.PrimFunc, cpu: Cpu) -> None:
        size, blocks = int(writer.weights_of(func).shape[0]), writer.vectors_of(func, cpu)
        self._cpu, self._patches = cpu, settings_of(func).get("patches")
        self._format = writer.format_of(func, cpu)
        depth = formulas_of(func)[0].stage.size([3]) * item_bytes(self._format.data)
        self._patch_bytes = size**2 * (depth + blocks * cpu.vector_bytes)
        self.knobs = {
            # The register tile of the matmuls, and how many such tiles of patches a job takes.
            "rows": list(range(2, _MOST_ROWS + 1)),
            "vectors": [n for n in (1, 2, 3, 4) if blocks % n == 0],
            "tiles": list(range(1, 13)),
        }

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        return [cls(func, cpu)] if settings_of(func) else []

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

    def features(self, point: Point) -> dict[str, Any]:
        sizes = {"family": self.family, "patch_bytes": self._patch_bytes}
        return sizes | {f"winograd.{knob}": value for knob, value in point.items()}
