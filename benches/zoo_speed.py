"""The zoo's float32 models with no tuning, at three budgets, beside ONNX Runtime and OpenVINO.

    python benches/zoo_speed.py ZOO [NAME ...]

ZOO is a folder that zoo.py has filled. Each model is compiled for the sizes of its inputs: in
float32, at 1% with no samples, and at 5% where samples.py has written some. Errors are measured on
the other samples, or else on the model's one input. The figures are also kept in work/zoo.json.
"""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import race
from common import LIBRARIES, WORK, headings, row, shapes_of, tunebook
from figures import COLUMNS
from quantised import ORIGINALS

ROUNDS = 5


def measure(model):
    """Return the race's figures by column, and the seconds that each compile took."""
    inputs, given = dict(np.load(model.with_suffix(".npz"))), model.with_suffix(".given")
    flags = {"float32": [], "1%": ["--max-error=1%"]}
    flags |= {"5%": ["--max-error=5%", "--inputs", given]} if given.is_dir() else {}
    paths = {budget: str(LIBRARIES / f"{model.stem}-{budget}.so") for budget in flags}
    seconds = [
        tunebook("compile", model, *shapes_of(inputs), *flags[budget], "-o", path)[1]
        for budget, path in paths.items()
    ]
    calls = [dict(np.load(file)) for file in sorted(model.with_suffix(".test").glob("*.npz"))]
    raced = race.race(model, inputs, [race.AS_IT_COMES, *paths.values()], ROUNDS, calls)
    return {
        key: raced[paths.get(key, key)] for key in COLUMNS if paths.get(key, key) in raced
    }, seconds


def cell(own):
    error = f"{own['error']:.2%}" if own["error"] >= 5e-5 else f"{own['error']:.0e}"
    return f"{own['over_best_peer']:.2f}" + f" ({error})" * bool(own["error"])


def main(zoo, *names):
    LIBRARIES.mkdir(parents=True, exist_ok=True)
    models = [Path(zoo, f"{name}.onnx") for name in names] or sorted(Path(zoo).glob("*.onnx"))
    headings("Model", "ms", *COLUMNS.values(), "Spread", "Compiling")
    found = {}
    for model in (model for model in models if model.stem not in ORIGINALS):
        found[model.stem], seconds = own, _ = measure(model)
        spread = max(np.ptp(figures["spread"]) / 2 for figures in own.values())
        cells = (cell(own[key]) if key in own else "" for key in COLUMNS)
        compiling = "/".join(f"{s:.0f}" for s in seconds)
        row(f"`{model.stem}`", f"{own['float32']['ms']:.1f}", *cells, f"±{spread:.2f}", compiling)
        (WORK / "zoo.json").write_text(json.dumps(found))
    columns = (
        [own[key]["over_best_peer"] for own in found.values() if key in own] for key in COLUMNS
    )
    row(
        "Geometric mean",
        "",
        *(f"{geometric_mean(own):.2f}" if own else "" for own in columns),
        "",
        "",
    )


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
