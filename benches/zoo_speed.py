"""Every model of the zoo with no tuning, beside ONNX Runtime and OpenVINO.

    python benches/zoo_speed.py ZOO [NAME ...] [--one-thread] [--rounds N] [--reuse]

ZOO is a folder that zoo.py has filled. Each model is compiled with default options, for the sizes
of its inputs, and then raced by race.py. Peak memory is that of a process which loads the model and
answers three times. --one-thread races the same libraries again on one core.

Each model's figures replace its earlier ones in results/zoo.json as soon as they are taken.
zoo_table.py then writes the manual's table and chart from that file.
"""

import argparse
import importlib.util
import json
import math
import os
import platform
import re
import subprocess
import sys
from collections import Counter
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import race
import zoo_table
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


def compiled(model, inputs, library, *flags):
    shapes = [f"--shape={n}={'x'.join(map(str, a.shape))}" for n, a in inputs.items() if a.ndim]
    return tunebook("compile", model, *shapes, *flags, "-o", library)[1]


def on_one_core(model, inputs, library, rounds):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        return race.race(model, inputs, [library], rounds)[str(library)]["over_best_peer"]
    finally:
        os.sched_setaffinity(0, cores)


def setup(rounds):
    """Describe what the figures depend on."""
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    peers = filter(importlib.util.find_spec, race.PEERS)
    return {
        "processor": named[1] if named else platform.machine(),
        "cores": THREADS,
        "rounds": rounds,
        "versions": {name: metadata.version(name) for name in ("tunebook", *peers)},
    }


def stored_as(model):
    """Return the bytes of a model's files, and whether most of its weights are not float32."""
    counts, files = Counter(), {model}
    for weight in onnx.load(model, load_external_data=False).graph.initializer:
        counts[weight.data_type] += math.prod(weight.dims)
        files |= {model.parent / e.value for e in weight.external_data if e.key == "location"}
    is_quantised = 2 * counts[onnx.TensorProto.FLOAT] < counts.total()
    return sum(file.stat().st_size for file in files), is_quantised


def measure(name, options, earlier):
    """A library that is reused keeps those of its ``earlier`` figures that are not taken again."""
    model, file = (options.zoo / f"{name}.{suffix}" for suffix in ("onnx", "npz"))
    inputs, library = dict(np.load(file)), WORK / "zoo" / f"{name}.so"
    figures = {"setup": setup(options.rounds)}
    if not (options.reuse and library.exists()):
        figures["compile_s"] = round(compiled(model, inputs, library), 1)
    elif earlier.get("setup") == figures["setup"]:
        figures = earlier.copy()
    results = race.race(model, inputs, [library], options.rounds)
    results["tunebook"] = ours = results.pop(str(library))
    if options.one_thread:
        figures["one_thread"] = on_one_core(model, inputs, library, options.rounds)
    size, is_quantised = stored_as(model)
    paths = {"onnxruntime": model, "tunebook": library}
    return figures | {
        "is_quantised": is_quantised,
        "ms": {engine: own["ms"] for engine, own in results.items()},
        "over": {peer: ours[f"over_{peer}"] for peer in race.PEERS if peer in results},
        "speed": ours["over_best_peer"],
        "spread": ours["spread"],
        "peak_mb": {engine: round(peak_mb(engine, path, file)) for engine, path in paths.items()},
        "size": round(library.stat().st_size / size, 3),
        "error": float(f"{ours['error']:.2g}"),
    }


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--one-thread", action="store_true")
    parser.add_argument("--rounds", type=int, default=race.ROUNDS)
    parser.add_argument("--reuse", action="store_true", help="keep libraries that are there")
    parser.add_argument("--results", type=Path, default=zoo_table.RESULTS)
    options = parser.parse_args()
    for folder in (WORK / "zoo", options.results.parent):
        folder.mkdir(parents=True, exist_ok=True)
    models = json.loads(options.results.read_text()) if options.results.exists() else {}
    row(*zoo_table.HEADINGS)
    for name in options.names or sorted(path.stem for path in options.zoo.glob("*.onnx")):
        models[name] = measure(name, options, models.get(name, {}))
        lines = (f"{json.dumps(key)}: {json.dumps(models[key])}" for key in sorted(models))
        options.results.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        row(*zoo_table.cells(name, models[name]))
    for title, group in zoo_table.groups(models).items():
        print(f"{title}, all {len(group)} stored: speed {zoo_table.mean(group, 'speed')}")


if __name__ == "__main__":
    main()
