"""Benchmarks of the log engine. Rivals take turns within one run, and their answers must agree.

    python benches/logs.py distill ansor|autotvm [--megabytes 1000] [--rounds 3]
    python benches/logs.py memory ansor|autotvm [--megabytes 1000]
    python benches/logs.py metaschedule [--records 2000] [--rounds 3]
    python benches/logs.py query [--keys 1000000]
    python benches/logs.py startup
    python benches/logs.py report [--megabytes 1000]

Large logs are made by make_log.py from the corpus of real logs, and kept in benches/work/.
"""

import argparse
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

from common import HERE, WORK, outside_data

import tunebook

TUNEBOOK = [sys.executable, "-m", "tunebook"]
RIVALS = [sys.executable, HERE / "logs_rivals.py"]


class Run(NamedTuple):
    """Of a whole process."""

    wall_s: float
    processor_s: float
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
    return Run(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000, printed)


def race(commands, rounds, megabytes, before=lambda: None):
    """Run the commands in turn, print their medians, and return the last output of each."""
    results = {name: [] for name in commands}
    before()
    run(commands["tunebook"])  # fills the caches of files and of bytecode
    for _ in range(rounds):
        before()
        for name, command in commands.items():
            results[name].append(run(command))
    ours = statistics.median(done.wall_s for done in results["tunebook"])
    for name, runs in results.items():
        times = [done.wall_s for done in runs]
        median = statistics.median(times)
        print(
            f"{name:12} {median:7.3f} s ({min(times):.3f} to {max(times):.3f})"
            f"{statistics.median(done.processor_s for done in runs):7.2f} s of processor"
            f"{megabytes / median:8.1f} MB/s {max(done.peak_mb for done in runs):6.0f} MB peak"
            f"{median / ours:7.1f} x tunebook's time"
        )
    return {name: runs[-1].printed for name, runs in results.items()}


def made(path, command):
    """Return an input, making it first by giving ``command`` a path to write."""
    if not path.exists():
        draft = path.with_name(path.name + ".part")
        subprocess.run([*command, draft], check=True)
        draft.rename(path)
    return path


def generated(options):
    outside_data(f"corpus/{options.format}")
    maker = [sys.executable, HERE / "make_log.py", options.format, str(options.megabytes)]
    return made(WORK / f"{options.format}-{options.megabytes}.json", maker)


def distill(options):
    log = generated(options)
    ours, theirs = WORK / "distilled.json", WORK / "distilled-by-orjson.json"
    commands = {
        "wc -l": ["wc", "-l", log],
        "tunebook": [*TUNEBOOK, "distill", log, "-o", ours],
        "orjson loop": [*RIVALS, "orjson", log, theirs],
    }
    race(commands, options.rounds, log.stat().st_size / 1e6, lambda: ours.unlink(missing_ok=True))
    # The loop keeps a record for each spelling of a target, so its output is distilled once more.
    tunebook.distill(theirs, output=theirs)
    assert sorted(ours.read_bytes().splitlines()) == sorted(theirs.read_bytes().splitlines())
    print(f"Both kept the same {len(tunebook.read(ours))} records.")


def memory(options):
    """The commands that go through all of a log, on one that has a damaged line in its middle."""
    sound, log = generated(options), WORK / "damaged.json"
    rejected = WORK / "damaged.json.rejected"
    commands = {
        "export --json": ["export", log, "--json"],
        "repair": ["repair", log],
        "distill in place": ["distill", log, "-o", log],
    }
    for name, arguments in commands.items():
        shutil.copyfile(sound, log)
        with log.open("r+b") as file:
            file.seek(log.stat().st_size // 2)
            file.readline()
            file.write(b"?")
        done = run([*TUNEBOOK, *arguments], stdout=subprocess.DEVNULL)
        print(f"{name:17}{done.wall_s:6.1f} s{done.peak_mb:6.0f} MB peak", flush=True)
        if arguments[0] != "export":
            assert len(rejected.read_bytes().splitlines()) == 1
            rejected.unlink()
    log.unlink()


def metaschedule(options):
    folder = made(WORK / f"database-{options.records}", [*RIVALS, "make", str(options.records)])
    megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    print(f"The best of {options.records} records, {megabytes:.1f} MB:")
    commands = {
        "tunebook": [*TUNEBOOK, "best", folder, "--json"],
        "JSONDatabase": [*RIVALS, "stock", folder],
    }
    printed = race(commands, options.rounds, megabytes)
    stock = json.loads(printed["JSONDatabase"])
    assert math.isclose(json.loads(printed["tunebook"])[0]["cost_s"], stock["cost_s"])
    started = time.perf_counter()
    tunebook.read(folder).best()
    print(f"Without imports: tunebook {time.perf_counter() - started:.3f} s, ", end="")
    print(f"JSONDatabase {stock['open_and_query_s']:.3f} s")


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

    started = time.perf_counter()
    records = tunebook.read(log)
    records.best(["matmul", *wanted[0]], "llvm", compatible=True)
    print(f"Reading and indexing {len(records)} keys: {time.perf_counter() - started:.2f} s")
    ours = theirs = 0.0
    for start in range(0, len(wanted), 50):
        batch, started = wanted[start : start + 50], time.perf_counter()
        hits = [records.best(["matmul", *args], "llvm", compatible=True) for args in batch]
        middle = time.perf_counter()
        expected = [plain_best(family, args) for args in batch]
        ours, theirs = ours + middle - started, theirs + time.perf_counter() - middle
        assert [hit.cost_s * hit.factor if hit else math.inf for hit in hits] == expected
    print(f"A compatible query: tunebook {ours / len(wanted) * 1e6:.1f} us, ", end="")
    print(f"plain Python {theirs / len(wanted) * 1e6:.0f} us, {theirs / ours:.0f} x")


def startup(_):
    log = outside_data("corpus/ansor/apache__tvm/resnet-18-cuda-v0.6.json")
    times = [run([*TUNEBOOK, "stats", log]).wall_s for _ in range(15)]
    print(f"tunebook stats: {statistics.median(times):.3f} s, at most {max(times):.3f} s")


def report(options):
    log, page = generated(options), WORK / "report.html"
    seconds, _, peak_mb, printed = run([*TUNEBOOK, "report", log, "-o", page])
    print(f"{printed.decode().strip()} {seconds:.1f} s, {peak_mb:.0f} MB peak, ", end="")
    print(f"a page of {page.stat().st_size / 1e6:.1f} MB")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = distill, memory, metaschedule, query, startup, report
    benches = {bench.__name__: bench for bench in parts}
    parser.add_argument("bench", choices=benches)
    parser.add_argument("format", nargs="?", choices=["ansor", "autotvm"], default="ansor")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--records", type=int, default=2000)
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    # An installed package has its bytecode, so no process here should compile its imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(WORK / "bytecode")
    benches[options.bench](options)


if __name__ == "__main__":
    main()
