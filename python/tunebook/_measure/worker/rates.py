"""Measures this machine's peak arithmetic and memory bandwidth, which limit every kernel."""

import functools
import math
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import tvm
from tvm import te
from tvm.target import Target

from tunebook._ir.lowering import build_kernels
from tunebook._measure.jobs import Rates
from tunebook._measure.worker.cold import Arena
from tunebook._tvm.processor import cpu_of

# A tile of six rows by two vectors keeps every multiplier busy, and fits sixteen registers.
_ROWS, _DEPTH, _TILES = 6, 160, 256
# The vectors that a thread reads in each step, and its passes over its own cache.
_VECTORS, _PASSES = 8, 16


class Probes:
    """Two small kernels: one that only multiplies and adds, and one that only reads."""

    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._threads, self._cpu = target, threads, cpu_of(target)
        lanes, step = self._cpu.lanes(4), te.reduce_axis((0, _DEPTH))
        a, b = te.placeholder((_DEPTH, _ROWS)), te.placeholder((_DEPTH, 2 * lanes))
        shape = threads * _TILES, _ROWS, 2 * lanes
        tiles = te.compute(shape, lambda _, i, j: te.sum(a[step, i] * b[step, j], step))
        ones = (np.ones([int(n) for n in operand.shape], "float32") for operand in (a, b))
        self._multiply = self._timer([a, b], [*map(tvm.runtime.tensor, ones)], tiles)
        self._flops = 2 * _DEPTH * int(np.prod(shape))
        self._reader = functools.cache(self._make_reader)

    def flops(self) -> float:
        """Return the current rate. Measuring takes a millisecond, and evicts little."""
        return self._flops / min(self._multiply() for _ in range(4))

    def rates(self, flops: list[float], working_set: int) -> Rates:
        own_caches = self._threads * self._cpu.l2_bytes // 2
        far, near = self._reader(max(working_set, own_caches), 1), self._reader(own_caches, _PASSES)
        return Rates(median(flops), max(far() for _ in range(3)), max(near() for _ in range(3)))

    def _make_reader(self, size: int, passes: int) -> Callable[[], float]:
        lanes = self._cpu.lanes(4)
        rows = size // (4 * self._threads * _VECTORS * lanes)
        shape = self._threads, rows, _VECTORS, lanes
        data, step = te.placeholder(shape), te.reduce_axis((0, passes * rows))
        sums = te.compute(
            (self._threads, _VECTORS, lanes),
            lambda thread, i, j: te.sum(data[thread, step % rows, i, j], step),
        )
        read = self._timer([data], [Arena("float32", size).take(shape)], sums)
        return lambda: passes * 4 * math.prod(shape) / read()

    def _timer(self, operands: list[Any], tensors: list[Any], sums: Any) -> Callable[[], float]:
        """Time a reduction to jobs x rows x columns, with each job's accumulators in registers."""
        sch = tvm.s_tir.Schedule(te.create_prim_func([*operands, sums]))
        (block,) = sch.get_child_blocks(sch.get_sblock("root"))
        jobs, rows, columns, steps = sch.get_loops(block)
        sch.reorder(steps, rows, columns)
        sch.parallel(jobs)
        sch.unroll(rows)
        sch.vectorize(columns)
        sch.decompose_reduction(block, steps)
        main = build_kernels(sch.mod, self._target, checks_arguments=False)["main"]
        output = tvm.runtime.empty([int(n) for n in sums.shape], "float32")

        def seconds() -> float:
            start = time.perf_counter()
            main(*tensors, output)
            return time.perf_counter() - start

        seconds()  # LLVM compiles at the first call
        return seconds
