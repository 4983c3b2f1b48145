"""The tuners on live kernels: in equal wall time, and `round` with few measurements.

    python benches/tuner_live.py [train] [round] [time] [--time 12] [--seeds 1]
    python benches/tuner_live.py race [--time 6] [--seeds 5] [--kernels jacobi harris ...]

`race` is on larger spaces, and beside stock MetaSchedule, which gets three times as long. It also
writes work/race.html, with each tuner's curves.

The rank model is trained on other shapes, each tuned by `auto` and by `random`. All the winners of
one kernel are rebuilt, checked and timed in alternation by the independent judge.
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

from common import HERE, WORK, fresh, judge, row, tunebook

TRAINING = [
    *("matmul:256x256x256", "matmul:64x768x512", "matmul:100x520x300", "matmul:24x1024x768"),
    *("conv2d:1x32x40x64x3x1", "conv2d:1x128x14x128x3x1", "conv2d:1x48x32x96x3x2"),
    "conv2d:1x192x20x384x1x1",
]
NEW = [
    "matmul:384x640x448",
    "matmul:50x900x640",
    "conv2d:1x96x28x96x3x1",
    "conv2d:1x160x16x512x1x1",
]
TUNERS = ["random", "grid", "ga", "ga-dqn", "droplet", "xgb", "round", "auto"]
MODEL = WORK / "rank.json"
RACERS = ["random", "droplet", "ga-dqn", "xgb", "auto", "stock"]
RACED = ["jacobi", "matmul:384x384x384+tiled"]


def train():
    db = fresh("training")
    for tuner, trials in (("random", 64), ("auto", 128)):
        for spec in TRAINING:
            tunebook(
                "tune",
                spec,
                "--db",
                db / spec.replace(":", "_"),
                "--tuner",
                tuner,
                "--trials",
                trials,
            )
    result, _ = tunebook("train", db, "-o", MODEL)
    print(f"{result['records']} records of {result['workloads']} workloads: {result['quality']}")


def tune(spec, tuner, seed, *limit):
    db = fresh(f"live-{tuner}{limit[0]}")
    model = ["--rank-model", MODEL] if tuner == "round" else []
    return db, tunebook("tune", spec, "--db", db, "--tuner", tuner, "--seed", seed, *model, *limit)[
        0
    ]


def few_measurements(seeds):
    row("Kernel", "`random`, 128 trials", "`round`, 16: speed", "The winner's rank")
    speeds = []
    for spec in NEW:
        for seed in range(seeds):
            base, _ = tune(spec, "random", seed, "--trials", 128)
            db, result = tune(spec, "round", seed, "--trials", 16)
            (ms, _), (_, speed) = judge(spec, base, db)
            speeds.append(speed)
            row(f"`{spec}`", f"{ms:.3f} ms", f"{speed:.2f}", result["kernels"][0]["rank"])
    row("Geometric mean", "", f"{geometric_mean(speeds):.2f}", "")


def equal_time(specs, seconds, seeds):
    speeds, results = defaultdict(list), defaultdict(list)
    for spec in specs:
        for seed in range(seeds):
            default, _ = tune(spec, "auto", seed, "--trials", 1)
            runs = {tuner: tune(spec, tuner, seed, "--time", seconds) for tuner in TUNERS}
            verdicts = judge(spec, default, *(db for db, _ in runs.values()))[1:]
            for (tuner, (_, result)), (_, speed) in zip(runs.items(), verdicts, strict=True):
                speeds[tuner].append(speed)
                results[tuner].append(result)
    row("Tuner", "Speed over the default", "Lowest", "Trials", "Thinking, at most")
    for tuner, own in results.items():
        trials = sum(result["trials"] for result in own) // len(own)
        thinking = max(result["search_s"] / result["wall_s"] for result in own)
        figures = geometric_mean(speeds[tuner]), min(speeds[tuner])
        row(f"`{tuner}`", *(f"{figure:.2f}" for figure in figures), trials, f"{thinking:.1%}")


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
    row("Kernel", "Tuner", "Median", "Best", "Worst", "Speed over random", "Trials")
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
    parser.add_argument("parts", nargs="*", default=["train", "round", "time"])
    parser.add_argument("--time", type=int)
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--kernels", nargs="+", default=RACED)
    chosen = parser.parse_args()
    if "train" in chosen.parts:
        train()
    if "round" in chosen.parts:
        few_measurements(chosen.seeds or 1)
    if "time" in chosen.parts:
        equal_time(NEW[:3], chosen.time or 12, chosen.seeds or 1)
    if "race" in chosen.parts:
        race(chosen.kernels, chosen.time or 6, chosen.seeds or 5)
