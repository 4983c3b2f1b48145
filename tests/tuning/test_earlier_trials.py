"""Going on from a large database."""

import json
import random

import pytest
from tvm_support import LaterIsFaster, notes, tune_with

from tunebook._compiler.frontend.named import named_kernel
from tunebook._records import files
from tunebook._records import notes as notes_format
from tunebook._schedules import backends
from tunebook._tvm import targets

pytestmark = pytest.mark.usefixtures("shared_forkserver")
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
            record_file.write(
                notes_format.trace_text([number, [own, slower, target, info]]) + b"\n"
            )
            point = {knob: rng.choice(values) for knob, values in sketch.knobs.items()}
            noted = note["notes"] | {"origin": "auto", "point": point, "program": f"{at:x}"}
            name = notes_format.trial_id(own, target)
            notes_file.write(notes_format.encode(note["workload"], name, True, notes=noted) + b"\n")


def test_a_large_database_counts_in_full_but_few_of_its_traces_are_parsed(tmp_path, monkeypatch):
    tune_with(LaterIsFaster, KERNEL, tmp_path, trials=1)
    grow(tmp_path, 1000)
    earlier, parsed, loads = notes(tmp_path), [], json.loads

    def counting(text, **options):
        parsed.append("SampleCategorical" in str(text))
        return loads(text, **options)

    with monkeypatch.context() as patch:
        patch.setattr(json, "loads", counting)
        result = tune_with(LaterIsFaster, KERNEL, tmp_path, trials=1004)

    assert (result.trials, result.new_trials, result.warnings) == (1004, 3, ())
    assert 0 < sum(parsed) < 400
    tried = [(note["sketch"], note["point"]) for note in earlier]
    assert not any((note["sketch"], note["point"]) in tried for note in notes(tmp_path)[1001:])
