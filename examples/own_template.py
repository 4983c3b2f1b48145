"""Tunes a matmul in a space of its own with several tuners, and draws how they compare.

python examples/own_template.py [FOLDER] [TRIALS] [SEEDS]
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from tvm import te
from tvm.s_tir import Schedule

import tunebook

SIZE = 512
TUNERS = ("random", "droplet", "ga-dqn", "auto")


def matmul() -> Any:
    a, b = (te.placeholder((SIZE, SIZE), name=name) for name in "AB")
    k = te.reduce_axis((0, SIZE), "k")
    c = te.compute((SIZE, SIZE), lambda y, x: te.sum(a[y, k] * b[k, x], axis=k), name="C")
    return te.create_prim_func([a, b, c])


def template(sch: Schedule, knobs: tunebook.Knobs) -> None:
    block = sch.get_sblock("C")
    y, x, k = sch.get_loops(block)
    yo, yi = sch.split(y, knobs.split("tile_y", y, max_innermost=16))
    xo, xi = sch.split(x, knobs.split("tile_x", x, max_innermost=128))
    ko, ki = sch.split(k, knobs.split("tile_k", k, max_innermost=16))
    outer = (yo, xo) if knobs.choice("order", ["rows", "columns"]) == "rows" else (xo, yo)
    sch.reorder(*outer, ko, ki, yi, xi)
    if knobs.choice("cache", [False, True]):
        sch.reverse_compute_at(sch.cache_write(block, 0, "global"), outer[1])
    if knobs.choice("pack", [False, True]):
        sch.compute_at(sch.cache_read(block, 1, "global"), xo)
    if knobs.choice("unroll", [False, True]):
        sch.unroll(yi)
    sch.vectorize(xi)
    sch.parallel(outer[0])


def main(folder: str = "runs", trials: str = "40", seeds: str = "3") -> None:
    for tuner in TUNERS:
        for seed in range(int(seeds)):
            db = Path(folder, f"{tuner}-{seed}")
            result = tunebook.tune(
                matmul(), db=db, space=template, tuner=tuner, seed=seed, trials=int(trials)
            )
            print(f"{tuner}, seed {seed}: {result.kernels[0].knobs}")
    tunebook.report(folder, output=f"{folder}.html")

    a, b = np.random.default_rng(0).random((2, SIZE, SIZE), "float32")
    tunebook.compile(matmul(), db=db)(a, b, out=(c := np.empty_like(a)))
    np.testing.assert_allclose(c, a @ b, rtol=1e-4)
    print(f"The last winner matches NumPy, and {folder}.html compares the tuners.")


if __name__ == "__main__":
    main(*sys.argv[1:])
