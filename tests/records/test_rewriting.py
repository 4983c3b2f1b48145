import gzip
import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from records.samples import (
    ADD,
    CUDA,
    MATMUL_32,
    MATMUL_64,
    ansor,
    autotvm,
    database,
    meta,
    run_json,
    write,
)

import tunebook
from tunebook._records.database import workload_key

TARGETS = ["llvm", "llvm -keys=cpu", "llvm -mcpu=skylake", "cuda"]
KEYS = [["f", size] for size in (2, 4, 8)]
ansor_lines = st.builds(
    ansor,
    key=st.sampled_from(KEYS),
    cost=st.sampled_from([1.0, 2.0, 4.0, 1e10]),
    target=st.sampled_from(TARGETS),
    error=st.sampled_from([0, 0, 0, 4]),
    tile=st.integers(1, 2),
)


def lines_of(path):
    return path.read_text().splitlines()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def answers(*paths):
    records = tunebook.read(*paths)
    hits = (
        records.best(key, target, compatible=wide, any_kind=wide)
        for key in [None, *KEYS, ["f", 16]]
        for target in [None, *TARGETS, "metal"]
        for wide in (False, True)
    )
    return [hit and (hit.text, hit.factor) for hit in hits]


@given(new=st.lists(ansor_lines), held=st.lists(ansor_lines), top=st.integers(1, 3))
def test_distilling_keeps_every_answer_and_twice_changes_nothing(tmp_path_factory, new, held, top):
    folder = tmp_path_factory.getbasetemp()
    log, output = write(folder / "new", *new), write(folder / "held", *held)
    before = answers(log, output)

    tunebook.distill(log, output=output, top=top)
    once = lines_of(output)

    assert answers(output) == before
    assert set(once) <= set(new + held)
    for again in (log, output):
        tunebook.distill(again, output=output, top=top)
        assert lines_of(output) == once


@pytest.mark.parametrize("suffix", [".gz", ".xz", ".zst"])
def test_an_output_is_compressed_as_its_name_or_content_says(tmp_path, suffix):
    output = tmp_path / f"best{suffix}"
    tunebook.merge(write(tmp_path / "log", ansor(cost=2), ansor(cost=1)), output=output)
    magic = output.read_bytes()[:2]
    renamed = output.rename(tmp_path / "renamed")
    tunebook.distill(renamed, output=renamed)
    assert renamed.read_bytes()[:2] == magic != b'{"'
    assert [record.cost_s for record in tunebook.read(renamed)] == [1]


def test_a_database_is_distilled_for_each_target(tmp_path):
    records = [meta(0, 1e10), meta(1, 3.0), meta(1, 2.0), meta(1, 1.0, CUDA)]
    source = database(tmp_path / "db", [ADD, MATMUL_32], records)
    assert run_json("distill", source, "-o", tmp_path / "best")["written"] == 2
    assert lines_of(tmp_path / "best/database_workload.json") == [MATMUL_32]
    kept = lines_of(tmp_path / "best/database_tuning_record.json")
    assert kept == [meta(0, 2.0), meta(0, 1.0, CUDA)]


def test_merge_renumbers_and_drops_repeats(tmp_path):
    first = database(tmp_path / "a", [ADD, MATMUL_32], [meta(1, 1.0), meta(0, 1e10)])
    second = database(tmp_path / "b", [MATMUL_32, MATMUL_64, MATMUL_32], [meta(2), meta(1)])
    log = write(tmp_path / "log", ansor(), autotvm(), ansor())
    tunebook.merge(second, log, output=first)
    assert lines_of(first / "database_workload.json") == [ADD, MATMUL_32, MATMUL_64]
    assert lines_of(first / "database_tuning_record.json") == [meta(1), meta(0, 1e10), meta(2)]
    assert lines_of(first / "records.json") == [ansor(), autotvm()]


def test_records_without_workloads_are_never_filed_under_others(tmp_path):
    lone = write(tmp_path / "lone.json", meta(0, 0.5), meta(0, 0.7))
    folder = database(tmp_path / "db", [ADD], [meta(0)])
    assert tunebook.merge(lone, output=folder).left_out == 2
    assert lines_of(folder / "database_tuning_record.json") == [meta(0)]
    for _ in range(2):
        tunebook.distill(lone, output=tmp_path / "best.json")
        assert lines_of(tmp_path / "best.json") == [meta(0, 0.5)]


def test_split_by_workload_and_by_target(tmp_path):
    log = write(tmp_path / "log", ansor(), ansor(["../g"]), ansor(target="llvm -keys=cpu", error=1))
    folder = database(tmp_path / "db", [ADD, MATMUL_32], [meta(1, target=CUDA)])
    parts = run_json("split", log, folder, "-o", tmp_path / "w")["outputs"]
    assert [len(tunebook.read(part)) for part in parts] == [2, 1, 1]
    assert {Path(part).parent for part in parts} == {tmp_path / "w"}
    assert tunebook.read(parts[2])[0].workload == workload_key(MATMUL_32)
    parts = tunebook.split(log, folder, output=tmp_path / "t", by="target").outputs
    assert [len(tunebook.read(part)) for part in parts] == [3, 1]
    with pytest.raises(tunebook.TunebookError, match="exists already"):
        tunebook.split(log, output=tmp_path / "w")


def test_an_output_that_is_no_log_is_left_alone(tmp_path):
    essay = write(tmp_path / "essay.txt", "Dear reader")
    with pytest.raises(tunebook.TunebookError, match="plain text"):
        tunebook.distill(tmp_path, write(tmp_path / "log", ansor()), output=essay)
    assert lines_of(essay) == ["Dear reader"]


def test_damaged_lines_of_the_output_are_set_aside(tmp_path):
    log = write(tmp_path / "log", ansor(cost=2), ansor()[:50], ansor(cost=1))
    assert tunebook.distill(log, output=log).bad_lines == 1
    assert lines_of(log) == [ansor(cost=1)]
    assert lines_of(tmp_path / "log.rejected") == [ansor()[:50]]


def test_every_record_of_a_damaged_workload_is_set_aside(tmp_path):
    stranded = [meta(0, tile=tile) for tile in range(1500)]
    database(tmp_path, [ADD[:99], MATMUL_32], [*stranded, meta(1)])
    tunebook.distill(tmp_path, output=tmp_path)
    assert lines_of(tmp_path / "database_tuning_record.json") == [meta(0)]
    assert lines_of(tmp_path / "database_tuning_record.json.rejected") == stranded
    assert lines_of(tmp_path / "database_workload.json.rejected") == [ADD[:99]]


def test_a_full_disk_leaves_the_output_as_it_was(tmp_path):
    log = write(tmp_path / "log", *(ansor(["f", size]) for size in range(100)))
    before = log.read_bytes()
    done = subprocess.run(
        [sys.executable, "-m", "tunebook", "distill", log, "-o", log],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, log.read_bytes()) == (1, before)
    assert f"{log}: File too large" in done.stderr
    assert list(tmp_path.iterdir()) == [log]


def test_an_output_that_grows_meanwhile_is_not_replaced(tmp_path):
    output = write(tmp_path / "out", ansor())
    command = [sys.executable, "-m", "tunebook", "distill", "-", "-o", output]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(f"{ansor()}\n".encode() * 5000)  # more than a pipe holds
        write(output, ansor(), autotvm())
        assert b"changed while" in process.communicate()[1]
    assert lines_of(output) == [ansor(), autotvm()]


@pytest.mark.parametrize("renames", range(4))
def test_a_crash_while_renumbering_misfiles_nothing(tmp_path, renames):
    folder = database(tmp_path, [ADD, ADD, MATMUL_32, MATMUL_64], [meta(2)])
    script = (
        "import os, sys, tunebook\n"
        "left = int(sys.argv[2])\n"
        "def crash(event, _):\n"
        "    global left\n"
        "    if event == 'os.rename' and (left := left - 1) < 0: os._exit(9)\n"
        "sys.addaudithook(crash)\n"
        "tunebook.repair(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, folder, str(renames)]).returncode == 9
    assert [r.workload for r in tunebook.read(folder)] == [workload_key(MATMUL_32)]
    tunebook.repair(folder)
    assert lines_of(folder / "database_tuning_record.json") == [meta(1)]


def test_repair_parts_joined_records_and_keeps_what_it_removes(tmp_path):
    a, b, c = (ansor(cost=cost) for cost in (1, 2, 3))
    log = write(tmp_path / "log", "# mine", a + b, "", a[:30] + c, ansor(target=5), a[:70])
    before = contents(tmp_path)
    assert run_json("repair", log, "--dry-run")[0]["changed"]
    assert contents(tmp_path) == before

    [done] = tunebook.repair(log)

    assert lines_of(log) == ["# mine", a, b, c]
    assert (done.recovered, [bad.line for bad in done.removed]) == (3, [4, 5, 6])
    assert set(lines_of(tmp_path / "log.rejected")) == {a[:30] + c, ansor(target=5), a[:70]}
    assert [result.changed for result in tunebook.repair(tmp_path)] == [False]


def test_repair_renumbers_around_a_lost_workload(tmp_path):
    database(tmp_path, [ADD[:99], MATMUL_32 + MATMUL_64], [meta(0), "", meta(2), meta(5)])
    tunebook.repair(tmp_path)
    assert lines_of(tmp_path / "database_workload.json") == [MATMUL_32, MATMUL_64]
    assert lines_of(tmp_path / "database_tuning_record.json") == [meta(1)]
    assert lines_of(tmp_path / "database_tuning_record.json.rejected") == [meta(0), meta(5)]


def test_repair_keeps_the_original_of_cut_compressed_data(tmp_path):
    cut = gzip.compress("".join(ansor(cost=n + 1) + "\n" for n in range(900)).encode())[:-200]
    (tmp_path / "log.gz").write_bytes(cut)
    [done] = tunebook.repair(tmp_path / "log.gz")
    assert len(tunebook.read(tmp_path / "log.gz", strict=True)) == done.records > 0
    assert (tmp_path / "log.gz.original.rejected").read_bytes() == cut


def test_repair_leaves_other_files_alone(tmp_path):
    other = write(tmp_path / "config.json", json.dumps({"i": [[1], []]}))
    with pytest.raises(tunebook.TunebookError, match="no tuning record"):
        tunebook.repair(other)
    assert tunebook.repair(tmp_path) == []
    assert list(tmp_path.iterdir()) == [other]
