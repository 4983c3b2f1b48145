"""A short run that starts from other models' history, beside one that starts cold.

    python benches/warm_starts.py ZOO [NAME ...] [--time 45] [--seeds 0]

The history is every database of zoo_tuned.py but the model's own. Each speed is over the default,
as the run's own finals measured it. A trial counts as a gain if it beats the default by 2%.
"""

import sys
from collections import defaultdict
from statistics import fmean

from common import row
from zoo_tuned import FOLDER, keep, speedup, tune_beside, zoo_parser

from tunebook._records import notes
from tunebook._records.sources import find_sources

# So many of a kernel's trials after its default come before its tuner has much to go on.
OPENING = 6


def share_of_gains(db):
    trials = defaultdict(list)
    for note in notes.read(find_sources([db])):
        trials[note.workload].append(note.notes().steady_s)
    opening = [(own[0], s) for own in trials.values() if own[0] for s in own[1 : 1 + OPENING]]
    return fmean(
        [bool(seconds) and seconds < 0.98 * default for default, seconds in opening] or [0]
    )


def main():
    options = zoo_parser(__doc__, ["resnet50"], 45).parse_args()
    row("Model", "Seed", "Start", "Trials", "Speed", f"Share of gains, first {OPENING} trials")
    for name in options.names:
        others = [
            f.parent
            for f in FOLDER.glob("*/result.json")
            if f.parent.name.rpartition("-")[0] != name
        ]
        if not others:
            sys.exit("Run zoo_tuned.py on other models first.")
        history = [f"--from={db}" for db in others]
        for seed in options.seeds:
            for start, sources in {"cold": [], "warm": history}.items():
                chosen = "--time", options.time, "--seed", seed, *sources
                db, result = tune_beside(options.zoo, name, f"{start}-start", *chosen)
                gains = share_of_gains(db)
                keep("warm_starts", model=name, seed=seed, start=start, gains=gains, tuning=result)
                row(
                    f"`{name}`",
                    seed,
                    start,
                    result["trials"],
                    f"{speedup(result):.3f}",
                    f"{gains:.0%}",
                )


if __name__ == "__main__":
    main()
