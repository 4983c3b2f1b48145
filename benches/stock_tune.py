"""Tune one kernel with stock MetaSchedule, at its best: the baseline for tuning speed.

    python benches/stock_tune.py KERNEL TRIALS DIR [SEED [BATCH]]

DIR gets the database and `clock.json`: the seconds elapsed when each trial's result was known.
Stock's defaults are kept but for two that would make it a straw man:
kernels use every core, and only the host's tensor intrinsics are imported.
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ.setdefault("TVM_NUM_THREADS", str(len(os.sched_getaffinity(0))))


def skip_intrinsics():
    """Register the host CPU's tensor intrinsics alone, not those of every device."""
    import importlib
    import platform
    import sys
    import types

    import tvm.s_tir

    package = types.ModuleType("tvm.s_tir.tensor_intrin")
    package.__path__ = [f"{tvm.s_tir.__path__[0]}/tensor_intrin"]
    sys.modules[package.__name__] = tvm.s_tir.tensor_intrin = package
    host = "x86" if platform.machine() == "x86_64" else "arm_cpu"
    importlib.import_module(f"{package.__name__}.{host}")


def main(spec, trials, folder, seed=1, batch=64):
    start, clock = time.monotonic(), []
    from kernels import host_target, kernel, space
    from tvm.ir.utils import derived_object
    from tvm.s_tir import meta_schedule as ms

    @derived_object
    class Clock(ms.measure_callback.PyMeasureCallback):
        def apply(self, scheduler, task_id, candidates, builds, runs):
            clock.extend([time.monotonic() - start] * len(runs))
            Path(folder, "clock.json").write_text(json.dumps(clock))

    skip_intrinsics()
    ms.tune_tir(
        kernel(spec),
        host_target(),
        folder,
        int(trials),
        seed=int(seed),
        num_trials_per_iter=int(batch),
        space=space(spec) or "post-order-apply",
        builder=ms.builder.LocalBuilder(initializer=skip_intrinsics),
        measure_callbacks=[*ms.MeasureCallback.create("default"), Clock()],
    )


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5, 6):
        sys.exit(__doc__)
    main(*sys.argv[1:])
