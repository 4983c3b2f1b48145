"""Benchmarks of the log engine. Rivals take turns within one run, and their answers must agree.

    python benches/logs.py [--megabytes 300] [--records 2000] [--keys 1000000] [--rounds 3]

Large logs are made by make_log.py from the corpus of real logs, and kept in benches/work/.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

from common import HERE, WORK, headings, outside_data, row

import tunebook

TUNEBOOK = [sys.executable, "-m", "tunebook"]
RIVALS = [sys.executable, HERE / "logs_rivals.py"]


class Run(NamedTuple):
    """Of a whole process."""

    wall_s: float
    peak_mb: float
    printed: bytes


def run(command, stdout=subprocess.PIPE):
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=stdout) as process:
        printed = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {command}")
    wall_s = time.perf_counter() - started
    return Run(wall_s, usage.ru_maxrss / 1000, printed)


def race(job, commands, rounds, before=lambda: None):
    """Run our command and its rival in turn, print their medians, and return their last outputs."""
    results = {name: [] for name in commands}
    before()
    run(commands["tunebook"])  # fills the caches of files and of bytecode
    for _ in range(rounds):
        before()
        for name, command in commands.items():
            results[name].append(run(command))
    (_, ours), (rival, theirs) = results.items()
    speeds = [b.wall_s / a.wall_s for a, b in zip(ours, theirs, strict=True)]
    speed = f"{statistics.median(speeds):.0f} ({min(speeds):.0f} to {max(speeds):.0f})"
    row(job, cost(ours), f"{rival}: {cost(theirs)}", speed)
    return {name: runs[-1].printed for name, runs in results.items()}


def cost(runs):
    seconds = statistics.median(done.wall_s for done in runs)
    return f"{seconds:.2f} s, {max(done.peak_mb for done in runs):.0f} MB"


def made(path, command):
    """Return an input, making it first by giving ``command`` a path to write."""
    if not path.exists():
        draft = path.with_name(path.name + ".part")
        subprocess.run([*command, draft], check=True)
        draft.rename(path)
    return path


def generated(format, megabytes):
    outside_data(f"corpus/{format}")
    maker = [sys.executable, HERE / "make_log.py", format, str(megabytes)]
    return made(WORK / f"{format}-{megabytes}.json", maker)


def distill(format, options):
    log = generated(format, options.megabytes)
    ours, theirs = WORK / "distilled.json", WORK / "distilled-by-orjson.json"
    commands = {
        "tunebook": [*TUNEBOOK, "distill", log, "-o", ours],
        "a loop over orjson": [*RIVALS, "orjson", log, theirs],
    }
    job = f"`distill` {options.megabytes} MB of {format}"
    race(job, commands, options.rounds, lambda: ours.unlink(missing_ok=True))
    # The loop keeps a record for each spelling of a target, so its output is distilled once more.
    tunebook.distill(theirs, output=theirs)
    assert sorted(ours.read_bytes().splitlines()) == sorted(theirs.read_bytes().splitlines())


def metaschedule(options):
    folder = made(WORK / f"database-{options.records}", [*RIVALS, "make", str(options.records)])
    commands = {
        "tunebook": [*TUNEBOOK, "best", folder, "--json"],
        "`JSONDatabase`": [*RIVALS, "stock", folder],
    }
    job = f"`best` of {options.records} MetaSchedule records"
    ours, stock = map(json.loads, race(job, commands, options.rounds).values())
    assert math.isclose(ours[0]["cost_s"], stock["cost_s"])


def plain_factor(wanted, tuned):
    if len(wanted) != len(tuned):
        return math.inf
    factor = 1.0
    for ours, theirs in zip(wanted, tuned, strict=True):
        if isinstance(ours, int):
            if ours % theirs:
                return math.inf
            factor *= ours / theirs
        elif ours != theirs:
            return math.inf
    return factor


def plain_best(tuned, wanted):
    """The rule in plain Python. Like TVM, it looks only at the keys of the wanted name."""
    return min(cost_s * plain_factor(wanted, args) for args, cost_s in tuned.items())


def query(options):
    rng, family = random.Random(0), {}
    sizes = sorted({2**power * odd for power in range(10) for odd in (1, 3, 5, 7, 9)})
    while len(family) < 10_000:
        family[(*rng.choices(sizes, k=3), "float32")] = rng.uniform(1e-4, 1e-2)
    keys = [(["matmul", *args], cost_s) for args, cost_s in family.items()]
    others = range(options.keys - len(keys))
    keys += [([f"op{n // 100}", n % 100 + 1, 64, "float32"], 1e-3) for n in others]
    log = WORK / "keys.json"
    with log.open("w") as file:
        for key, cost_s in keys:
            record = {"i": [[json.dumps(key), "llvm"], [[], []]], "r": [[cost_s], 0, 1, 1]}
            print(json.dumps(record), file=file)
    wanted = [(*rng.choices(sizes, k=3), "float32") for _ in range(400)]
    wanted = [args for args in wanted if args not in family]

    records = tunebook.read(log)
    records.best(["matmul", *wanted[0]], "llvm", compatible=True)
    ours = theirs = 0.0
    for start in range(0, len(wanted), 50):
        batch, started = wanted[start : start + 50], time.perf_counter()
        hits = [records.best(["matmul", *args], "llvm", compatible=True) for args in batch]
        middle = time.perf_counter()
        expected = [plain_best(family, args) for args in batch]
        ours, theirs = ours + middle - started, theirs + time.perf_counter() - middle
        assert [hit.cost_s * hit.factor if hit else math.inf for hit in hits] == expected
    times = (f"{seconds / len(wanted) * 1e6:.0f} us" for seconds in (ours, theirs))
    job = f"a compatible key among {options.keys}, inside a process"
    row(job, next(times), f"the rule in Python: {next(times)}", f"{theirs / ours:.0f}")


def report(options):
    log = generated("ansor", options.megabytes)
    done = run([*TUNEBOOK, "report", log, "-o", WORK / "report.html"])
    row(f"`report` on {options.megabytes} MB", cost([done]), "", "")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--megabytes", type=int, default=300)
    parser.add_argument("--records", type=int, default=2000)
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    # An installed package has its bytecode, so no process here should compile its imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(WORK / "bytecode")
    headings("Job", "tunebook", "Rival", "Speed")
    jobs = partial(distill, "ansor"), partial(distill, "autotvm"), metaschedule, report, query
    for job in jobs:
        # A child's peak memory starts at its parent's, so each job needs a new and small parent.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(job, options).result()


if __name__ == "__main__":
    main()
