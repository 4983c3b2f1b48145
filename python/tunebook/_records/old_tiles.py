"""Reads the operator and the tile sizes out of an Ansor or AutoTVM record.

Those schedules cannot be replayed, but their tiles are what took hours to find.
"""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tunebook import _core

#: What a kernel and a record must share: the sizes of the axes that both operands have, that only
#: the data has, that only the weights have, and the lengths of the reductions.
Extents = tuple[int, int, int, tuple[int, ...]]


@dataclass(frozen=True)
class Tiling:
    """The two innermost tile sizes, inner first, of the axes in each role; and the unrolling."""

    shared: tuple[int, int] = (1, 1)
    rows: tuple[int, int] = (1, 1)
    columns: tuple[int, int] = (1, 1)
    #: Steps of the reduction in its innermost tile, and the most statements to unroll, if limited.
    steps: int = 1
    unroll: int | None = None


@dataclass(frozen=True)
class OldRecord:
    #: matmul, conv2d or depthwise.
    operator: str
    #: A batch of matmuls, or a depthwise convolution's channels.
    shared: int
    #: A matmul's rows, or a convolution's images, height and width.
    rows: tuple[int, ...]
    columns: int
    depth: int
    window: tuple[int, ...] = ()
    tiling: Tiling = field(default_factory=Tiling)
    #: The input's height, where the log gives it.
    height: int | None = None
    is_float32: bool = True

    def extents(self) -> list[Extents]:
        """Return its own extents, and for a 3x3 convolution those of Winograd's products too."""
        forms = [extents_of(self.shared, math.prod(self.rows), self.columns, self.reductions)]
        if self.operator == "conv2d" and self.window == (3, 3) and self._stride() in (1, None):
            images, height, width = self.rows
            for tile in (2, 4):
                patches = images * -(-height // tile) * -(-width // tile)
                forms.append(extents_of((tile + 2) ** 2, patches, self.columns, [self.depth]))
        return forms

    @property
    def reductions(self) -> list[int]:
        return [self.depth, *self.window]

    def _stride(self) -> int | None:
        strides = (s for s in range(1, 9) if self.height and -(-self.height // s) == self.rows[1])
        return next(strides, None)

    def kernel(self) -> str | None:
        """Return the named kernel that is its main operation, if the log says enough."""
        sizes: Sequence[int | None]
        if self.operator == "matmul":
            name = "matmul" if self.shared == 1 else "batch_matmul"
            batch = [] if self.shared == 1 else [self.shared]
            sizes = [*batch, self.rows[0], self.columns, self.depth]
        elif self.rows[1] != self.rows[2] or self.window[0] != self.window[1]:
            return None
        else:
            name, stride = self.operator, self._stride() if self.window[0] % 2 else None
            channels = [self.shared, self.height]
            if self.operator == "conv2d":
                channels = [self.depth, self.height, self.columns]
            sizes = [self.rows[0], *channels, self.window[0], stride]
        is_known = self.is_float32 and None not in sizes
        return f"{name}:{'x'.join(map(str, sizes))}" if is_known else None


def extents_of(shared: int, rows: int, columns: int, reductions: Sequence[int]) -> Extents:
    return shared, rows, columns, tuple(sorted(size for size in reductions if size > 1))


def read_old_record(line: bytes) -> OldRecord | None:
    """Return None unless it is a matmul, a batch of them, or a direct 2-D convolution."""
    try:
        record = json.loads(line)
        if "input" in record:
            found = _autotvm(record["input"][1], record["input"][2], record["config"]["entity"])
        elif isinstance(record["i"][0], str):
            found = _autotvm(record["i"][1], record["i"][2], record["i"][5]["e"])
        else:
            found = _ansor(record["i"][0][0], record["i"][1][1])
        if found is None:
            return None
        tiling = found.tiling
        tiles = (*tiling.shared, *tiling.rows, *tiling.columns, tiling.steps)
        sizes = (found.shared, *found.rows, found.columns, *found.reductions, *tiles)
        return found if all(type(size) is int and size > 0 for size in sizes) else None
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError):
        return None


def _ansor(key: str, steps: list[Any]) -> OldRecord | None:
    by_stage: dict[int, list[tuple[int, list[int]]]] = defaultdict(list)
    for _, stage, _, extent, lengths, *_ in (step for step in steps if step[0] == "SP"):
        by_stage[stage].append((extent, lengths))
    # Ansor cuts the main stage's spatial loops in four or five, and its reductions in two or three.
    splits = max(by_stage.values(), key=lambda own: sum(len(lengths) > 2 for _, lengths in own))
    spatial = [(size, (parts[-1], parts[-2])) for size, parts in splits if len(parts) > 2]
    levels = len(splits[0][1]) - 2
    reduced = [(size, parts[-1]) for size, parts in splits if len(parts) == levels]
    sizes, tiles = [size for size, _ in spatial], [tile for _, tile in spatial]
    reductions = [size for size, _ in reduced]
    pragmas = [step[3] for step in steps if step[0] == "PR" and "unroll" in step[3]]
    unroll = max((int(pragma.partition("$")[2]) for pragma in pragmas), default=0)
    tiling = Tiling(steps=math.prod(inner for _, inner in reduced), unroll=unroll)
    arguments = json.loads(key)[1:] if _core.decode_workload_key(key)[1] else []
    shapes = [shape for shape in arguments if isinstance(shape, list) and len(shape) > 3]
    is_float32 = all(word == "float32" for word in arguments if _is_dtype(word))

    if len(reductions) == 1 and (
        len(sizes) in (2, 3) or (len(sizes) == 4 and sizes[0] == sizes[1])
    ):
        tiling = replace(tiling, rows=tiles[-2], columns=tiles[-1])
        batch = math.prod(sizes[:-2])
        return OldRecord(
            "matmul", batch, (sizes[-2],), sizes[-1], reductions[0], (), tiling, None, is_float32
        )
    if len(reductions) not in (2, 3) or len(sizes) not in (4, 5):
        return None
    is_last = len(sizes) == 4 and _is_channels_last(sizes, reductions, shapes)
    y = 1 if is_last else 2
    channels = math.prod(sizes) // (sizes[0] * sizes[y] * sizes[y + 1])
    across = tiles[-1] if is_last or len(sizes) == 5 else tiles[1]
    rows, height = (sizes[0], sizes[y], sizes[y + 1]), shapes[0][y] if shapes else None
    tiling = replace(tiling, rows=tiles[y + 1])
    if len(reductions) == 2:
        tiling = replace(tiling, shared=across)
        return OldRecord(
            "depthwise", channels, rows, 1, 1, tuple(reductions), tiling, height, is_float32
        )
    depth, window = (reductions[2], reductions[:2]) if is_last else (reductions[0], reductions[1:])
    tiling = replace(tiling, columns=across)
    return OldRecord("conv2d", 1, rows, channels, depth, tuple(window), tiling, height, is_float32)


def _is_dtype(word: Any) -> bool:
    return isinstance(word, str) and word.startswith(("float", "int", "uint", "bfloat"))


def _is_channels_last(sizes: list[int], reductions: list[int], shapes: list[list[int]]) -> bool:
    """The weights' shape tells, if the key has it. Otherwise take images and windows for square."""
    last, first = [*reductions, sizes[3], 1][:4], [sizes[1], *[1, *reductions][-3:]]
    if (last in shapes) != (first in shapes):
        return last in shapes
    if len(reductions) == 3 and (reductions[0] == reductions[1]) != (
        reductions[1] == reductions[2]
    ):
        return reductions[0] == reductions[1]
    return sizes[1] == sizes[2] != sizes[3]


def _autotvm(task: str, arguments: list[Any], entities: list[Any]) -> OldRecord | None:
    knobs = {name: value for name, _, value in entities}
    tensors = [a for a in arguments if isinstance(a, list) and a[:1] == ["TENSOR"]]
    (_, data, dtype), (_, weights, _) = tensors[:2]

    def tile(*names: str) -> tuple[int, int]:
        factors = next((knobs[name] for name in names if isinstance(knobs.get(name), list)), [1])
        return factors[-1] if len(factors) > 1 else 1, factors[-2] if len(factors) > 2 else 1

    unroll, is_float32 = knobs.get("auto_unroll_max_step"), dtype == "float32"
    if ("dense" in task or "batch_matmul" in task) and len(data) == len(weights) < 4:
        down, right = ("tile_x", "tile_y") if "large_batch" in task else ("tile_y", "tile_x")
        tiling = Tiling((1, 1), tile(down), tile(right), tile("tile_k")[0], unroll)
        columns = weights[-2] if weights[-1] == data[-1] else weights[-1]
        sizes = math.prod(data[:-2]), (data[-2],), columns, data[-1]
        return OldRecord("matmul", *sizes, (), tiling, None, is_float32)
    is_direct = not ("winograd" in task or {"tile_b", "tile_p"} & knobs.keys())
    if "conv2d" not in task or "transpose" in task or "group" in task or not is_direct:
        return None
    is_last = "nhwc" in task.lower() or "NHWC" in arguments
    image = data[1:3] if is_last else data[2:4]
    window = weights[:2] if is_last else weights[2:4]
    depth = data[3] if is_last else data[1] * math.prod(data[4:5])
    filters = weights[3] if is_last else weights[0] * math.prod(weights[5:])
    strides, padding = (_pair(value) for value in arguments[2:4])
    dilation = _pair(arguments[4]) if isinstance(arguments[4], int | list) else [1, 1]
    padding = (padding * 2)[:4]
    sides = [
        (image[i] + padding[i] + padding[i + 2] - dilation[i] * (window[i] - 1) - 1) // strides[i]
        + 1
        for i in (0, 1)
    ]
    rows, height = (data[0], *sides), image[0] if dilation == [1, 1] else None
    across, along = (
        tile("tile_oc", "tile_co", "tile_f", "tile_c"),
        tile("tile_ow", "tile_x", "tile_w"),
    )
    unrolls = knobs.get("unroll_kw") or "unroll" in knobs.get("ann_reduce", ())
    tiling = Tiling(rows=along, steps=window[1] if unrolls else tile("tile_rc")[0], unroll=unroll)
    if "depthwise" in task:
        tiling = replace(tiling, shared=across)
        return OldRecord("depthwise", depth, rows, 1, 1, tuple(window), tiling, height, is_float32)
    tiling = replace(tiling, columns=across)
    return OldRecord("conv2d", 1, rows, filters, depth, tuple(window), tiling, height, is_float32)


def _pair(value: int | list[int]) -> list[int]:
    return [value, value] if isinstance(value, int) else value
