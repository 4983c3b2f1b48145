"""Models of the zoo after a minute's tuning, beside their defaults.

python benches/zoo_tuned.py ZOO [NAME ...]
"""

import sys
from pathlib import Path

import numpy as np
import race
from common import LIBRARIES, fresh, headings, kept_library, row, shapes_of, tunebook

SECONDS, ROUNDS = 60, 7


def main(zoo, *names):
    headings("Model", "Trials", "Speed over the default")
    for name in names or ("minilm", "mobilenet_v3"):
        model, inputs = Path(zoo, f"{name}.onnx"), dict(np.load(Path(zoo, f"{name}.npz")))
        flags, db, tuned = (model, *shapes_of(inputs)), fresh("tuned"), LIBRARIES / "tuned.so"
        default = kept_library(LIBRARIES / f"{name}-float32.so", *flags)
        result, _ = tunebook("tune", *flags, "--db", db, "--time", SECONDS)
        tunebook("compile", *flags, "--db", db, "-o", tuned)
        raced = race.race(model, inputs, [default, tuned], ROUNDS)
        speeds = np.divide(*(raced[str(library)]["turns"] for library in (default, tuned)))
        low, speed, high = np.quantile(speeds, [0.25, 0.5, 0.75])
        row(f"`{name}`", result["trials"], f"{speed:.2f} ±{(high - low) / 2:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
