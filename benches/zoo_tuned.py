"""Models of the zoo after tuning, beside their defaults, ONNX Runtime and OpenVINO.

    python benches/zoo_tuned.py ZOO [NAME ...] [--time 180] [--seeds 0 1 2] [--rounds N] [--reuse]

Each is tuned, compiled, and raced by race.py. Its heaviest kernels are then listed with their times
inside the model and their limits. Databases stay in work/tuned, where other benchmarks find them,
and each result is added to work/tuned/results.jsonl as it arrives.
"""

import argparse
import json
import shutil
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import race
from common import WORK, fresh, row, tunebook

from tunebook._records.files import CHOICES_FILE

MODELS = ("minilm", "resnet50", "mobilenet_v3", "gpt2_decode", "unet", "lstm")
FOLDER = WORK / "tuned"


def zoo_parser(usage, names, seconds=None):
    parser = argparse.ArgumentParser(usage=usage)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*", default=names)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    if seconds:
        parser.add_argument("--time", type=int, default=seconds)
    return parser


def inputs_of(zoo, name):
    return dict(np.load(zoo / f"{name}.npz"))


def arguments(zoo, name):
    sizes = {key: "x".join(map(str, a.shape)) for key, a in inputs_of(zoo, name).items() if a.ndim}
    return [zoo / f"{name}.onnx", *(f"--shape={key}={size}" for key, size in sizes.items())]


def database(name, seed=0):
    return FOLDER / f"{name}-{seed}"


def keep(benchmark, **result):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "results.jsonl").open("a") as file:
        print(json.dumps({"benchmark": benchmark, **result}), file=file)


def tune_beside(zoo, name, label, *options):
    """Tune anew with the graph that this benchmark chose, if it has run, so that kernels agree."""
    (db := fresh(f"{label}/{name}")).mkdir(parents=True)
    if (database(name) / CHOICES_FILE).exists():
        shutil.copy(database(name) / CHOICES_FILE, db)
    return db, tunebook("tune", *arguments(zoo, name), "--db", db, *options)[0]


def speedup(result):
    """Return the gain that a run measured itself, on fresh samples and in turns."""
    return result["models"][0]["speedup"] if result["models"] else float("nan")


def measure(options, name, seed):
    model, db = arguments(options.zoo, name), database(name, seed)
    default, tuned, summary = WORK / "zoo" / f"{name}.so", db / "model.so", db / "result.json"
    if not (options.reuse and summary.exists()):
        shutil.rmtree(db, ignore_errors=True)
        result, _ = tunebook("tune", *model, "--db", db, "--time", options.time, "--seed", seed)
        summary.write_text(json.dumps(result))
    # The race checks the outputs.
    tunebook("compile", *model, "--db", db, "--no-check", "-o", tuned)
    if not (default.exists() and (options.reuse or seed != options.seeds[0])):
        default.parent.mkdir(parents=True, exist_ok=True)
        tunebook("compile", *model, "--no-check", "-o", default)
    raced = race.race(model[0], inputs_of(options.zoo, name), [default, tuned], options.rounds)
    tuned.unlink()
    ours = raced[str(tuned)]
    ours["over_default"] = float(np.median(np.divide(raced[str(default)]["turns"], ours["turns"])))
    return json.loads(summary.read_text()), raced[str(default)], ours


def print_kernels(name, model):
    total_s = sum(kernel["calls"] * kernel["tuned_s"] for kernel in model["kernels"])
    print(f"\n{name}: its kernels add up to {total_s / model['tuned_s']:.2f} of its time.")
    row("Kernel", "Share", "Default", "Best found", "Limit", "Best over limit")
    for kernel in model["kernels"][:8]:
        times = [kernel[key] for key in ("default_s", "tuned_s", "limit_s")]
        share = f"{kernel['calls'] * kernel['tuned_s'] / total_s:.0%}"
        cells = (f"{seconds * 1e6:.0f} us" if seconds else "" for seconds in times)
        row(kernel["name"][:48], share, *cells, f"{times[1] / times[2]:.2f}" if times[2] else "")


def main():
    parser = zoo_parser(__doc__, MODELS, 180)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--reuse", action="store_true", help="keep finished runs and defaults")
    options, speeds, models = parser.parse_args(), [], {}
    row(
        *("Model", "Seed", "Default", "Tuned", "Over the default", "As tune reports"),
        *("Over the faster peer", "Trials", "Tuning", "Error"),
    )
    for seed in options.seeds:
        for name in options.names:
            result, default, ours = measure(options, name, seed)
            keep("zoo_tuned", model=name, seed=seed, default=default, tuned=ours, tuning=result)
            speeds.append((ours["over_default"], ours["over_best_peer"]))
            models |= dict(zip([name], result["models"], strict=False))
            row(
                *(f"`{name}`", seed, f"{default['ms']:.1f} ms", f"{ours['ms']:.1f} ms"),
                *(f"{s:.2f}" for s in (speeds[-1][0], speedup(result), speeds[-1][1])),
                *(result["trials"], f"{result['wall_s']:.0f} s", f"{ours['error']:.0e}"),
            )
    over_default, over_peer = map(geometric_mean, zip(*speeds, strict=True))
    print(f"Geometric means: {over_default:.2f} over the default, {over_peer:.2f} over the peer")
    for name, model in models.items():
        print_kernels(name, model)


if __name__ == "__main__":
    main()
