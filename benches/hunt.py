"""Hunt for slow kernels: race many models with both peers, and rank kernels by the time they lose.

    python benches/hunt.py FOLDER [NAME ...] [--keep]

FOLDER is one that `families.py` has filled, or any other with NAME.onnx and NAME.npz. Each model is
compiled and checked with the defaults; `--keep` uses the libraries of an earlier run. Prints the
speeds, and then the kernels that lose the largest shares of their models' time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import race

ROUNDS, KERNELS_SHOWN = 5, 20


def tunebook(*arguments):
    command = [sys.executable, "-m", "tunebook", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def build(model):
    inputs = model.with_suffix(".npz")
    check = tunebook("compile", model, "-o", model.with_suffix(".so"), "--inputs", inputs)["check"]
    print(model.stem, check["status"], check["reason"], file=sys.stderr)


def main(folder, names, keep):
    models = [folder / f"{name}.onnx" for name in names] or sorted(folder.glob("*.onnx"))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(build, (m for m in models if not (keep and m.with_suffix(".so").exists()))))
    speeds, losses = [], []
    print("| Model | ms | Over ONNX Runtime | Over OpenVINO | Quartiles, over the faster |")
    print("| --- | --- | --- | --- | --- |")
    for model in models:
        library, inputs = str(model.with_suffix(".so")), model.with_suffix(".npz")
        ours = race.race(model, dict(np.load(inputs)), [library], ROUNDS)[library]
        speeds.append(ours["over_best_peer"])
        over = (f"{ours[key]:.2f}" if (key := f"over_{p}") in ours else "" for p in race.PEERS)
        spread = "{:.2f} to {:.2f}".format(*ours["spread"])
        print("|", " | ".join([model.stem, f"{ours['ms']:.1f}", *over, spread]), "|", flush=True)
        profile = tunebook("profile", library, "--inputs", inputs, "--repeat", ROUNDS)
        for kernel in profile["kernels"]:
            losses.append(
                ((kernel["lost_s"] or 0) / profile["total_s"], model.stem, kernel["name"])
            )
    print(
        f"\nOver the faster peer: {statistics.geometric_mean(speeds):.2f}, least {min(speeds):.2f}"
    )
    for share, model, kernel in sorted(losses, reverse=True)[:KERNELS_SHOWN]:
        print(f"{share:4.0%} of {model} is lost in {kernel}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--keep", action="store_true")
    main(**vars(parser.parse_args()))
