"""Whole models beside ONNX Runtime, with no measuring and after tuning.

    python benches/model_speed.py [MODEL...] [--time 300] [--batch 1] [--length 128]

`--time 0` leaves tuning out. Outputs are checked against ONNX Runtime's before anything is timed.
"""

import argparse

from common import row
from networks import Network


def compare(network, seconds):
    builds, tuning = {"default": []}, None
    if seconds:
        db, tuning = network.tune("speed", "--time", seconds)
        builds["tuned"] = ["--db", db]
    results, error = network.race(builds, with_onnxruntime=True)
    cells = [f"{seconds * 1e3:.2f} ms ({speed:.2f})" for seconds, speed in results.values()]
    row(network.name, *cells, f"{error:.0e}")
    if tuning:
        counts = f"{tuning['trials']} trials ({tuning['failed']} failed)"
        print(f"  {counts} in {tuning['wall_s']:.0f} s, {tuning['search_s']:.0f} s of it thinking")
        timed = [kernel for kernel in tuning["kernels"] if kernel["best_s"]]
        total = sum(kernel["weight"] * kernel["best_s"] for kernel in timed)
        for kernel in sorted(timed, key=lambda k: -k["weight"] * k["best_s"])[:8]:
            share, rate = (
                kernel["weight"] * kernel["best_s"] / total,
                kernel["flops"] / kernel["best_s"],
            )
            print(f"  {kernel['name']:48} {share:6.1%} {rate / 1e9:6.1f} GFLOP/s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "minilm", "mobilenetv2"])
    parser.add_argument("--time", type=int, default=300)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=128)
    chosen = parser.parse_args()
    row("Model", "ONNX Runtime", "Default (speed)", *["Tuned (speed)"] * bool(chosen.time), "Error")
    for name in chosen.models:
        compare(Network(name, chosen.batch, chosen.length), chosen.time)
