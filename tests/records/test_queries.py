import csv
import json
import math

import pytest
from records.samples import (
    LLVM,
    MATMUL_32,
    MATMUL_64,
    ansor,
    autotvm,
    database,
    meta,
    run,
    run_json,
    write,
)

import tunebook
from tunebook import _core
from tunebook._records import notes
from tunebook._records.database import workload_key


def test_a_failure_is_never_the_best(tmp_path):
    failures = [ansor(cost=cost) for cost in (1e10, math.nan, math.inf, [], 0, -1.0)]
    failures.append(ansor(cost=1e-6, error=4))
    assert tunebook.read(write(tmp_path / "a", *failures)).best(["f", 8]) is None
    assert tunebook.read(write(tmp_path / "b", *failures, ansor(cost=0.002))).best().line == 8


def test_another_kind_of_target_answers_only_when_asked(tmp_path):
    records = tunebook.read(write(tmp_path / "log", ansor(cost=2), ansor(cost=1, target="cuda")))
    assert records.best(["f", 8], {"kind": "llvm"}, any_kind=True).cost_s == 2
    assert records.best(["f", 8], "metal") is None
    borrowed = records.best(["f", 8], "metal", any_kind=True)
    assert (borrowed.cost_s, borrowed.same_device) == (1, False)


def test_a_compatible_record_keeps_its_own_cost(tmp_path):
    records = tunebook.read(database(tmp_path, [MATMUL_32], [meta(cost=0.5)]))
    assert records.best(workload_key(MATMUL_64), LLVM) is None
    hit = records.best(workload_key(MATMUL_64), "llvm -mcpu=skylake", compatible=True)
    assert (hit.cost_s, hit.factor, hit.same_device) == (0.5, 2**6, True)


def test_only_ansor_keys_are_flattened(tmp_path):
    lines = [ansor(["f", [1, 2], [3]]), autotvm([[1, 2], [True]])]
    records = tunebook.read(write(tmp_path / "log", *lines))
    assert records.best(["f", 1, 2, 3.0]).line == 1
    assert records.best(["dense", [1, 2], [1]]).line == 2
    assert records.best(["dense", [1], [2, 1]]) is None


def test_best_lists_each_workload_and_takes_filters(tmp_path):
    lines = [ansor(cost=3), ansor(cost=2), ansor(["f", 4]), ansor(target="cuda"), autotvm()]
    log = write(tmp_path / "log", *lines)

    def found(*options):
        return [hit["line"] for hit in run_json("best", log, *options)]

    assert found() == [2, 4, 3, 5]
    assert found("--target", "llvm -keys=cpu ", "--workload", "f") == [2, 3]
    assert found("--format", "autotvm") == [5]
    assert found("--workload", '["f", 8]', "--top", 9, "--compatible") == [4, 2, 1, 3]
    assert found("--workload", '["g"]') == []
    assert run("best", log, "--workload", "['f', 8]").exit_code == 2
    assert "another device" in run("best", log, "--target", "llvm -mcpu=znver3").stderr


def test_stats_counts_and_reports(tmp_path):
    lines = [ansor(), ansor(error=6, target="llvm -keys=cpu"), "{", autotvm(target="cuda", error=6)]
    log = write(tmp_path / "log", *lines)
    stats = run_json("stats", log)
    assert [stats[name] for name in ("records", "failed", "bad_lines", "workloads")] == [3, 2, 1, 2]
    assert stats["failures"] == {"build timeout": 2}
    assert stats["by_target"]["llvm"] == {"records": 2, "failed": 1, "workloads": 1}
    assert f"{log}:3:" in run("stats", log).stderr
    assert run("stats", log, "--strict").exit_code == 1
    assert "missing" in run("stats", tmp_path / "missing").stderr


@pytest.mark.parametrize("command", ["stats", "best", "export"])
def test_a_logs_text_cannot_drive_the_terminal(tmp_path, command):
    log = write(tmp_path / "log", ansor(["\x9b2J"], target="llvm -model=\x1b[2J"), "\x1b[2J")
    output = run(command, log).output
    assert "2J" in output
    assert not {"\x1b", "\x9b"} & set(output)


def test_export_writes_text_as_text(tmp_path):
    log = write(tmp_path / "log", ansor(target="=1+1", cost=0.25), ansor(error=2))
    tunebook.export(log, output=tmp_path / "table.csv")
    tunebook.export(log, output=tmp_path / "table.jsonl")
    first, second = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert (first["target"], first["workload"], first["cost_s"]) == ("'=1+1", '["f", 8]', "0.25")
    assert (second["cost_s"], second["failure"]) == ("", "build")
    rows = [json.loads(line) for line in (tmp_path / "table.jsonl").read_text().splitlines()]
    assert [(row["target"], row["cost_s"]) for row in rows] == [("=1+1", 0.25), ("llvm", None)]
    assert run_json("export", log) == rows
    with pytest.raises(tunebook.TunebookError, match="it is the input"):
        tunebook.export(log, output=log)


def test_export_streams_the_same_rows_as_the_table_has(tmp_path):
    log = write(tmp_path / "log", *(ansor(cost=n + 1, error=n % 3) for n in range(3000)))
    failure = meta(0, 1e10)
    folder = database(tmp_path / "db", [MATMUL_32], [meta(0, tile=2), failure])
    identity = _core.describe_workload(MATMUL_32.encode()).identity
    note = notes.encode(identity, notes.record_id(failure), True, notes={"reason": "crash: 11"})
    write(folder / "tunebook_notes.jsonl", note.decode())
    records = tunebook.read(log, folder)
    expected = [
        {name: getattr(record, name, bool(record.failure)) for name in records.columns}
        for record in records
    ]
    assert run_json("export", log, folder) == expected
    assert expected[-1]["failure"] == "crash"
    assert run_json("export", write(tmp_path / "empty")) == []

    # An error after the first blocks must not leave half a list.
    write(log, *[ansor()] * 3000, "{")
    refused = run("export", log, "--strict", "--json")
    assert (refused.exit_code, "cost_s" in refused.stdout) == (1, False)
