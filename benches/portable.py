"""A library for --target x86-64, beside one for this machine: its size, and its speed.

    python benches/portable.py ZOO [--emulate] [NAME ...]

With --emulate, each also runs on a Haswell under qemu-x86_64, which takes minutes, and must give
the same outputs.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from common import LIBRARIES, alternate, headings, kept_library, row, shapes_of

import tunebook

ROUNDS, TURN_S = 15, 0.1
_ONE_CALL = """
import sys, numpy, tunebook
numpy.savez(sys.argv[3], *tunebook.load(sys.argv[1])(dict(numpy.load(sys.argv[2]))).values())
"""


def error_of(got, wanted):
    return max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(got, wanted, strict=True))


def compare(zoo, name, emulates):
    model, inputs = zoo / f"{name}.onnx", dict(np.load(zoo / f"{name}.npz"))
    flags = model, *shapes_of(inputs)
    native = kept_library(LIBRARIES / f"{name}-float32.so", *flags)
    portable = kept_library(LIBRARIES / f"{name}-x86-64.so", *flags, "--target=x86-64")
    rivals = {path: partial(tunebook.load(path), inputs) for path in (native, portable)}
    wanted, got = (list(run().values()) for run in rivals.values())
    if emulates:
        files = portable, zoo / f"{name}.npz", LIBRARIES / "emulated.npz"
        command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", _ONE_CALL, *files]
        subprocess.run(command, check=True, capture_output=True)
        got = np.load(files[-1]).values()
    error, size = error_of(got, wanted), portable.stat().st_size / native.stat().st_size
    seconds, speed = alternate(rivals, ROUNDS, TURN_S, settling_s=0)[portable]
    row(f"`{name}`", f"{size:.3f}", f"{seconds * 1e3:.1f} ms", f"{speed:.2f}", f"{error:.1e}")


def main(zoo, *words):
    headings("Model", "Size over native", "Time", "Speed over native", "Difference from native")
    for name in [word for word in words if word != "--emulate"] or ("minilm", "resnet50"):
        compare(Path(zoo), name, "--emulate" in words)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
