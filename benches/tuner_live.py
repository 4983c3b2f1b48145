"""The tuners on live kernels: in equal wall time, and `round` with few measurements.

    python benches/tuner_live.py [--time 12] [--seeds 1]

The rank model is trained on other shapes, each tuned by `auto` and by `random`. All the winners of
one kernel are rebuilt, checked and timed in alternation by the independent judge.
"""

import argparse
from collections import defaultdict
from statistics import geometric_mean

from common import WORK, fresh, judge, row, tunebook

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["train", "round", "time"])
    parser.add_argument("--time", type=int, default=12)
    parser.add_argument("--seeds", type=int, default=1)
    chosen = parser.parse_args()
    if "train" in chosen.parts:
        train()
    if "round" in chosen.parts:
        few_measurements(chosen.seeds)
    if "time" in chosen.parts:
        equal_time(NEW[:3], chosen.time, chosen.seeds)
