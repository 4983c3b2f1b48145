"""Hunt for slow kernels: race many models with both peers, and rank kernels by the time they lose.

    python benches/hunt.py FOLDER [NAME ...]

FOLDER is one that `families.py` has filled, or any other with NAME.onnx and NAME.npz. Each model is
compiled and checked with the defaults, unless its library is in work/libraries already. Prints the
speeds, and then the kernels that lose the largest shares of their models' time.
"""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import race
from common import LIBRARIES, THREADS, headings, kept_library, row, tunebook

ROUNDS, KERNELS_SHOWN, COLUMNS = 5, 5, 3


def build(model):
    return kept_library(
        LIBRARIES / f"{model.stem}.so", model, "--inputs", model.with_suffix(".npz")
    )


def main(folder, *names):
    models = [Path(folder, f"{n}.onnx") for n in names] or sorted(Path(folder).glob("*.onnx"))
    with ThreadPoolExecutor(THREADS) as pool:
        libraries = list(pool.map(build, models))
    speeds, losses = [], []
    for model, library in zip(models, libraries, strict=True):
        inputs = model.with_suffix(".npz")
        ours = race.race(model, dict(np.load(inputs)), [library], ROUNDS)[str(library)]
        assert ours["error"] < 1e-3, f"{model} is off by {ours['error']}"
        speeds.append((ours["over_best_peer"], model.stem, ours["spread"]))
        profile, _ = tunebook("profile", library, "--inputs", inputs, "--repeat", ROUNDS)
        for kernel in profile["kernels"]:
            share = (kernel["lost_s"] or 0) / profile["total_s"]
            losses.append((share, model.stem, kernel["name"]))
    headings(*["Family", "Speed"] * COLUMNS)
    cells = [(f"`{n}`", f"{s:.2f} ±{(high - low) / 2:.2f}") for s, n, (low, high) in sorted(speeds)]
    height = -(-len(cells) // COLUMNS)
    for first in range(height):
        row(*(cell for pair in cells[first::height] for cell in pair))
    mean = statistics.geometric_mean(speed for speed, *_ in speeds)
    worst = sorted(losses, reverse=True)[:KERNELS_SHOWN]
    named = ", ".join(f"`{kernel}` in `{model}` ({share:.0%})" for share, model, kernel in worst)
    print(f"\nThe geometric mean is {mean:.2f}. The kernels that lose most of a run are {named}.")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
