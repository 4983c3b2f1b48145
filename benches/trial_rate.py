"""Trials a second, beside another release of tunebook.

    python benches/trial_rate.py RELEASE [MODEL ...] [--time 15] [--seeds 0]

RELEASE is a folder that holds the other release's package. The two take turns, with default
settings. The search's rate leaves out start-up and the finals, and the whole run's has both.
"""

import argparse
import json
import os
import subprocess
import sys
from statistics import geometric_mean

from common import HERE, fresh, row
from zoo_tuned import keep

KERNELS = ("matmul:128x1536x384", "conv2d:1x64x56x64x3x1", "depthwise:1x144x56x3x1")
PROGRAM = """
import json, sys, tunebook
seen = {}
result = tunebook.tune(
    sys.argv[1], db=sys.argv[2], time_s=float(sys.argv[3]), seed=int(sys.argv[4]),
    progress=lambda so_far: seen.setdefault(so_far.trials, so_far.wall_s),
)
search_s = seen[result.trials] - seen[0]
print(json.dumps([result.trials / search_s, result.trials / result.wall_s]))
"""


def rates(package, model, seconds, seed):
    command = [sys.executable, "-c", PROGRAM, model, fresh("rate"), str(seconds), str(seed)]
    environment = os.environ | {"PYTHONPATH": str(package)}
    return json.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("release")
    parser.add_argument("models", nargs="*", default=KERNELS)
    parser.add_argument("--time", type=int, default=15)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options, ratios = parser.parse_args(), []
    row("Model", "Seed", "Search: theirs", "Ours", "Ratio", "Whole run: theirs", "Ours", "Ratio")
    for seed in options.seeds:
        for model in options.models:
            packages = options.release, HERE.parent / "python"
            theirs, ours = (rates(package, model, options.time, seed) for package in packages)
            keep("trial_rate", model=model, seed=seed, theirs=theirs, ours=ours)
            pairs = list(zip(theirs, ours, strict=True))
            ratios.append([b / a for a, b in pairs])
            row(f"`{model}`", seed, *(f"{x:.2f}" for a, b in pairs for x in (a, b, b / a)))
    search, whole = map(geometric_mean, zip(*ratios, strict=True))
    print(f"Geometric means: {search:.2f} in the search, {whole:.2f} over the whole run")


if __name__ == "__main__":
    main()
