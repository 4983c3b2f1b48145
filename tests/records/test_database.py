import base64
import gzip
import json
import math
import os
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from records.samples import ADD, CUDA, LLVM, MATMUL_32, MATMUL_64, database, meta, trace, write

import tunebook
from tunebook._records.database import Database, Trial, target_rank, workload_key
from tunebook._records.notes import TrialNotes

RECORDS = "database_tuning_record.json"


def trial(tile, *run_secs, target=LLVM, **notes):
    return Trial(
        trace(tile) if tile else None, run_secs, target, None, TrialNotes(rank=tile, **notes)
    )


def add(db, line):
    return db.add_workload(line, line.__eq__)


def tiles(trials):
    return [found.notes and found.notes.rank for found in trials]


def stored(folder, line):
    db = Database(folder)
    return [t for number, _ in db.workloads(workload_key(line)) for t in db.trials(number)]


def python(script, *args, **options):
    prelude = "import sys\nfrom records.test_database import *\n"
    paths = {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", prelude + script, *map(str, args)]
    return subprocess.Popen(command, env=os.environ | paths, **options)


@pytest.fixture
def db(tmp_path):
    db = Database(tmp_path / "db")
    assert add(db, MATMUL_32) == 0
    db.append(0, trial(None, reason="invalid: too large"))
    db.append(0, trial(1, 3.0, 5.0))
    db.append(0, trial(2, reason="run timeout: 10 s"))
    db.append(0, trial(None, reason="invalid: no such loop"))
    db.append(0, trial(3, 2.0))
    return db


def test_opening_creates_nothing(tmp_path):
    db = Database(tmp_path / "new")
    db.check_writable()
    assert (len(db), db.keys(), list(tmp_path.iterdir())) == (0, [], [])


def test_trials_come_back_in_order_with_their_notes(db):
    with (db.folder / RECORDS).open("a") as file:
        print(meta(0, tile=9), file=file)
    for trials in (db.trials(0), stored(db.folder, MATMUL_32)):
        assert [t.run_secs for t in trials] == [(), (3.0, 5.0), (), (), (2.0,), (1.0,)]
        assert [t.line for t in trials] == [0, 1, 2, 0, 3, 4]
        assert trials[2].notes.to_json().keys() == {"date", "rank", "reason"}
        assert trials[5].notes is None


def test_losing_the_notes_loses_no_record(db):
    (db.folder / "tunebook_notes.jsonl").unlink()
    assert [(t.trace, t.notes) for t in db.trials(0)] == [(trace(n), None) for n in (1, 2, 3)]


def test_the_same_device_ranks_first_and_other_kinds_not_at_all(db):
    db.append(0, trial(4, 0.1, target=CUDA))
    db.append(0, trial(5, 0.2, target={"kind": "llvm", "mcpu": "znver3"}))
    db.append(0, trial(6, 0.3, target={"kind": "llvm", "mtriple": "aarch64-linux-gnu"}))
    assert tiles(db.ranked([0], LLVM | {"num-cores": 8})) == [3, 1, 5]
    assert tiles(db.ranked([0], None)) == [4, 5, 6, 3, 1]
    assert target_rank(LLVM | {"mtriple": "x86_64-linux-gnu", "feature.x": 1}, LLVM) == 0


def test_ranking_goes_on_across_a_rewrite(db):
    ranked = db.ranked([0], LLVM)
    first = next(ranked)
    tunebook.distill(db.folder, output=db.folder, top=2)
    assert len(db) == 2
    assert tiles([first, *ranked]) == [3, 1]


def test_retiming_keeps_the_notes(db):
    other = Database(db.folder)
    db.retime([(0, db.trials(0)[1], [0.5]), (0, trial(3, 2.0), [7.0])])
    assert [(t.notes.rank, t.run_secs) for t in other.ranked([0], LLVM)] == [
        (1, (0.5,)),
        (3, (7.0,)),
    ]


def test_failures_are_counted_by_their_noted_kind(db):
    stats = tunebook.stats(db.folder)
    assert (stats.failures, stats.unrecorded) == ({"run timeout": 1}, {"invalid": 2})
    assert list(tunebook.read(db.folder).column("failure")) == [None, "run timeout", None]
    assert stats.ignored == []


def test_rewrites_carry_the_notes(db, tmp_path):
    merged = database(tmp_path / "merged", [ADD], [meta(0)])
    for _ in range(2):
        tunebook.merge(db.folder, output=merged)
    tunebook.split(merged, output=tmp_path / "parts")
    tunebook.distill(merged, output=tmp_path / "best")
    assert tiles(stored(merged, MATMUL_32)) == [None, 1, 2, None, 3]
    assert tiles(stored(max((tmp_path / "parts").iterdir()), MATMUL_32)) == [None, 1, 2, None, 3]
    assert tiles(stored(tmp_path / "best", MATMUL_32)) == [3]


@pytest.mark.parametrize("workloads", [[ADD, MATMUL_32], [ADD]], ids=["moved", "removed"])
def test_an_append_finds_its_workload_after_a_renumbering(db, workloads):
    database(db.folder, workloads, [meta(0)])
    db.append(0, trial(7, 1.0))
    assert [t.trace for t in stored(db.folder, MATMUL_32) if t.trace] == [trace(7)]
    assert len(stored(db.folder, ADD)) == 1


@given(data=st.data())
def test_an_append_after_a_cut_at_any_byte_keeps_every_whole_record(tmp_path_factory, data):
    whole = [meta(0, tile=1), meta(0, tile=2)]
    text = "\n".join([*whole, "", ""])
    text = text[: data.draw(st.integers(0, len(text)))]
    folder = database(tmp_path_factory.mktemp("db"), [MATMUL_32], [])
    (folder / RECORDS).write_text(text)

    Database(folder).append(0, trial(3, 1.0))

    *kept, last = (folder / RECORDS).read_text().splitlines()
    assert kept == [line for line in whole if line in text]
    assert json.loads(last)[1][0] == trace(3)


def test_writers_in_two_processes_keep_their_workloads_apart(tmp_path):
    script = (
        "db = Database(sys.argv[1])\n"
        "print(flush=True); input()\n"
        "number = add(db, globals()[sys.argv[2]])\n"
        "for tile in range(1, 41):\n"
        "    db.append(number, trial(tile, 1.0, kernel=sys.argv[2]))\n"
        "    if tile % 10 == 0: db.retime([(number, trial(tile, 1.0), [2.0])])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with python(script, tmp_path, "ADD", **pipes) as a:
        with python(script, tmp_path, "MATMUL_64", **pipes) as b:
            assert [writer.stdout.readline() for writer in (a, b)] == [b"\n", b"\n"]
            for writer in (a, b):
                writer.stdin.write(b"\n")
        assert (a.wait(), b.returncode) == (0, 0)
    for name, line in (("ADD", ADD), ("MATMUL_64", MATMUL_64)):
        trials = stored(tmp_path, line)
        assert [(t.notes.kernel, t.notes.rank, t.run_secs) for t in trials] == [
            (name, tile, (1.0 if tile % 10 else 2.0,)) for tile in range(1, 41)
        ]


def test_a_failed_append_leaves_no_trace(db):
    before = {path: path.read_bytes() for path in db.folder.iterdir()}
    limit = (len(before[db.folder / "tunebook_notes.jsonl"]) + 1000,) * 2
    script = "Database(sys.argv[1]).append(0, replace(trial(5, 1.0), trace=trace('x' * 5000)))"
    with python(
        script,
        db.folder,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit),
    ) as writer:
        assert b"File too large" in writer.stderr.read()
    assert {path: path.read_bytes() for path in db.folder.iterdir()} == before


@pytest.mark.parametrize(
    "bad",
    [
        trial(1, math.nan),
        trial(math.inf, 1.0),
        trial("\x01", 1.0),
        replace(trial(1, 1.0), trace=[1]),
    ],
)
def test_what_stock_could_not_read_is_refused(db, bad):
    with pytest.raises(tunebook.TunebookError, match="Cannot store"):
        db.append(0, bad)
    assert len(db.trials(0)) == 5


def test_some_folders_are_not_written_to(tmp_path):
    graph = base64.b64decode(json.loads(ADD)[1]).replace(b'"0.27.', b'"0.23.')
    old = database(tmp_path / "old", [json.dumps(["1", base64.b64encode(graph).decode()])], [])
    packed = write(tmp_path / "packed/database_workload.json", ADD).parent
    (packed / f"{RECORDS}.gz").write_bytes(gzip.compress(meta(0).encode()))
    lone = write(tmp_path / "lone" / RECORDS, meta(0))
    assert len(Database(packed)) == 1
    causes = {old: "TVM 0.23", packed: "compressed", lone: "is a file", lone.parent: "no workloads"}
    for folder, cause in causes.items():
        with pytest.raises(tunebook.TunebookError, match=cause):
            add(Database(folder), MATMUL_32)
    with pytest.raises(tunebook.TunebookError, match="keep today's TVM from opening"):
        tunebook.merge(old, output=database(tmp_path / "new", [MATMUL_32], []))
