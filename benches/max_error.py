"""What --max-error gains on the float32 models of the zoo, and the errors that result.

    python benches/max_error.py ZOO [NAME ...] [--rounds N] [--reuse]

Each model is compiled in float32, and at 1% with no samples. Where ZOO has real calls in the
folders NAME.given and NAME.test, it is also compiled at 5% with the first, and errors are measured
on the second. Otherwise they are measured on the model's one input.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnxruntime
import race
from common import WORK, row
from zoo_speed import compiled, stored_as

import tunebook


def worst_error(model, library, calls):
    """Return the root mean square error of the worst output, as a share of that output's own."""
    reference, ours = onnxruntime.InferenceSession(model), tunebook.load(library)
    squares = [
        [
            (np.square(found - wanted, dtype="f8").sum(), np.square(wanted, dtype="f8").sum())
            for found, wanted in zip(ours(call).values(), reference.run(None, call), strict=True)
        ]
        for call in calls
    ]
    differences, sizes = np.sum(squares, 0).T
    return np.sqrt(differences / sizes).max()


def measure(model, options):
    """Print a model's rows. Return each budget's speed over float32 and over the faster peer."""
    inputs, given = dict(np.load(model.with_suffix(".npz"))), model.with_suffix(".given")
    flags = {"float32": [], "1%": ["--max-error=1%"]}
    if given.is_dir():
        flags["5%"] = ["--max-error=5%", "--inputs", given]
    paths = {budget: WORK / "max_error" / f"{model.stem}-{budget}.so" for budget in flags}
    seconds = {
        budget: f"{compiled(model, inputs, path, *flags[budget]):.0f} s"
        for budget, path in paths.items()
        if not (options.reuse and path.exists())
    }
    raced = race.race(model, inputs, paths.values(), options.rounds)
    calls = [dict(np.load(file)) for file in model.with_suffix(".test").glob("*.npz")] or [inputs]
    wide, speeds = raced[str(paths.pop("float32"))]["turns"], {}
    for budget, path in paths.items():
        own = raced[str(path)]
        low, speed, high = np.quantile(np.divide(wide, own["turns"]), [0.25, 0.5, 0.75])
        speeds[budget] = speed, own["over_best_peer"]
        row(
            f"`{model.stem}`",
            budget,
            f"{speed:.2f} ({low:.2f} to {high:.2f})",
            f"{own['over_best_peer']:.2f}",
            f"{worst_error(model, path, calls):.2%}",
            f"{seconds.get(budget, '')} ({seconds.get('float32', '')})",
        )
    return speeds


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=race.ROUNDS)
    parser.add_argument("--reuse", action="store_true", help="keep libraries that are there")
    options = parser.parse_args()
    (WORK / "max_error").mkdir(parents=True, exist_ok=True)
    models = [options.zoo / f"{name}.onnx" for name in options.names]
    models = models or [m for m in sorted(options.zoo.glob("*.onnx")) if not stored_as(m)[1]]
    row("Model", "Budget", "Over float32", "Over the faster peer", "Error", "Compiling (float32)")
    found = [measure(model, options) for model in models]
    for budget in ("1%", "5%"):
        if speeds := [own[budget] for own in found if budget in own]:
            means = (f"{geometric_mean(column):.2f}" for column in zip(*speeds, strict=True))
            row("Geometric mean", budget, *means, "", "")


if __name__ == "__main__":
    main()
