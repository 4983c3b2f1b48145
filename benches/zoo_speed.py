"""Every model of the zoo with no tuning, beside ONNX Runtime and OpenVINO.

    python benches/zoo_speed.py ZOO [NAME ...] [--one-thread] [--rounds N] [--reuse]

ZOO is a folder that zoo.py has filled. Each model is compiled with default options, for the sizes
of its inputs, and then raced by race.py. Peak memory is that of a process which loads the model and
answers three times. --one-thread races the same libraries again on one core.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import race
from common import THREADS, WORK, row, tunebook

ANSWERS = {
    "onnxruntime": "import onnxruntime as o; s = o.SessionOptions(); "
    f"s.intra_op_num_threads = {THREADS}; m = o.InferenceSession(path, s); "
    "call = lambda: m.run(None, inputs)",
    "tunebook": "import tunebook; m = tunebook.load(path); call = lambda: m(inputs)",
}


def peak_mb(engine, path, inputs):
    program = (
        "import sys, numpy; path, inputs = sys.argv[1], dict(numpy.load(sys.argv[2])); "
        f"{ANSWERS[engine]}; call(); call(); call(); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, path, inputs], capture_output=True, check=True
    )
    return int(done.stdout) / 1024


def compiled(model, inputs, library):
    shapes = [f"--shape={n}={'x'.join(map(str, a.shape))}" for n, a in inputs.items() if a.ndim]
    return tunebook("compile", model, *shapes, "-o", library)[1]


def on_one_core(model, inputs, library, rounds):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        return race.race(model, inputs, [library], rounds)[str(library)]["over_best_peer"]
    finally:
        os.sched_setaffinity(0, cores)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--one-thread", action="store_true")
    parser.add_argument("--rounds", type=int, default=race.ROUNDS)
    parser.add_argument("--reuse", action="store_true", help="keep libraries that are there")
    options = parser.parse_args()
    (folder := WORK / "zoo").mkdir(parents=True, exist_ok=True)
    row(
        "Model",
        "ONNX Runtime",
        "OpenVINO",
        "tunebook",
        "Speed",
        "On one thread",
        "Memory",
        "Compiling",
        "Error",
    )
    speeds = []
    for name in options.names or sorted(path.stem for path in options.zoo.glob("*.onnx")):
        model, file, library = (
            options.zoo / f"{name}.onnx",
            options.zoo / f"{name}.npz",
            folder / f"{name}.so",
        )
        inputs = dict(np.load(file))
        is_kept = options.reuse and library.exists()
        seconds = "" if is_kept else f"{compiled(model, inputs, library):.0f} s"
        results = race.race(model, inputs, [library], options.rounds)
        ours = results[str(library)]
        times = [
            f"{results[e]['ms']:.1f} ms" if e in results else ""
            for e in (*race.PEERS, str(library))
        ]
        alone = (
            f"{on_one_core(model, inputs, library, options.rounds):.2f}"
            if options.one_thread
            else ""
        )
        memory = peak_mb("tunebook", library, file) / peak_mb("onnxruntime", model, file)
        speeds.append(ours["over_best_peer"])
        row(
            f"`{name}`",
            *times,
            f"{speeds[-1]:.2f}",
            alone,
            f"{memory:.2f}",
            seconds,
            f"{ours['error']:.0e}",
        )
    print(f"Geometric mean of the speeds: {statistics.geometric_mean(speeds):.2f}")


if __name__ == "__main__":
    main()
