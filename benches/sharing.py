"""What history is worth: borrowed schedules, and translated Ansor logs.

    python benches/sharing.py [borrow ansor] [--time 60]
    python benches/sharing.py borrow --zoo ZOO --case minilm:length=128,64,384 [--db DB] [--reuse]

borrow tunes a model at the first size of a case, unless DB was tuned there. At each other size it
races the default, a new tuning and what the first size lends, and gives the share of tuning's gain
that borrowing keeps. --reuse keeps the databases of an earlier run.
"""

import argparse
import json
import re
import shutil
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, geometric_mean

import numpy as np
from common import WORK, fresh, outside_data, row, tunebook
from networks import Network

from tunebook import load

# A smaller share of the time than this is lost in the noise.
LEAST_GAIN = 0.015
# Where its memory happens to lie moves a library's time by a few percent, so each is loaded anew.
LOADS = 12


def borrow(options):
    if options.db and len(options.cases) > 1:
        raise SystemExit("--db is one model's database, so give one --case")
    row("Model", "From", "To", "Default", "Tuned anew", "Borrowed", "Share kept", "Give or take")
    gains = []
    for case in options.cases:
        name, dimension, sizes = re.fullmatch(r"(\w+):(batch|length)=([\d,]+)", case).groups()
        donor, *others = (Resized(name, dimension, int(n), options) for n in sizes.split(","))
        history = options.db or donor.tuned()
        for model in others:
            with tempfile.TemporaryDirectory() as folder:
                dbs = {"default": None, "anew": model.tuned(), "borrowed": history}
                paths = [model.compiled(db, Path(folder, f"{kind}.so")) for kind, db in dbs.items()]
                times = over_loads(paths, model.feeds, options.race_time)
            savings = 1 - times[:, 1:] / times[:, :1]
            saved = np.median(savings, axis=0)
            gains.append(saved)
            # The spread of the share, over resamples of the loads.
            drawn = np.random.default_rng(0).choice(savings, (200, LOADS))
            spread = np.std(np.median(drawn, axis=1), axis=0).sum() / abs(saved[0])
            kept = (
                (f"{saved[1] / saved[0]:.2f}", f"{spread:.2f}")
                if saved[0] > LEAST_GAIN
                else ("no gain to keep", "")
            )
            speeds = (f"{1 / (1 - share):.3f}" for share in saved)
            default = f"{np.median(times[:, 0]) * 1e3:.2f} ms"
            row(name, f"{dimension} {donor.size}", model.size, default, *speeds, *kept)
    anew, borrowed = np.mean(gains, axis=0)
    print(f"On average tuning anew saves {anew:.1%} of the time, and borrowing {borrowed:.1%}.")


class Resized:
    """A model with another batch or length: the first or the second size of every input."""

    def __init__(self, name, dimension, size, options):
        zoo, self.size, self.options = options.zoo, size, options
        feeds = dict(np.load(zoo / f"{name}.npz")) if zoo else Network(name).feeds
        axis = ["batch", "length"].index(dimension)
        self.feeds = {key: np.take(x, range(size), axis, mode="wrap") for key, x in feeds.items()}
        shapes = (f"--shape={key}={'x'.join(map(str, x.shape))}" for key, x in self.feeds.items())
        self.arguments = [zoo / f"{name}.onnx" if zoo else Network(name).path, *shapes]
        self.label = f"sharing-{name}-{dimension}-{size}-seed-{options.seed}"

    def tuned(self):
        if not (self.options.reuse and (WORK / self.label).exists()):
            limits = "--time", self.options.time, "--seed", self.options.seed
            tunebook("tune", *self.arguments, "--db", fresh(self.label), *limits)
        return WORK / self.label

    def compiled(self, db, library):
        tunebook(
            "compile", *self.arguments, *(["--db", db] if db else []), "--no-check", "-o", library
        )
        return library


def over_loads(paths, feeds, seconds):
    """Return a row of median times for each load. All stay loaded, to get other addresses."""
    copies = ([shutil.copy(p, p.with_suffix(f".{n}.so")) for p in paths] for n in range(LOADS))
    loads = [list(map(load, own)) for own in copies]
    return np.array([np.median(in_turns(own, feeds, seconds / LOADS), axis=0) for own in loads])


def in_turns(models, feeds, seconds):
    """Return a row of times for each turn. The models share their threads, so none must wait."""
    usual, *others = (list(model(feeds).values()) for model in models)
    for outputs in others:
        for got, wanted in zip(outputs, usual, strict=True):
            assert np.abs(got - wanted).max() <= 1e-3 * np.abs(wanted).max()
    rng, rows, end = np.random.default_rng(0), [], time.monotonic() + seconds
    while time.monotonic() < end or len(rows) < 3:
        rows.append(np.zeros(len(models)))
        for place in rng.permutation(len(models)):
            models[place](feeds)
            start = time.perf_counter()
            models[place](feeds)
            rows[-1][place] = time.perf_counter() - start
    return np.array(rows)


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
    for line, note in zip(lines, (note for note in notes if note.get("recorded")), strict=True):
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
    parser.add_argument("parts", nargs="*", default=["borrow", "ansor"])
    parser.add_argument("--time", type=int, default=60)
    parser.add_argument("--zoo", type=Path, help="a folder that zoo.py has filled")
    parser.add_argument(
        "--case", dest="cases", action="append", help="NAME:batch|length=FROM,TO..."
    )
    parser.add_argument("--db", type=Path)
    parser.add_argument("--reuse", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--race-time", type=float, default=20)
    chosen = parser.parse_args()
    chosen.cases = chosen.cases or ["minilm:length=128,64"]
    for part in chosen.parts:
        {"borrow": lambda: borrow(chosen), "ansor": ansor}[part]()
