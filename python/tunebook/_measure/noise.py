"""Measures how steady this machine's timings are."""

import math
import statistics
import time

import numpy as np
import tvm
from tvm.target import Target

from tunebook._compiler.frontend.named import named_kernel
from tunebook._measure.jobs import Timing
from tunebook._measure.threads import kernel_thread
from tunebook._measure.timing_lock import timing_turn
from tunebook._schedules.backends import default_schedule
from tunebook._tvm.workloads import normalize

_SIZE, _LENGTH_S = 256, 1.5


def timing_noise(target: Target, threads: int) -> float:
    """Return the width of the middle 80% of a matmul's samples, as a share of their median."""
    mod = normalize(named_kernel(f"matmul:{_SIZE}x{_SIZE}x{_SIZE}"))
    func = default_schedule(mod, target).mod["main"].with_attr("global_symbol", "main")
    built = tvm.tirx.build(func, target)
    tensors = [tvm.runtime.tensor(np.ones((_SIZE, _SIZE), "float32")) for _ in func.params]

    def sample() -> list[float]:
        shortest = math.ceil(Timing.min_repeat_ms)
        timer = built.time_evaluator("main", tvm.cpu(), number=1, min_repeat_ms=shortest)
        timer(*tensors)  # LLVM compiles at the first call
        samples, end = list[float](), time.monotonic() + _LENGTH_S
        while time.monotonic() < end or len(samples) < 10:
            samples.append(float(timer(*tensors).mean))
        return samples

    with timing_turn(), kernel_thread(threads) as thread:
        deciles = statistics.quantiles(thread.submit(sample).result(), n=10)
    return (deciles[-1] - deciles[0]) / deciles[4]
