"""Every tuner, and Optuna's TPE, on the recorded spaces in ../shared/spaces.

    python benches/tuner_regret.py [TUNER...] [--trials 50 100 400] [--seeds 20] [--spaces all]

Regret is 1 - optimum / best found, averaged over seeds and then over spaces. `auto`, `droplet` and
`ga-dqn` were designed on the spaces called `chosen`, and only then run on those called `held-out`.
`round` ranks each space with a model trained on 200 points of each other space with the same knobs.
"""

import argparse
import csv
import functools
import lzma
import os
import random
import warnings
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

os.environ["OPENBLAS_NUM_THREADS"] = "1"

from common import THREADS, headings, outside_data, row

from tunebook import search

TUNERS = ["random", "grid", "ga", "ga-dqn", "ga-random", "droplet", "xgb", "round", "tpe", "auto"]
PATHS = sorted(outside_data("spaces").glob("*/*.csv.xz"))


def is_held_out(path):
    """Whole kernels, so that no other machine's table of a held-out kernel was seen either."""
    kernel = path.name.split("_")[0]
    return kernel in ("convolution-v1", "dedispersion", "matmul") or kernel[-1] in "13579"


@functools.cache
def table(path):
    with lzma.open(path, "rt") as file:
        (*names, _), *rows = csv.reader(file)
    times = {tuple(map(int, r[:-1])): float(r[-1]) if r[-1] else None for r in rows}
    return {name: sorted({point[i] for point in times}) for i, name in enumerate(names)}, times


@functools.cache
def rank_model(path):
    workloads = []
    for other in PATHS:
        knobs, times = table(other)
        if other != path and list(knobs) == list(table(path)[0]):
            points = random.Random(0).sample(list(times), 200)
            workloads.append(
                [(sizes(other) | dict(zip(knobs, p, strict=True)), times[p]) for p in points]
            )
    return search.RankModel.fit(workloads) if workloads else None


def sizes(path):
    """All that the tables tell of a workload is how far its knobs go."""
    return {f"largest {name}": values[-1] for name, values in table(path)[0].items()}


def tpe(knobs, times, trials, seed):
    """TPE cannot be told the constraints, so a point ruled out or repeated costs no trial."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    seen, rng, misses = {}, random.Random(seed), 0
    while len(seen) < min(trials, len(times)):
        if misses >= 3:  # it is going round in circles
            point = rng.choice([point for point in times if point not in seen])
            study.enqueue_trial(
                {k: v.index(x) for (k, v), x in zip(knobs.items(), point, strict=True)}
            )
        trial = study.ask()
        point = tuple(v[trial.suggest_int(k, 0, len(v) - 1)] for k, v in knobs.items())
        misses = misses + 1 if point in seen or point not in times else 0
        if point in times:
            seen[point] = times[point]
        study.tell(trial, times.get(point) or float("inf"))
    return list(seen.values())


def costs(name, path, trials, seed):
    knobs, times = table(path)
    if name == "tpe":
        return tpe(knobs, times, trials, seed)
    options, found = {}, []
    if name == "ga-random":
        name, options = "ga-dqn", {"learn": False}
    if name == "round":
        options = {"rank_model": rank_model(path), "workload": sizes(path)}

    def cost(point):
        found.append(times[tuple(point.values())])
        return found[-1]

    with warnings.catch_warnings(action="ignore"):  # round says when it has no model
        search.minimize(
            cost, knobs, tuner=name, trials=trials, seed=seed, **options,
            allowed=lambda point: tuple(point.values()) in times,
        )  # fmt: skip
    return found


def seeds_for(name, trials, usual):
    """Long runs and TPE are slow, and get fewer."""
    if name in ("random", "grid"):
        return 100 if name == "random" else 1
    return max(1, usual // (5 if trials > 100 else 1) // (4 if name == "tpe" else 1))


def regret(job):
    name, path, trials, seeds = job
    optimum = min(filter(None, table(path)[1].values()))
    runs = (costs(name, path, trials, seed) for seed in range(seeds))
    return fmean(1 - optimum / min(filter(None, run), default=float("inf")) for run in runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tuners", nargs="*", default=TUNERS)
    parser.add_argument("--trials", type=int, nargs="+", default=[50, 100, 400])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--spaces", choices=["all", "chosen", "held-out"], default="all")
    chosen = parser.parse_args()
    paths = [p for p in PATHS if chosen.spaces in ("all", ("chosen", "held-out")[is_held_out(p)])]
    parts = [range(len(paths)), [at for at, path in enumerate(paths) if is_held_out(path)]]
    with ProcessPoolExecutor(THREADS) as pool:

        @functools.cache
        def regrets(name, trials):
            seeds = seeds_for(name, trials, chosen.seeds)
            return list(pool.map(regret, [(name, path, trials, seeds) for path in paths]))

        def shares(name, trials):
            own, base = regrets(name, trials), regrets("random", trials)
            whole, *held_out = (
                f"{sum(own[i] for i in part) / sum(base[i] for i in part):.2f}"
                for part in parts
                if part
            )
            return " ".join([whole, *(f"({share})" for share in held_out)])

        headings("Tuner", *(f"{trials} trials" for trials in chosen.trials))
        for name in (name for name in chosen.tuners if name != "random"):
            row(f"`{name}`", *(shares(name, trials) for trials in chosen.trials))
        row(
            "Random search's own regret",
            *(f"{fmean(regrets('random', n)):.3f}" for n in chosen.trials),
        )
