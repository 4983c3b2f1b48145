"""Measures the peak memory of preparing, building and linking, beside the size of the weights.

    python benches/compile_memory.py [MEGABYTES ...]

The model is a stack of dense layers with scales and shifts to fold. The limit is four times its
weights plus 500 MB, for this process and its linker together. Each library is then loaded in stock
TVM and checked against NumPy. Try 2300 for a library of over 2 GB.
"""

import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

WIDTH = 2048
LAYER_MB = 4 * WIDTH * WIDTH / 1e6


def layers(count):
    rng = np.random.default_rng(0)
    base = (rng.random((WIDTH, WIDTH), "float32") - 0.5) * np.float32(2 / WIDTH**0.5)
    for number in range(count):
        yield np.roll(base, number, 0), *rng.uniform(0.5, 1, (2, WIDTH)).astype("float32")


def model(count):
    from tvm import relax

    x, builder = relax.Var("x", relax.TensorType([1, WIDTH], "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            for weights, scale, shift in layers(count):
                product = relax.op.matmul(x, relax.const(weights))
                x = builder.emit(relax.op.tanh(product * relax.const(scale) + relax.const(shift)))
            x = builder.emit_output(x)
        builder.emit_func_output(x)
    return builder.get()


def compile_to(library, count):
    import tunebook
    from tunebook._compiler import link
    from tunebook._tvm import targets

    link.export(tunebook.compile(model(count)), targets.resolve(), library)


def error_of(library, count):
    import tvm

    x = expected = np.ones((1, WIDTH), "float32")
    for weights, scale, shift in layers(count):
        expected = np.tanh(expected @ weights * scale + shift)
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())
    return float(np.abs(machine["main"](tvm.runtime.tensor(x)).numpy() - expected).max())


def in_child(function, *arguments):
    """Return a call's result, and the most megabytes that its processes held at once."""
    done, peak = threading.Event(), 0
    with ProcessPoolExecutor(1) as pool:
        job = pool.submit(function, *arguments)
        job.add_done_callback(lambda _: done.set())
        while not done.wait(0.02):
            try:
                children = psutil.Process().children(recursive=True)
                peak = max(peak, sum(child.memory_info().rss for child in children))
            except psutil.NoSuchProcess:
                continue
        return job.result(), peak / 1e6


def main(sizes):
    print("| Weights | Peak | Limit | Time | Error |\n| --- | --- | --- | --- | --- |")
    for megabytes in sizes:
        count = max(1, round(megabytes / LAYER_MB))
        with tempfile.TemporaryDirectory() as folder:
            library, start = Path(folder, "model.so"), time.perf_counter()
            _, peak = in_child(compile_to, library, count)
            seconds, (error, _) = time.perf_counter() - start, in_child(error_of, library, count)
        weights = count * LAYER_MB
        sizes_text = " | ".join(f"{n:.0f} MB" for n in (weights, peak, 4 * weights + 500))
        print(f"| {sizes_text} | {seconds:.0f} s | {error:.0e} |", flush=True)
        assert error < 1e-3, "the library is wrong"


if __name__ == "__main__":
    main([float(size) for size in sys.argv[1:]] or [100, 1000])
