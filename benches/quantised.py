"""Quantised models: their speed, and how far they stray from their float32 originals.

    python benches/quantised.py ZOO [NAME ...]

One value that rounds the other way can move a quantised model's whole answer, so the error is a
root mean square over many inputs.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import race
from common import LIBRARIES, headings, kept_library, row, shapes_of

import tunebook

ROUNDS, INPUTS = 5, 32
ORIGINALS = {
    "distilbert_int8": "distilbert",
    "gpt2_4bit": "gpt2_decode",
    "minilm_fp16": "minilm",
    "minilm_int8": "minilm",
    "mobilenet_v2_qlinear": "mobilenet_v2",
    "resnet50_qdq": "resnet50",
}


def varied(inputs, rng):
    """Return the zoo's inputs with some tokens replaced, or with the image moved."""
    if "input_ids" not in inputs:
        return {name: np.roll(x, rng.integers(0, 224, 2), (2, 3)) for name, x in inputs.items()}
    ids = inputs["input_ids"].copy()
    ids[0, rng.integers(0, ids.shape[1], 4)] = rng.integers(1000, 20000, 4)
    return inputs | {"input_ids": ids}


def squared_errors(zoo, name, library):
    """Return a row for each input: the squares of the original's output and of the two errors."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    original, theirs = (
        onnxruntime.InferenceSession(zoo / f"{model}.onnx", options)
        for model in (ORIGINALS[name], name)
    )
    ours, inputs = tunebook.load(library), dict(np.load(zoo / f"{name}.npz"))
    rng, rows = np.random.default_rng(0), []
    for feeds in (varied(inputs, rng) for _ in range(INPUTS)):
        truth = original.run(None, feeds)[0].astype("float64")
        found = 0, theirs.run(None, feeds)[0], next(iter(ours(feeds).values()))
        rows.append([np.square(output - truth).sum() for output in found])
    return np.array(rows)


def main(zoo, *names):
    zoo = Path(zoo)
    headings("Model", "Speed", "ONNX Runtime's error", "Ours")
    for name in names or [name for name in ORIGINALS if (zoo / f"{name}.onnx").exists()]:
        model, inputs = zoo / f"{name}.onnx", dict(np.load(zoo / f"{name}.npz"))
        library = kept_library(LIBRARIES / f"{name}.so", model, *shapes_of(inputs))
        ours = race.race(model, inputs, [library], ROUNDS)[str(library)]
        scale, *errors = np.sqrt(squared_errors(zoo, name, library).sum(0))
        speed = f"{ours['over_best_peer']:.2f} ±{np.ptp(ours['spread']) / 2:.2f}"
        row(f"`{name}`", speed, *(f"{error / scale:.2%}" for error in errors))


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
