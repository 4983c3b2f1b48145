"""One library for a range of sizes, beside ONNX Runtime and beside a library for each size.

    python benches/ranges.py ZOO [NAME ...]
    python benches/ranges.py ZOO --open FOLDER [NAME ...]

ZOO is a folder that zoo.py has filled. Nothing is tuned. The convolutional model is models.py's
ResNet-18, with its batch and its image's size left open. "generation" runs examples/generate.py.

With --open, a library with no --dim races the one for a range. Both are kept in FOLDER, and are
compiled only if they are not there.
"""

import itertools
import multiprocessing
import runpy
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnx
import onnxruntime
from common import HERE, THREADS, WORK, alternate, kept_library, row

import tunebook
from tunebook._api.compile import Request, write_library
from tunebook._dispatch.lookup import Dispatch
from tunebook._tvm import targets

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
}
#: For --open. Piper's speech is as long as its data makes it, so it runs on the zoo's own inputs.
OPEN_CASES = CASES | {"piper": ({"batch_size": 1, "phonemes": (1, 512)}, [None])}
ROUNDS, TURN_S, TOKENS = 3, 0.15, 48


def model_path(zoo, name):
    if name != "resnet18":
        return zoo / f"{name}.onnx"
    models.resnet18(path := WORK / "resnet18_open.onnx")
    model = onnx.load(path)
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[2].dim_param, dims[3].dim_param = "height", "width"
    onnx.save(model, path)
    return path


def compiled(path, dims, library):
    """Return the library, its size in bytes, and the processor time that compiling took."""
    start = time.process_time()
    request = Request(Dispatch(None, (), True), targets.resolve(), dims=dims)
    write_library(path, request, library, None, check=False)
    return library, library.stat().st_size, time.process_time() - start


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


def compare(zoo, name):
    (ranges, points), path = CASES[name], model_path(zoo, name)
    all_sizes = [dict(zip(ranges, point, strict=True)) for point in points]
    names = [WORK / f"{name}_{kind}.so" for kind in ("range", *range(len(points)))]
    with ProcessPoolExecutor(THREADS, multiprocessing.get_context("spawn")) as pool:
        whole, *each = pool.map(compiled, itertools.repeat(path), [ranges, *all_sizes], names)
    ranged, (_, ranged_bytes, ranged_s) = tunebook.load(whole[0]), whole
    session, speeds, costs = reference(path), [], []
    for point, sizes, (library, *cost) in zip(points, all_sizes, each, strict=True):
        fixed = tunebook.load(library)
        library.unlink()
        inputs = made_up(ranged, sizes)
        for ours, theirs in zip(ranged(inputs).values(), session.run(None, inputs), strict=True):
            assert np.abs(ours - theirs).max() <= 1e-3 * np.abs(theirs).max(), (name, sizes)
        rivals = {
            "range": lambda inputs=inputs: ranged(inputs),
            "fixed": lambda fixed=fixed, inputs=inputs: fixed(inputs),
            "theirs": lambda inputs=inputs: session.run(None, inputs),
        }
        (seconds, _), *others = alternate(rivals, ROUNDS, TURN_S).values()
        speeds.append([1 / speed for _, speed in others])
        costs.append(cost)
        row(
            name,
            "x".join(map(str, point)),
            f"{seconds * 1e3:.1f} ms",
            *(f"{s:.2f}" for s in speeds[-1]),
        )
    size, seconds = map(statistics.median, zip(*costs, strict=True))
    print(
        f"{name}: over one size, {ranged_s / seconds:.2f} of the compile time, "
        f"{ranged_bytes / size:.2f} of the file"
    )
    return speeds


def without_sizes(zoo, folder, name):
    (ranges, points), path = OPEN_CASES[name], model_path(zoo, name)
    flags = [f"--dim={n}={'..'.join(map(str, np.atleast_1d(e)))}" for n, e in ranges.items()]
    ranged = tunebook.load(kept_library(folder / f"{name}_range.so", path, *flags))
    unbounded, speeds = tunebook.load(kept_library(folder / f"{name}_open.so", path)), []
    for point in points:
        if point:
            inputs = made_up(ranged, dict(zip(ranges, point, strict=True)))
        else:
            inputs = dict(np.load(zoo / f"{name}.npz"))
        for ours, theirs in zip(unbounded(inputs).values(), ranged(inputs).values(), strict=True):
            assert np.abs(ours - theirs).max() <= 1e-3 * np.abs(theirs).max(), (name, point)
        rivals = {model: partial(model, inputs) for model in (ranged, unbounded)}
        speeds.append(alternate(rivals, 3 * ROUNDS, 0.05, settling_s=0)[unbounded][1])
    sizes = ", ".join("x".join(map(str, point or ["its own"])) for point in points)
    row(name, sizes, ", ".join(f"{speed:.2f}" for speed in speeds))
    return speeds


def main_open(zoo, folder, *names):
    row("Model", "Sizes", "Speed with no --dim, over that with a range")
    speeds = [s for name in names or OPEN_CASES for s in without_sizes(zoo, Path(folder), name)]
    print(f"Geometric mean {statistics.geometric_mean(speeds):.2f}, lowest {min(speeds):.2f}")


def generation(zoo):
    generate = runpy.run_path(HERE.parent / "examples" / "generate.py")["generate"]
    ours, theirs = [], []
    for name in ("gpt2_prefill", "gpt2_decode"):
        path, library = zoo / f"{name}.onnx", WORK / f"{name}_range.so"
        if not library.exists():
            compiled(path, CASES[name][0], library)
        ours.append(tunebook.load(library))

        def run(*arrays, session=reference(path)):  # noqa: B008 (one session for each model)
            feeds = {entry.name: a for entry, a in zip(session.get_inputs(), arrays, strict=True)}
            return dict(enumerate(session.run(None, feeds)))

        theirs.append(run)
    prompt = np.load(zoo / "gpt2_prefill.npz")["input_ids"][0, :11].tolist()
    rivals = {
        name: lambda pair=pair: list(itertools.islice(generate(*pair, prompt), TOKENS))
        for name, pair in (("theirs", theirs), ("ours", ours))
    }
    assert rivals["ours"]() == rivals["theirs"](), "the tokens differ"
    seconds, speed = alternate(rivals, ROUNDS, 0)["ours"]
    print(f"generation: {TOKENS / seconds:.1f} tokens a second, {speed:.2f} of ONNX Runtime's")


def main(zoo, *names):
    WORK.mkdir(exist_ok=True)
    if names[:1] == ("--open",):
        main_open(Path(zoo), *names[1:])
        return
    row("Model", "Size", "Time", "Speed over a library for that size", "Over ONNX Runtime's")
    speeds = [
        pair for name in CASES if name in (names or CASES) for pair in compare(Path(zoo), name)
    ]
    for rival, own in zip(("one size", "ONNX Runtime"), zip(*speeds, strict=True), strict=False):
        print(
            f"Over {rival}: geometric mean {statistics.geometric_mean(own):.2f}, "
            f"lowest {min(own):.2f}"
        )
    if not names or "generation" in names:
        generation(Path(zoo))


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
