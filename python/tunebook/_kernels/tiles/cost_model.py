"""The knobs of the tiles sketch, and a rough count of cycles that ranks their values.

The count only orders first guesses. It is never stored or shown as a time.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tunebook._kernels.sketch import Point, at_most, divisors
from tunebook._kernels.tiles.shape import LARGEST_WINDOW, TileShape
from tunebook._tvm.processor import Cpu

# Where the vector operand is packed: nowhere, in each job, or all of it beforehand.
PACK_NONE, PACK_JOB, PACK_FIRST = range(3)
# Where the input is padded: all of it beforehand, in each job (by filling and copying, or by one
# masked copy), or at each load.
PAD_FIRST, PAD_JOB, PAD_MASKED, PAD_INLINE = range(4)
#: A product whose sums have so few steps spends much of its time outside them.
SHORT_SUM = 32

_GROUPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MULTIPLY_ADDS_PER_CYCLE = 2
_MULTIPLY_ADD_LATENCY = 4
# Cycles for a multiply-add whose vector is shuffled out of a strided load.
_SHUFFLED_PRODUCT = 3
# Rows of a matrix that the prefetcher follows at once.
_STREAMS = 16
# Cycles that a byte costs after prefetching has hidden what it can.
_L2_BYTE, _FAR_BYTE = 0.0015, 0.03
# With channels first, the cycles that an element costs if a job pads only a strip of each line.
_STRIP_ELEMENT = 0.8
# More unrolled vector operations than this cost compile time and gain nothing.
_LARGEST_BODY = 160


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


class TileModel:
    def __init__(self, shape: TileShape, cpu: Cpu) -> None:
        self.shape, self.cpu = shape, cpu
        anchor = shape.anchor
        self._item = anchor.write.item_bytes
        self._registers_per_vector = _ceil(shape.lanes, cpu.lanes(self._item))
        self._is_avx512 = cpu.vector_bytes >= 64
        self._reduction = anchor.size(anchor.reduced)
        self._results = anchor.size(anchor.spatial)
        self._span = 1 if shape.chunked is None else anchor.size([shape.chunked])
        self._images = anchor.size(shape.around[:-1])
        self._batch = anchor.size(shape.batch)
        # Broadcasting down the columns of a wide matrix leaps to another page at every step.
        strides = (
            read.strides.get(shape.cut) or 0 for read in anchor.reads if read is not shape.operand
        )
        is_leaping = shape.operation == "matmul" and max(strides, default=0) * self._item >= 1024
        self._leap = 4 * is_leaping
        self.knobs = self._knobs()
        self.guesses = self._best_points()
        self.fewest_cycles = min(map(self.cycles, self.guesses), default=math.inf)

    def _knobs(self) -> dict[str, Sequence[Any]]:
        shape, cpu = self.shape, self.cpu
        vectors = _ceil(shape.columns, shape.lanes)
        chunks = {size for size in divisors(self._span) if size >= 4 or shape.around}
        if not shape.around and shape.anchor.can_peel:
            chunks |= {_ceil(self._span, cpu.cores * parts) for parts in (1, 2, 4)}
        knobs: dict[str, Sequence[Any]] = {
            "rows": list(range(1, min(shape.rows, cpu.registers // 2) + 1)),
            "vectors": [
                n for n in range(1, min(vectors, 8) + 1) if shape.can_pad or vectors % n == 0
            ],
            "chunk": sorted(chunks | {self._span}),
            "group": [size for size in _GROUPS if size <= vectors],
            "rows_first": [0, 1],
            "depth": [d for d in divisors(shape.depth) if d >= min(8, shape.depth)],
            "unroll": [1, 2, 4, 9, 25, LARGEST_WINDOW],
            "pack": [PACK_NONE, PACK_JOB, PACK_FIRST] if shape.can_pack else [PACK_NONE],
            "pad": [PAD_FIRST, PAD_JOB, PAD_MASKED, PAD_INLINE] if shape.padding else [PAD_FIRST],
        }
        if shape.lanes == 1:
            knobs |= {"rows": knobs["rows"][:2], "vectors": [1], "group": [shape.columns]}
            knobs |= {"depth": [shape.depth], "unroll": [LARGEST_WINDOW]}
        return knobs

    def fitted(self, point: Point) -> Point:
        """Settle the knobs whose meaning depends on others, so that one program has one point."""
        panels = _ceil(self.shape.columns, self.shape.lanes * point["vectors"])
        fitting = [size for size in self.knobs["group"] if panels % size == 0]
        group = at_most(fitting, point["group"])
        has_order = panels > group and (self._images > 1 or self._span > point["chunk"])
        rows_first = point["rows_first"] if has_order else 0
        unroll = min([point["unroll"], *(n for n in self.knobs["unroll"] if n >= self._reduction)])
        return point | {"group": group, "rows_first": rows_first, "unroll": unroll}

    def allowed(self, point: Point) -> bool:
        shape = self.shape
        rows, vectors = point["rows"], point["vectors"] * self._registers_per_vector
        if not point["pack"] and shape.can_pack:
            is_whole = shape.columns % (shape.lanes * point["vectors"]) == 0
            if not is_whole or shape.operand.strides[shape.vector] != 1:
                return False
        run = shape.rows if shape.around else point["chunk"]
        if not shape.anchor.can_peel and run % rows and (run > 3 * rows or run < shape.rows):
            return False
        # A test of the position in each lane would undo the vectors.
        if point["pad"] == PAD_INLINE and not self._pads_whole_vectors():
            return False
        body = rows * vectors * min(point["unroll"], self._reduction)
        return bool(
            rows * vectors + min(rows, vectors) + 1 <= self.cpu.registers
            and (body <= _LARGEST_BODY or rows * point["vectors"] == 1)
            and (bool(shape.around) or rows <= point["chunk"])
        )

    def _pads_whole_vectors(self) -> bool:
        shape = self.shape
        assert shape.padding is not None
        access = shape.anchor.loads(shape.padding.write.buffer)[0]
        return shape.vector not in access.strides or shape.vector in access.plain

    def _best_points(self, count: int = 4) -> list[Point]:
        """Return the best blocking of each of the best few register tiles."""
        base, knobs = self._base(), self.knobs
        tiles = [
            base | {"rows": rows, "vectors": vectors}
            for rows, vectors in itertools.product(knobs["rows"], knobs["vectors"])
        ]
        tiles = sorted(filter(self.allowed, tiles), key=self._arithmetic)[: 2 * count]
        return sorted(map(self._blocked, tiles), key=self.cycles)[:count]

    def around(self, tile: Point) -> Point | None:
        """Return the best point with these values, or None if they are not allowed."""
        point = self._base() | tile
        return self._blocked(point) if self.allowed(point) else None

    def _base(self) -> Point:
        shape, knobs = self.shape, self.knobs
        innermost = shape.anchor.size(shape.anchor.reduced[-1:])
        is_window = shape.operation == "window"
        whole = (
            min(n for n in knobs["unroll"] if n >= min(self._reduction, LARGEST_WINDOW))
            if is_window
            else 9
        )
        base: Point = {
            "chunk": self._span,
            "group": 1,
            "rows_first": 0,
            "depth": shape.depth,
            "unroll": whole if self._reduction <= whole else 4 if innermost <= 4 else 1,
            "pack": PACK_JOB if shape.can_pack else PACK_NONE,
            "pad": self._usual_padding(),
        }
        return base | {name: values[0] for name, values in knobs.items() if len(values) == 1}

    def _usual_padding(self) -> int:
        shape = self.shape
        if not shape.padding:
            return PAD_FIRST
        # Without masks, a padded copy costs more than testing the position does in a short sum.
        is_short = not shape.is_contraction or self._reduction <= SHORT_SUM
        is_wide = shape.padding.write.item_bytes == 4
        if is_short and is_wide and not self._is_avx512 and self._pads_whole_vectors():
            return PAD_INLINE
        return PAD_FIRST if shape.is_contraction else PAD_MASKED if self._is_avx512 else PAD_JOB

    def _blocked(self, point: Point) -> Point:
        """Choose the knobs outside the register tile, a few that interact at a time."""
        for names in (
            ("chunk", "rows_first", "pack"),
            ("group", "depth", "pack"),
            ("chunk", "rows_first"),
        ):
            trials = (
                self.fitted(point | dict(zip(names, values, strict=True)))
                for values in itertools.product(*(self.knobs[name] for name in names))
            )
            point = min(filter(self.allowed, trials), key=self.cycles)
        return {name: point[name] for name in self.knobs}

    def _chunk(self, point: Point) -> int:
        """Return the chunk as it is applied: rows of a matrix are rounded up to whole tiles."""
        step = 1 if self.shape.around else point["rows"]
        return int(_ceil(point["chunk"], step) * step)

    def _step(self, rows: int, vectors: int) -> float:
        """Return the cycles for one step of the reduction over one tile."""
        vectors *= self._registers_per_vector
        products = rows * vectors / _MULTIPLY_ADDS_PER_CYCLE
        if self.shape.is_contraction:
            # A broadcast takes a whole cycle, except with AVX-512, where it is a plain load.
            loads = (rows + vectors) / 2 if self._is_avx512 else rows
            # Spare loads still get in the way a little.
            return max(products, loads, _MULTIPLY_ADD_LATENCY) + 0.1 * (rows + vectors) + self._leap
        return max(products + vectors / 2, _MULTIPLY_ADD_LATENCY)

    def _arithmetic(self, point: Point) -> float:
        """Return the cycles of all the tiles, as if their operands were at hand."""
        shape = self.shape
        rows, vectors = point["rows"], point["vectors"]
        runs = self._images * self._span if shape.around else 1
        whole, rest = divmod(shape.rows, rows)
        step = whole * self._step(rows, vectors) + (self._step(rest, vectors) if rest else 0)
        if not shape.around and self._span > (chunk := self._chunk(point)):
            # The last chunk is not known when compiling, so its spare tiles test every row.
            step += (_ceil(self._span, chunk) * chunk // rows - whole) * self._step(rows, vectors)
        panels = _ceil(shape.columns, shape.lanes * vectors)
        if shape.lanes == 1:
            step = shape.rows * _SHUFFLED_PRODUCT / self.cpu.lanes(self._item)
        # LLVM keeps a sliding window's broadcasts for the next taps, and spills the tile for them.
        is_crowded = rows * vectors + rows + vectors > self.cpu.registers
        if self._is_avx512 and shape.is_contraction and shape.is_sliding and is_crowded:
            step *= 1.3
        # A window's input is kept for the next taps too, and 16 registers soon run out.
        is_spilled = rows * vectors + rows + 2 > self.cpu.registers
        if not shape.is_contraction and self.cpu.registers <= 16 and is_spilled:
            step *= 1.5
        return float(self._batch * runs * panels * step * self._reduction)

    def cycles(self, point: Point) -> float:
        shape, cpu, item = self.shape, self.cpu, self._item
        width = shape.lanes * point["vectors"]
        groups = _ceil(shape.columns, width * point["group"])
        chunks = self._images * _ceil(self._span, self._chunk(point))
        jobs = self._batch * groups * chunks
        job_rows = point["chunk"] * (shape.rows if shape.around else 1)
        slices = shape.depth // point["depth"]

        # The bytes that one job reads of each operand, and writes. A window reads its input again.
        loaded = self._reduction * width * point["group"] * item
        broadcast = job_rows * shape.depth * item
        written = job_rows * width * point["group"] * item
        room, tiles = cpu.l2_bytes // 2, job_rows / point["rows"]
        if point["rows_first"]:
            far = loaded * (loaded * groups > room) + broadcast / (
                groups if broadcast < room else 1
            )
        else:
            far = broadcast * (broadcast * chunks > room) + loaded / (
                chunks if loaded <= room else 1
            )
        if loaded / slices > room:
            far += loaded * tiles
        if slices > 1 and written > room:
            far += 2 * written * slices
        near = broadcast + loaded * (tiles if loaded / slices > 0.75 * cpu.l1_bytes else 1)
        memory = jobs * (far * _FAR_BYTE + near * _L2_BYTE)
        memory = memory if shape.is_contraction else self._window_memory(point)

        # Each slice loads and stores the tile once more; a transposed tile is stored by element.
        scattered = 1 + 5 / point["rows"] if shape.is_transposed else 0
        stores = self._results * (scattered + 4 * slices / shape.lanes)
        total = self._arithmetic(point) + memory + stores + self._packing(point, chunks) + 50 * jobs
        return float(total * _ceil(jobs, cpu.cores) / jobs)

    def _window_memory(self, point: Point) -> float:
        """Return the cycles that a window waits for its input."""
        shape, cpu, anchor = self.shape, self.cpu, self.shape.anchor
        image = anchor.reads[0]
        channels = shape.lanes * point["vectors"] * point["group"]
        if shape.padding and None in image.plain[-1:] and channels < shape.columns:
            return self._results * _STRIP_ELEMENT
        if not shape.around or image.plain[-1] != shape.vector or shape.chunked is None:
            return 0
        tap, line = anchor.reduced[0], image.strides.get(shape.chunked) or 1
        stride = max(1, line // (image.strides.get(tap) or line))
        total = self._results * stride**2 * self._item
        # A chunk reads the lines at its edges too, and short runs of channels defeat prefetching.
        overlap = 1 + max(0, anchor.size([tap]) - stride) / (point["chunk"] * stride)
        is_scattered = channels < shape.columns and total > cpu.l2_bytes // 2
        of_job = overlap * point["chunk"] * shape.rows * stride**2 * channels * self._item
        slowdown = (
            1 + is_scattered * 256 / (channels * self._item) + 2 * (of_job > cpu.l2_bytes / 4)
        )
        return float(total * overlap * slowdown * _FAR_BYTE)

    def features(self, point: Point) -> dict[str, float]:
        """Return sizes and ratios that mean the same for every shape."""
        shape, cpu, item = self.shape, self.cpu, self._item
        width, chunk = shape.lanes * point["vectors"], self._chunk(point)
        chunks = self._images * _ceil(self._span, chunk)
        jobs = self._batch * _ceil(shape.columns, width * point["group"]) * chunks
        ideal = shape.anchor.size() / cpu.lanes(item) / _MULTIPLY_ADDS_PER_CYCLE
        slice_steps = self._reduction * point["depth"] / shape.depth
        return {
            "all_rows": shape.rows,
            "all_columns": shape.columns,
            "sum": self._reduction,
            "steps": shape.anchor.size(),
            "lanes": shape.lanes,
            "cores": cpu.cores,
            "transposed": shape.is_transposed,
            "registers": point["rows"] * point["vectors"] / cpu.registers,
            "last_rows": shape.rows % point["rows"],
            "padded_columns": _ceil(shape.columns, width) * width / shape.columns,
            "jobs": jobs / cpu.cores,
            "balance": jobs / (_ceil(jobs, cpu.cores) * cpu.cores),
            "chunks": chunks,
            "slices": shape.depth // point["depth"],
            "panel_in_l1": slice_steps * width * item / cpu.l1_bytes,
            "group_in_l2": slice_steps * width * point["group"] * item / cpu.l2_bytes,
            "arithmetic": self._arithmetic(point) / ideal,
            "packing": self._packing(point, chunks) / ideal,
            "cycles": self.cycles(point) * cpu.cores / ideal,
        }

    def _packing(self, point: Point, chunks: int) -> float:
        """Return the cycles for packing the vector operand, or lost by reading it where it is."""
        shape = self.shape
        elements = self._batch * self._reduction * shape.columns
        run = shape.lanes * point["vectors"] * point["group"] * self._item
        if point["pack"] == PACK_NONE:
            is_matrix = shape.vector in shape.operand.plain and shape.cut in shape.operand.plain
            is_wide = elements * self._item / self._batch > self.cpu.l1_bytes
            if not (shape.is_contraction and is_matrix and is_wide):
                return 0
            # Rows of a wide matrix fall into the same few cache sets, and each needs its own page.
            is_streamed = point["depth"] <= _STREAMS
            is_reused = shape.around or shape.rows > point["rows"]
            line = 2 + 8 / math.sqrt(run / 64) if is_streamed else 10
            again = 0.8 * self._arithmetic(point) if is_reused and not is_streamed else 0
            return float(elements * self._item / 64 * line + again)
        is_along = shape.operand.strides[shape.vector] == 1
        each = (2 + 2 / math.sqrt(run / 64)) / shape.lanes if is_along else 1.2
        return float(elements * each * (chunks if point["pack"] == PACK_JOB else 1.5))
