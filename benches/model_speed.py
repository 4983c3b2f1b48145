"""Whole models beside ONNX Runtime, with no measuring and after tuning.

    python benches/model_speed.py [resnet18 minilm mobilenetv2] [--time 300] [--batch 1] [--length 128]

`--time 0` leaves tuning out. Outputs are checked against ONNX Runtime's before anything is timed.
"""

import argparse
import os
import shutil

import mobilenet
import numpy as np
import onnxruntime
import tvm
from common import THREADS, WORK, alternate, row, script, tunebook

MODELS = ["resnet18", "minilm", "mobilenetv2"]


def model_file(name):
    path = WORK / f"{name}.onnx"
    if not path.exists():
        WORK.mkdir(exist_ok=True)
        mobilenet.write(path) if name == "mobilenetv2" else script("models.py", name, path)
    return path


def inputs(name, options):
    rng, tokens = np.random.default_rng(0), (options.batch, options.length)
    if name != "minilm":
        return {"input": rng.normal(size=(options.batch, 3, 224, 224)).astype("float32")}
    mask = np.ones(tokens, "int64")
    mask[:, -options.length // 8 :] = 0
    ids = rng.integers(0, 30000, tokens)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros(tokens, "int64")}


def compare(name, options):
    path, feeds, db = model_file(name), inputs(name, options), WORK / f"db-{name}"
    model = [path, *(f"--shape={key}={'x'.join(map(str, x.shape))}" for key, x in feeds.items())]
    builds, tuning = {"default": []}, None
    if options.time:
        shutil.rmtree(db, ignore_errors=True)
        tuning, wall_s = tunebook("tune", *model, "--db", db, "--time", options.time)
        builds["tuned"] = ["--db", db]

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, settings)
    expected = session.run(None, feeds)[0]
    rivals, error = {"onnxruntime": lambda: session.run(None, feeds)}, 0
    tensors = [tvm.runtime.tensor(array) for array in feeds.values()]
    for kind, arguments in builds.items():
        library = WORK / f"{name}-{kind}.so"
        tunebook("compile", *model, *arguments, "-o", library)
        main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())["main"]
        error = max(error, np.abs(main(*tensors).numpy() - expected).max() / np.abs(expected).max())
        assert error < 1e-4
        rivals[kind] = lambda main=main: main(*tensors)

    results = alternate(rivals, rounds=15, turn_s=0.2)
    cells = [f"{seconds * 1e3:.2f} ms ({speed:.2f})" for seconds, speed in results.values()]
    row(name, *cells, f"{error:.0e}")
    if tuning:
        print(f"  {tuning['trials']} trials ({tuning['failed']} failed) in {wall_s:.0f} s; the slowest:")
        timed = [kernel for kernel in tuning["kernels"] if kernel["best_s"]]
        total = sum(kernel["weight"] * kernel["best_s"] for kernel in timed)
        for kernel in sorted(timed, key=lambda k: -k["weight"] * k["best_s"])[:8]:
            share, rate = kernel["weight"] * kernel["best_s"] / total, kernel["flops"] / kernel["best_s"]
            print(f"  {kernel['name']:48} {share:6.1%} {rate / 1e9:6.1f} GFLOP/s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--time", type=int, default=300)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    chosen = parser.parse_args()
    os.environ["TVM_NUM_THREADS"] = str(THREADS)
    row("Model", "ONNX Runtime", "Default (speed)", *["Tuned (speed)"] * bool(chosen.time), "Error")
    for model_name in chosen.models:
        compare(model_name, chosen)
