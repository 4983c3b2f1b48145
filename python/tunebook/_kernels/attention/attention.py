"""The kind of kernel for attention: its knobs and its first guesses."""

from typing import Any, Self

from tvm import tirx

from tunebook._ir.analysis import Stage, constant
from tunebook._ir.statements import when
from tunebook._kernels import register_tile
from tunebook._kernels.attention import carving, layer, narrow, one_query, writer
from tunebook._kernels.attention.stages import KIND, Stages
from tunebook._kernels.formats.table import FLOAT32
from tunebook._kernels.kind import Kind, settings_of, varies
from tunebook._kernels.own_rounding import format_to_write
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu

_MOST_ROWS = 8
# What a varying number of queries is taken to be. Tiles for it waste little on short inputs.
_LIKELY_QUERIES = 32
# A block's scores and values, the queries and the results should stay near the first cache.
_KEYS_IN_BLOCK = 48
# In int16 they take half the room, and each block's sums must be scaled.
_NARROW_KEYS_IN_BLOCK = 96


class Attention(Kind):
    name = family = KIND
    serves_any_size = carves_early = True
    carve = staticmethod(carving.fuse_attention)
    layer = staticmethod(layer.layer)

    def __init__(self, func: tirx.PrimFunc, cpu: Cpu) -> None:
        stages, self._cpu = Stages(func), cpu
        self._queries, self._keys = constant(stages.queries), constant(stages.keys)
        self._vectors, self._format = settings_of(func).get("vectors"), format_to_write(func, cpu)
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
            if self._format is not FLOAT32:  # it reads rounded copies, in blocks of whole vectors
                self.knobs["keys"] = [32, 48, 64, 96, 128]
                del self.knobs["prefetch"]

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        return [cls(func, cpu)] if settings_of(func) else []

    def allowed(self, point: Point) -> bool:
        return "rows" not in point or self._fits(point["rows"], point["vectors"])

    def _fits(self, rows: int, vectors: int) -> bool:
        return register_tile.fits(rows, vectors, self._cpu, self._format)

    def guesses(self) -> list[Point]:
        def rows(vectors: int) -> int:
            return min(_MOST_ROWS, register_tile.most_rows(vectors, self._cpu, self._format))

        def cycles(vectors: int) -> float:
            loads = (vectors + rows(vectors)) / rows(vectors)
            return -(-self._needed // vectors) * (vectors + loads / 3)

        widths = [n for n in self.knobs.get("vectors", [1]) if rows(n) >= 4]
        widths.sort(key=lambda n: (n != self._vectors, cycles(n)))
        keys = _KEYS_IN_BLOCK
        if self._format is not FLOAT32:
            enough = (n for n in self.knobs.get("keys", ()) if self._keys and n >= self._keys)
            keys = next(enough, _NARROW_KEYS_IN_BLOCK)
        usual = {"parallel": 1, "keys": keys, "prefetch": 1}
        points = (usual | {"rows": rows(n), "vectors": n} for n in widths)
        return [{knob: point[knob] for knob in self.knobs} for point in points]

    def features(self, point: Point) -> dict[str, Any]:
        sizes = {"all_rows": self._queries or _LIKELY_QUERIES, "sum": self._keys or _LIKELY_QUERIES}
        return {"family": self.family, **sizes} | {f"attention.{k}": v for k, v in point.items()}

    @staticmethod
    def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
        """Where the number of queries varies, each call takes the form that suits it."""
        stages = Stages(func)
        kind = "parallel" if point["parallel"] else "serial"

        def write_tiles() -> None:
            if (format := format_to_write(func, cpu)) is FLOAT32:
                writer.write(stages, kind, point, cpu)
            else:
                narrow.write(stages, kind, point, cpu, format)

        if "rows" not in point:
            one_query.write(stages, kind, cpu)
        elif constant(stages.queries) is None and one_query.suits(stages, cpu):
            with when(stages.queries == 1):
                one_query.write(stages, kind, cpu)
            with when(stages.queries != 1):
                write_tiles()
        else:
            write_tiles()
