"""What history is worth: borrowed schedules, warm starts, and translated Ansor logs.

python benches/sharing.py [borrow warm ansor] [--time 60]
"""

import argparse
import json
from collections import defaultdict
from statistics import fmean, geometric_mean

from common import fresh, judge, outside_data, row, tunebook
from networks import Network

RELATIVES = {
    Network("minilm"): [Network("minilm", length=length) for length in (64, 384, 100, 131)],
    Network("resnet18"): [Network("resnet18", batch=4)],
}
PAIRS = [
    ("matmul:128x768x768", "matmul:200x640x768"),
    ("matmul:16x1024x768", "matmul:24x1280x1024"),
    ("conv2d:1x64x28x64x3x1", "conv2d:1x96x30x128x3x1"),
    ("depthwise:1x96x56x3x1", "depthwise:1x192x48x3x1"),
]


def borrow(seconds):
    row("Model", "Batch", "Length", "Tuned anew", "Borrowed: speed", "Default: speed")
    for donor, relatives in RELATIVES.items():
        history, _ = donor.tune("donor", "--time", seconds)
        for network in relatives:
            anew, _ = network.tune("anew", "--time", seconds)
            builds = {"anew": ["--db", anew], "borrowed": ["--db", history], "default": []}
            results, _ = network.race(builds)
            speeds = (f"{results[kind][1]:.2f}" for kind in ("borrowed", "default"))
            length = network.length if network.name == "minilm" else ""
            row(network.name, network.batch, length, f"{results['anew'][0] * 1e3:.2f} ms", *speeds)


def warm(trials=120):
    row(
        "Kernel",
        "History",
        f"Cold, {trials} trials",
        f"Warm, {trials // 5}: speed",
        f"Cold, {trials // 5}",
    )
    speeds = []
    for donor, spec in PAIRS:
        history, cold, started, short = map(fresh, ("history", "cold", "warm", "short"))
        tunebook("tune", donor, "--db", history, "--trials", trials)
        tunebook("tune", spec, "--db", cold, "--trials", trials)
        tunebook("tune", spec, "--db", started, "--trials", trials // 5, "--from", history)
        tunebook("tune", spec, "--db", short, "--trials", trials // 5)
        (ms, _), *others = judge(spec, cold, started, short)
        speeds.append([speed for _, speed in others])
        row(f"`{spec}`", f"`{donor}`", f"{ms:.3f} ms", *(f"{s:.2f}" for s in speeds[-1]))
    row("Geometric mean", "", "", *(f"{geometric_mean(c):.2f}" for c in zip(*speeds, strict=True)))


def ansor():
    """One run measures both kinds, each candidate in turns with the kernel's best so far."""
    logs = outside_data("corpus/ansor/AndrewZhaoLuo__TVM-Sandbox")
    network = Network("resnet18")
    kernels = tunebook("tasks", *network.arguments)[0]["kernels"]
    names = [k["name"] for k in kernels if "conv2d" in k["name"] and "winograd_" not in k["name"]]
    only = [f"--only={name}" for name in names if "untile" not in name]
    turns = "--scheduler", "round-robin", "--round-trials", 16, "--trials", 17 * len(only)
    db, _ = network.tune("ansor", "--from", logs, "--tuner", "random", *only, *turns)
    times = defaultdict(lambda: defaultdict(list))
    lines = (db / "database_tuning_record.json").read_text().splitlines()
    notes = [json.loads(line) for line in (db / "tunebook_notes.jsonl").read_text().splitlines()]
    for line, note in zip(lines, (note for note in notes if note["recorded"]), strict=True):
        workload, (_, run_secs, _, _) = json.loads(line)
        times[workload][note["notes"]["origin"]].append(fmean(run_secs))
    both = [own for own in times.values() if own["translated"] and own["random"]]
    print(f"{sum(bool(own['translated']) for own in times.values())} of {len(only)} convolutions")
    row("Candidates", "Each kernel", "Median: speed over the default", "Best")
    for origin in ("translated", "random"):
        ranked = [(own["default"][0], sorted(own[origin])) for own in both]
        median = geometric_mean(default / own[len(own) // 2] for default, own in ranked)
        best = geometric_mean(default / own[0] for default, own in ranked)
        row(origin, f"{fmean(len(own) for _, own in ranked):.1f}", f"{median:.2f}", f"{best:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["borrow", "warm", "ansor"])
    parser.add_argument("--time", type=int, default=60)
    chosen = parser.parse_args()
    for part in chosen.parts:
        {"borrow": lambda: borrow(chosen.time), "warm": warm, "ansor": ansor}[part]()
