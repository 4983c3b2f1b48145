"""Kernel speed beside stock MetaSchedule's best of 512 trials, and beside NumPy's BLAS.

    python benches/kernel_speed.py [KERNEL...]

tunebook gets a twentieth of stock's wall time, start-up included. The independent judge rebuilds,
checks and times each database's best with stock TVM alone. Stock's databases are made once, which
takes several minutes each, and kept in benches/work/.
"""

import os
import shutil
import statistics
import sys

from common import THREADS, WORK, alternate, judge, row, stock_database, tunebook

KERNELS = [
    "matmul:512x512x512",
    "matmul:16x1024x1024",
    "matmul:197x1000x77",
    "conv2d:1x64x56x64x3x1",
    "conv2d:1x256x14x1024x1x1",
    "conv2d:1x64x56x128x3x2",
    "depthwise:1x144x56x3x1",
    "softmax:1536x128",
]


def database(kind, spec):
    return WORK / kind / spec.replace(":", "_")


def against_stock(specs):
    row(
        "Kernel", "Stock's time", "Ours", "Trials", "Stock's best", "Speed, default", "Speed, tuned"
    )
    speeds = []
    for spec in specs:
        stock, stock_s = stock_database(spec)
        default, tuned = database("default", spec), database("tuned", spec)
        for folder in (default, tuned):
            shutil.rmtree(folder, ignore_errors=True)
        # The first trial is the default schedule, so this only writes it down for the judge.
        tunebook("tune", spec, "--db", default, "--trials", 1)
        # The limit is kept to within a tenth, and we must not be over.
        result, ours_s = tunebook(
            "tune", spec, "--db", tuned, "--time", f"{stock_s / 20 - 0.3:.1f}"
        )
        (stock_ms, _), *ours = judge(spec, stock, default, tuned)
        speeds.append([speed for _, speed in ours])
        walls = f"{stock_s:.0f} s", f"{ours_s:.1f} s"
        best = f"{stock_ms:.3f} ms"
        row(f"`{spec}`", *walls, result["trials"], best, *(f"{s:.2f}" for s in speeds[-1]))
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*speeds, strict=True))
    row("Geometric mean", "", "", "", "", *means)


def against_blas(specs):
    # These would hold a current OpenBLAS to the kernels of an older processor.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["TVM_NUM_THREADS"] = str(THREADS)
    import numpy as np
    import threadpoolctl
    import tvm

    import tunebook as library

    print([(i["internal_api"], i.get("architecture")) for i in threadpoolctl.threadpool_info()])
    row("Kernel", "NumPy", "Speed, default", "Speed, tuned")
    for spec in specs:
        m, n, k = map(int, spec.partition(":")[2].split("x"))
        a, b = (np.random.default_rng(0).random(shape, "float32") for shape in ((m, k), (k, n)))
        expected, tensors = a @ b, [tvm.runtime.tensor(x) for x in (a, b)]
        out = np.empty_like(expected)
        rivals = {"numpy": lambda a=a, b=b, out=out: np.matmul(a, b, out=out)}
        for name, db in (("default", None), ("tuned", database("tuned", spec))):
            main = tvm.relax.VirtualMachine(library.compile(spec, db=db), tvm.cpu())["main"]
            np.testing.assert_allclose(main(*tensors).numpy(), expected, rtol=1e-4)
            rivals[name] = lambda main=main, tensors=tensors: main(*tensors)
        results = alternate(rivals, rounds=11, turn_s=0.06)
        speeds = (f"{results[name][1]:.2f}" for name in ("default", "tuned"))
        row(f"`{spec}`", f"{results['numpy'][0] * 1e3:.3f} ms", *speeds)


if __name__ == "__main__":
    chosen = sys.argv[1:] or KERNELS
    against_stock(chosen)
    against_blas([spec for spec in chosen if spec.startswith("matmul")])
