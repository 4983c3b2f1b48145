"""The tuners on live kernels with large spaces, in equal wall time.

    python benches/tuner_live.py [--time 6] [--seeds 5] [--kernels jacobi harris ...]

Stock MetaSchedule gets three times as long. The winners are rebuilt, checked and timed in turns.
It also writes work/race.html, with each tuner's curves.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import defaultdict
from statistics import geometric_mean, median

from common import HERE, WORK, fresh, headings, row

RACERS = ["random", "droplet", "ga-dqn", "xgb", "auto", "stock"]
RACED = ["jacobi", "matmul:384x384x384+tiled"]


def run_stock(spec, db, seed, seconds):
    """Stock has no time limit, so it is stopped. Small batches give it results before then."""
    db.mkdir(parents=True)
    command = [sys.executable, "-B", HERE / "stock_tune.py", spec, "10000", db, str(seed + 1), "8"]
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen(command, start_new_session=True, **quiet)
    try:
        sys.exit(f"stock_tune.py ended early, with status {process.wait(seconds)}")
    except subprocess.TimeoutExpired:
        pass
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def best_times(mod, databases):
    """Rebuild the winners, check them against one another, and time them in turns."""
    import numpy as np
    import tvm

    import tunebook as library

    models = {db: library.compile(mod, db=db, include_compatible=False) for db in databases}
    shapes = [entry.shape for entry in next(iter(models.values())).inputs]
    inputs = [tvm.runtime.tensor(np.random.default_rng(0).random(s, "float32")) for s in shapes]
    (expected,) = library.compile(mod)(*inputs).values()
    out, times = tvm.runtime.tensor(expected), defaultdict(list)
    for turn in range(9):
        for db, model in models.items():
            (found,) = model(*inputs, out=out).values()
            if not turn:
                np.testing.assert_allclose(found, expected, rtol=1e-4)
            started = time.perf_counter()
            for _ in range(3):
                model(*inputs, out=out)
            times[db].append((time.perf_counter() - started) / 3)
    return {db: median(own) for db, own in times.items()}


def race(specs, seconds, seeds):
    from kernels import kernel, space

    import tunebook as library

    folder = fresh("race")
    headings("Kernel", "Tuner", "Median", "Best", "Worst", "Speed over random", "Trials")
    for spec in specs:
        mod, runs = kernel(spec), defaultdict(dict)
        for seed in range(seeds):
            for tuner in RACERS:
                db = folder / spec.partition(":")[0] / f"{tuner}-{seed}"
                if tuner == "stock":
                    run_stock(spec, db, seed, 3 * seconds)
                else:
                    options = {"space": space(spec), "tuner": tuner, "seed": seed}
                    library.tune(mod, db=db, time_s=seconds, **options)
                records = library.read(db) if any(db.glob("database_*")) else ()
                if any(record.cost_s for record in records):
                    runs[tuner][db] = len(records)
        times = best_times(mod, [db for own in runs.values() for db in own])
        usual = geometric_mean(times[db] for db in runs["random"])
        for tuner in RACERS:
            own = [times[db] for db in runs[tuner]]
            name = f"`{tuner}`" + f" ({len(own)} runs had a result)" * (len(own) < seeds)
            if not own:
                row(f"`{spec}`", name, *[""] * 5)
                continue
            figures = (f"{pick(own) * 1e3:.2f} ms" for pick in (median, min, max))
            speed, trials = usual / geometric_mean(own), median(runs[tuner].values())
            row(f"`{spec}`", name, *figures, f"{speed:.2f}", f"{trials:.0f}")
    library.report(folder, output=WORK / "race.html")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=int, default=6)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--kernels", nargs="+", default=RACED)
    chosen = parser.parse_args()
    race(chosen.kernels, chosen.time, chosen.seeds)
