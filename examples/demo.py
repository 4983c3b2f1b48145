"""Tunes, compiles and runs a small image classifier, and shows its time before and after."""

import os
import statistics
import sys
import tempfile
import time

os.environ.setdefault("TVM_NUM_THREADS", str(os.cpu_count()))  # TVM would take half the cores

import numpy as np
import tvm
from tvm import relax

import tunebook

TUNING_S = 40


def classifier() -> tvm.IRModule:
    rng = np.random.default_rng(0)

    def weights(*shape: int) -> relax.Expr:
        return relax.const(rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("float32"))

    image = relax.Var("image", relax.TensorType((1, 3, 96, 96), "float32"))
    builder, op = relax.BlockBuilder(), relax.op
    with builder.function("main", [image]):
        with builder.dataflow():
            x = image
            for before, after, stride in ((3, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2)):
                x = op.nn.conv2d(x, weights(after, before, 3, 3), strides=stride, padding=1)
                x = builder.emit(op.nn.relu(x + weights(1, after, 1, 1)))
            scores = op.matmul(op.mean(x, axis=[2, 3]), weights(128, 10))
            result = builder.emit_output(op.nn.softmax(scores))
        builder.emit_func_output(result)
    return builder.get()


def show(progress: tunebook.TuneResult) -> None:
    if sys.stderr.isatty():
        print(f"\r{progress.wall_s:3.0f} s, {progress.trials} trials", end="", file=sys.stderr)


def main() -> None:
    model = classifier()
    print(f"Tuning a small classifier for {TUNING_S} s...", flush=True)
    with tempfile.TemporaryDirectory() as db:
        result = tunebook.tune(model, db=db, time_s=TUNING_S, progress=show)
        print(f"\r{result.trials} trials on {len(result.kernels)} kernels. Compiling...")
        host = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
        builds = {
            "Before: TVM, untuned": tvm.compile(model, tvm.target.Target(host)),
            "tunebook, no tuning": tunebook.compile(model),
            "After: tunebook, tuned": tunebook.compile(model, db=db),
        }
    runs = {name: relax.VirtualMachine(built, tvm.cpu())["main"] for name, built in builds.items()}
    image = tvm.runtime.tensor(np.random.default_rng(1).random((1, 3, 96, 96), "float32"))
    outputs = [run(image).numpy() for run in runs.values()]
    for output in outputs[1:]:
        np.testing.assert_allclose(output, outputs[0], atol=1e-4)

    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(7):  # in turns, as a machine's speed drifts
        for name, run in runs.items():
            for _ in range(3):
                start = time.perf_counter()
                run(image)
                samples[name].append(time.perf_counter() - start)
    before = statistics.median(next(iter(samples.values())))
    for name, times in samples.items():
        median = statistics.median(times)
        print(f"{name:24}{median * 1e3:8.2f} ms {before / median:6.1f}x")
    print("All three give the same scores.")


if __name__ == "__main__":
    main()
