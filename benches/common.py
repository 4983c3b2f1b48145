"""What the benchmarks share: places, the command line, timing in alternation, and tables."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = HERE / "work"
LIBRARIES = WORK / "libraries"
# Real logs and recorded search spaces are other people's data, so they are not in the repository.
DATA = HERE.parents[1] / "shared"
THREADS = len(os.sched_getaffinity(0))
# Every rival's threads spin for a while after their last job, and must be asleep before the next.
_SETTLING_S = 0.25


def outside_data(name):
    """Return the path of outside data. Without it, say so and end this benchmark as skipped."""
    if not (DATA / name).exists():
        print(f"Skipped: {Path(sys.argv[0]).name} needs {DATA / name}, which is absent.")
        sys.exit(0)
    return DATA / name


def tunebook(*arguments):
    """Run a command, and return its JSON and the whole process's wall time."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "tunebook", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout), time.perf_counter() - started


def kept_library(library, model, *flags):
    """Return a library's path, after compiling it if it is not there."""
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        tunebook("compile", model, "-o", library, *flags)
    return library


def shapes_of(inputs):
    """Return the options that compile a model for the sizes of these inputs."""
    return [f"--shape={name}={'x'.join(map(str, a.shape))}" for name, a in inputs.items() if a.ndim]


def fresh(name):
    """Return the place for a new database."""
    shutil.rmtree(WORK / name, ignore_errors=True)
    return WORK / name


def alternate(rivals, rounds, turn_s, settling_s=_SETTLING_S):
    """Time functions in turns. Return each one's median time, and median speed over the first's."""
    times = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, function in rivals.items():
            time.sleep(settling_s)
            function()
            samples, end = [], time.perf_counter() + turn_s
            while (start := time.perf_counter()) < end or len(samples) < 3:
                function()
                samples.append(time.perf_counter() - start)
            times[name].append(statistics.median(samples))
    first = next(iter(times.values()))
    return {
        name: (
            statistics.median(own),
            statistics.median(a / b for a, b in zip(first, own, strict=True)),
        )
        for name, own in times.items()
    }


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def headings(*cells):
    """Begin a table in Markdown."""
    print()
    row(*cells)
    row(*["---"] * len(cells))
