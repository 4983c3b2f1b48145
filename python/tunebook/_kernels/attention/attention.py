"""The kind of kernel for attention: its knobs and its first guesses."""

from typing import Any, Self

from tvm import tirx

from tunebook._ir.analysis import Stage, constant
from tunebook._ir.statements import when
from tunebook._kernels import register_tile
from tunebook._kernels.attention import carving, one_query, writer
from tunebook._kernels.attention.stages import KIND, Stages
from tunebook._kernels.kind import Kind, settings_of, varies
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu

_MOST_ROWS = 8
# What a varying number of queries is taken to be. Tiles for it waste little on short inputs.
_LIKELY_QUERIES = 32
# A block's scores and values, the queries and the results should stay near the first cache.
_KEYS_IN_BLOCK = 48


class Attention(Kind):
    name = family = KIND
    serves_any_size = carves_early = True
    carve = staticmethod(carving.fuse_attention)

    def __init__(self, func: tirx.PrimFunc, cpu: Cpu) -> None:
        stages, self._cpu = Stages(func), cpu
        self._queries, self._keys = constant(stages.queries), constant(stages.keys)
        self._vectors = settings_of(func).get("vectors")
        self._needed = -(-(self._queries or _LIKELY_QUERIES) // cpu.lanes(4))
        self.knobs = {"parallel": [0, 1]}
        if self._queries != 1 or not one_query.suits(stages, cpu):
            self.knobs |= {
                # The register tile: keys, or entries of the values, by vectors of queries.
                "rows": list(range(2, _MOST_ROWS + 1)),
                "vectors": [1, 2, 3, 4] if varies(func) or self._needed > 1 else [1],
                "keys": [16, 24, 32, 48, 64, 96, 128],
                "prefetch": [0, 1],
            }

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        return [cls(func, cpu)] if settings_of(func) else []

    def allowed(self, point: Point) -> bool:
        return "rows" not in point or register_tile.fits(point["rows"], point["vectors"], self._cpu)

    def guesses(self) -> list[Point]:
        def rows(vectors: int) -> int:
            return min(_MOST_ROWS, register_tile.most_rows(vectors, self._cpu))

        def cycles(vectors: int) -> float:
            loads = (vectors + rows(vectors)) / rows(vectors)
            return -(-self._needed // vectors) * (vectors + loads / 3)

        widths = [n for n in self.knobs.get("vectors", [1]) if rows(n) >= 4]
        widths.sort(key=lambda n: (n != self._vectors, cycles(n)))
        usual = {"parallel": 1, "keys": _KEYS_IN_BLOCK, "prefetch": 1}
        points = (usual | {"rows": rows(n), "vectors": n} for n in widths)
        return [{knob: point[knob] for knob in self.knobs} for point in points]

    def features(self, point: Point) -> dict[str, Any]:
        sizes = {"all_rows": self._queries or _LIKELY_QUERIES, "sum": self._keys or _LIKELY_QUERIES}
        return {"family": self.family, **sizes} | {f"attention.{k}": v for k, v in point.items()}

    @staticmethod
    def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
        """Where the number of queries varies, each call takes the form that suits it."""
        stages = Stages(func)
        kind = "parallel" if point["parallel"] and cpu.cores > 1 else "serial"
        if "rows" not in point:
            one_query.write(stages, kind, cpu)
        elif constant(stages.queries) is None and one_query.suits(stages, cpu):
            with when(stages.queries == 1):
                one_query.write(stages, kind, cpu)
            with when(stages.queries != 1):
                writer.write(stages, kind, point, cpu)
        else:
            writer.write(stages, kind, point, cpu)
