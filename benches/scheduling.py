"""The default task scheduler beside round-robin, on a model with many unequal kernels.

    python benches/scheduling.py ZOO [NAME ...] [--time 100] [--seeds 0] [--replays 50] [--reuse]

Live, round-robin gets the time and the default rule 0.6 of it, start-up and finals included. Then
the trials of those runs and of zoo_tuned.py are replayed through both rules, in roughly their
recorded order. A kernel whose recorded trials are used up still costs time, and gains no more.
"""

import json
import math
import random
from collections import Counter, defaultdict
from statistics import fmean, median, quantiles
from types import SimpleNamespace

from common import THREADS, WORK, row
from zoo_tuned import database, keep, speedup, tune_beside, zoo_parser

from tunebook._records import notes
from tunebook._records.sources import find_sources
from tunebook._tuning.tally import Tally
from tunebook._tuning.task_scheduler import TaskScheduler
from tunebook.search import Scheduler

SHARES = {"round-robin": 1, "default": 0.6}
# A smaller gain would not get through the finals.
CLEAR = 0.98


class Recorded:
    """What the scheduler sees of a task, with recorded trials for its search."""

    is_open, has_tried_default, flops = True, True, 0

    def __init__(self, kernel, trials, rng):
        self.name, self.limit_s = kernel.name, kernel.limit_s or 0
        self.kernel = SimpleNamespace(weight=kernel.calls, calls=Counter({0: kernel.calls}))
        best = SimpleNamespace(cost=kernel.default_s)
        self.leaderboard = SimpleNamespace(best=best, slowdown=1)
        self.search, self._default_s = SimpleNamespace(pending=0), kernel.default_s
        self._usual_s = fmean(seconds for *_, seconds in trials)
        self.tally = Tally(trials=1, rounds={0: kernel.default_s}, trial_s=self._usual_s)
        self._trials = iter(sorted(trials, key=lambda t: t[0] * rng.lognormvariate(0, 0.5))[1:])

    def ask(self):
        return next(self._trials, (0, math.inf, self._usual_s))

    def tell(self, trial, number):
        _, ratio, seconds = trial
        best = self.leaderboard.best
        if ratio * self._default_s < CLEAR * best.cost:
            best.cost = ratio * self._default_s
        self.tally.rounds[number] = best.cost
        self.tally.note_duration(seconds)
        return seconds


def recorded(databases):
    """Return each kernel's trials: the place in its run, the time over the default's, the cost."""
    found = defaultdict(list)
    for db in databases:
        runs = defaultdict(list)
        for note in notes.read(find_sources([db])):
            runs[note.workload].append(note.notes())
        for workload, own in runs.items():
            for place, trial in enumerate(own if own[0].steady_s else ()):
                ratio = (trial.steady_s or math.inf) / own[0].steady_s
                seconds = trial.build_s / THREADS + trial.check_s + trial.timing_s
                if place or not found[workload]:
                    found[workload].append((place, ratio, seconds))
        if db == databases[0]:
            names = {own[0].kernel: workload for workload, own in runs.items()}
    return {name: found[workload] for name, workload in names.items() if found[workload]}


def curve(rule, model, trials, seed, budget_s):
    """Return the seconds of search and the model's speed over its default, after each trial."""
    tasks = [
        Recorded(kernel, trials[kernel.name], random.Random(f"{seed} {kernel.name}"))
        for kernel in model.kernels
        if kernel.name in trials
    ]

    def kernels_s():
        return sum(task.kernel.weight * task.leaderboard.best.cost for task in tasks)

    total_s = sum(kernel.calls * kernel.default_s for kernel in model.kernels)
    rest_s, points = total_s - kernels_s(), [(0, 1)]
    scheduler = TaskScheduler(tasks, Scheduler(rule), 1, lambda _: None)
    while points[-1][0] < budget_s:
        ((task, trial),) = scheduler.ask(1)
        spent_s = points[-1][0] + task.tell(trial, scheduler.round)
        points.append((spent_s, total_s / (rest_s + kernels_s())))
    return points


def replay(name, databases, replays):
    (model,), trials = notes.read_model_times(find_sources(databases[:1])), recorded(databases)
    budget_s = sum(seconds for own in recorded(databases[:1]).values() for *_, seconds in own[1:])
    shares, finals = [], []
    for seed in range(replays):
        theirs, ours = (curve(rule, model, trials, seed, budget_s) for rule in SHARES)
        reached = (spent_s for spent_s, speed in ours if speed >= theirs[-1][1])
        shares.append(next(reached, math.inf) / budget_s)
        finals.append((theirs[-1][1], ours[-1][1]))
    keep("scheduling replay", model=name, budget_s=budget_s, shares=shares, finals=finals)
    low, _, high = quantiles((min(share, 1) for share in shares), method="inclusive")
    theirs, ours = map(fmean, zip(*finals, strict=True))
    print(
        f"{name}, {replays} replays of {budget_s:.0f} s of search: round-robin ends at {theirs:.3f}"
        f" and the default at {ours:.3f}. It reaches round-robin's speed in {median(shares):.2f} of"
        f" the time (the middle half: {low:.2f} to {high:.2f}).",
        flush=True,
    )


def main():
    parser = zoo_parser(__doc__, ["mobilenet_v3"], 100)
    parser.add_argument("--replays", type=int, default=50)
    parser.add_argument("--reuse", action="store_true", help="keep finished live runs")
    options = parser.parse_args()
    row("Model", "Seed", "Rule", "Time", "Trials", "Speed over the default")
    for name in options.names:
        databases = []
        for seed in options.seeds:
            for rule, share in SHARES.items():
                label = f"scheduling-{rule}-{seed}"
                databases.append(db := WORK / label / name)
                if not (options.reuse and (db / "result.json").exists()):
                    chosen = "--time", share * options.time, "--scheduler", rule, "--seed", seed
                    result = tune_beside(options.zoo, name, label, *chosen)[1]
                    (db / "result.json").write_text(json.dumps(result))
                    keep("scheduling", model=name, seed=seed, rule=rule, tuning=result)
                result = json.loads((db / "result.json").read_text())
                cells = f"{result['wall_s']:.0f} s", result["trials"], f"{speedup(result):.3f}"
                row(f"`{name}`", seed, rule, *cells)
        replay(name, databases + [database(name)] * database(name).exists(), options.replays)


if __name__ == "__main__":
    main()
