"""How far quantised models stray from their float32 originals, here and in ONNX Runtime.

    python benches/quantised_error.py ZOO [NAME ...] [--inputs 64]

It takes the libraries that zoo_speed.py has compiled. One value that rounds the other way can move
a quantised model's whole answer, so the error is a root mean square over many inputs.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from common import WORK, row

import tunebook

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


def squared_errors(zoo, name, count):
    """Return a row for each input: the squares of the original's output and of the two errors."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    original, theirs = (
        onnxruntime.InferenceSession(zoo / f"{model}.onnx", options)
        for model in (ORIGINALS[name], name)
    )
    ours, inputs = tunebook.load(WORK / "zoo" / f"{name}.so"), dict(np.load(zoo / f"{name}.npz"))
    rng, rows = np.random.default_rng(0), []
    for feeds in (varied(inputs, rng) for _ in range(count)):
        truth = original.run(None, feeds)[0].astype("float64")
        found = 0, theirs.run(None, feeds)[0], next(iter(ours(feeds).values()))
        rows.append([np.square(output - truth).sum() for output in found])
    return np.array(rows)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*", default=list(ORIGINALS))
    parser.add_argument("--inputs", type=int, default=64)
    options = parser.parse_args()
    row("Model", "ONNX Runtime's error", "Ours", "Ratio", "Its middle 90%, over resamples")
    for name in options.names:
        rows = squared_errors(options.zoo, name, options.inputs)
        scale, theirs, ours = np.sqrt(rows.sum(0))
        drawn = np.sqrt(np.random.default_rng(0).choice(rows, (500, len(rows))).sum(1))
        low, high = np.quantile(drawn[:, 2] / drawn[:, 1], [0.05, 0.95])
        errors = f"{theirs / scale:.2g}", f"{ours / scale:.2g}", f"{ours / theirs:.2f}"
        row(f"`{name}`", *errors, f"{low:.2f} to {high:.2f}")


if __name__ == "__main__":
    main()
