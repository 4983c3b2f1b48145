"""What a large database costs a tuning run: its start, and how well --time holds.

    python benches/large_database.py [--records 20000] [--time 20]

All records are of the one kernel that is tuned, which is the hardest case. They are variations of
one real trial, each with a trace, a point and notes of its own.
"""

import argparse
import json
import random
import subprocess
import sys
import time

from common import fresh, row

import tunebook
from tunebook._compiler.frontend.named import named_kernel
from tunebook._records import files, notes
from tunebook._schedules import backends
from tunebook._tvm import targets

KERNEL = "matmul:128x384x384"


def grow(db, count):
    """Add ``count`` slower variations of the database's first trial."""
    sketch, rng = (
        backends.own_sketches(named_kernel(KERNEL), targets.resolve())[0],
        random.Random(0),
    )
    paths = db / files.RECORD_FILE, db / files.NOTES_FILE
    (number, (trace, times, target, info)), note = (
        json.loads(path.read_text().splitlines()[0]) for path in paths
    )
    with paths[0].open("ab") as record_file, paths[1].open("ab") as notes_file:
        for at in range(count):
            mark = ["GetSBlock", [], ["root", "main"], [f"b{10**6 + at}"]]
            own, slower = [[*trace[0], mark], trace[1]], [t * rng.uniform(2, 9) for t in times]
            record_file.write(notes.trace_text([number, [own, slower, target, info]]) + b"\n")
            point = {knob: rng.choice(values) for knob, values in sketch.knobs.items()}
            noted = note["notes"] | {"origin": "auto", "point": point, "program": f"{at:x}"}
            name = notes.trial_id(own, target)
            notes_file.write(notes.encode(note["workload"], name, True, notes=noted) + b"\n")


def measure(count, seconds):
    db = fresh("large-database")
    tunebook.tune(KERNEL, db=db, trials=1)
    grow(db, count)

    def stop(result):
        starts.append(result.wall_s)
        raise StopIteration

    starts = []
    tunebook.tune(KERNEL, db=db, progress=stop)
    command = ["tune", KERNEL, "--db", db, "--time", str(seconds), "--json"]
    started = time.monotonic()
    shown = subprocess.check_output([sys.executable, "-m", "tunebook", *command])
    took_s = time.monotonic() - started
    row(count + 1, f"{starts[0]:.2f} s", f"{took_s:.1f} s", json.loads(shown)["new_trials"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=20_000)
    parser.add_argument("--time", type=int, default=20)
    chosen = parser.parse_args()
    row("Records", "Until the search starts", f"The command, for {chosen.time} s", "New trials")
    for count in (0, chosen.records - 1):
        measure(count, chosen.time)
