"""Libraries for any size, beside those for a range and beside ONNX Runtime.

    python benches/ranges.py ZOO [NAME ...]

ZOO is a folder that zoo.py has filled. Nothing is tuned. The convolutional model is models.py's
ResNet-18, with its batch and its image's size left open.
"""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnx
import onnxruntime
from common import LIBRARIES, THREADS, WORK, alternate, headings, kept_library, row

import tunebook

TEXT = [(1, 1), (1, 13), (3, 61), (1, 131), (1, 509)]
#: For each model, the ranges of its dimensions, and the sizes to time them at.
CASES = {
    "minilm": ({"batch_size": (1, 8), "sequence_length": (1, 512)}, TEXT),
    "distilbert": ({"batch": (1, 8), "length": (1, 512)}, TEXT),
    "gpt2_prefill": ({"length": (1, 512)}, [(1,), (7,), (31,), (127,), (251,)]),
    "gpt2_decode": (
        {"past": (0, 1023), "total": (1, 1024)},
        [(n, n + 1) for n in (1, 13, 127, 509, 1021)],
    ),
    "resnet18": (
        {"batch": (1, 8), "height": (32, 512), "width": (32, 512)},
        [(1, 61, 61), (1, 127, 97), (1, 224, 224), (3, 163, 163), (1, 383, 317)],
    ),
    # Piper's speech is as long as its data makes it, so it runs on the zoo's own inputs.
    "piper": ({"batch_size": 1, "phonemes": (1, 512)}, [None]),
}


def model_path(zoo, name):
    if name != "resnet18":
        return zoo / f"{name}.onnx"
    models.resnet18(path := WORK / "resnet18_open.onnx")
    model = onnx.load(path)
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[2].dim_param, dims[3].dim_param = "height", "width"
    onnx.save(model, path)
    return path


def reference(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 3
    return onnxruntime.InferenceSession(path, options)


def made_up(model, sizes):
    rng, arrays = np.random.default_rng(0), {}
    for entry in model.inputs:
        shape = [sizes.get(size, size) for size in entry.shape]
        if entry.name == "input_ids":
            arrays[entry.name] = rng.integers(1000, 20000, shape)
        else:
            values = np.ones(shape) if entry.dtype == "int64" else rng.standard_normal(shape)
            arrays[entry.name] = values.astype(entry.dtype)
    return arrays


def libraries(zoo, name):
    path, ranges = model_path(zoo, name), CASES[name][0].items()
    flags = [f"--dim={n}={'..'.join(map(str, np.atleast_1d(ends)))}" for n, ends in ranges]
    ranged = kept_library(LIBRARIES / f"{name}-range.so", path, *flags)
    return path, ranged, kept_library(LIBRARIES / f"{name}-open.so", path)


def compare(zoo, name, path, *built):
    (ranges, points), (ranged, unbounded) = CASES[name], map(tunebook.load, built)
    session, speeds = reference(path), []
    for point in points:
        if point:
            inputs = made_up(ranged, dict(zip(ranges, point, strict=True)))
        else:
            inputs = dict(np.load(zoo / f"{name}.npz"))
        for ours, theirs in zip(unbounded(inputs).values(), session.run(None, inputs), strict=True):
            assert np.abs(ours - theirs).max() <= 1e-3 * np.abs(theirs).max(), (name, point)
        ours, theirs = partial(unbounded, inputs), partial(session.run, None, inputs)
        over_range = alternate({0: partial(ranged, inputs), 1: ours}, 9, 0.05, settling_s=0)[1][1]
        speeds.append((over_range, alternate({0: theirs, 1: ours}, 3, 0.1)[1][1]))
    sizes = ", ".join("x".join(map(str, point or ["its own"])) for point in points)
    row(
        f"`{name}`",
        sizes,
        *(", ".join(f"{s:.2f}" for s in own) for own in zip(*speeds, strict=True)),
    )
    return speeds


def main(zoo, *names):
    WORK.mkdir(exist_ok=True)
    with ThreadPoolExecutor(THREADS) as pool:
        built = list(pool.map(partial(libraries, Path(zoo)), names := names or CASES))
    headings("Model", "Sizes", "Speed over a range's", "Over ONNX Runtime's")
    speeds = [s for n, own in zip(names, built, strict=True) for s in compare(Path(zoo), n, *own)]
    row(
        "Geometric mean",
        "",
        *(f"{statistics.geometric_mean(own):.2f}" for own in zip(*speeds, strict=True)),
    )


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
