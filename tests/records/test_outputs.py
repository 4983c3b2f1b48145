"""An output never replaces an input, a log or a part of a database."""

import gzip
import io
import json
import sys

import pytest
from records.samples import ADD, ansor, database, meta, run, write

import tunebook
from tunebook._records import notes
from tunebook._records.outputs import check_output


@pytest.fixture
def folder(tmp_path):
    database(tmp_path / "db", [ADD], [meta()])
    note = notes.encode("a" * 32, "b" * 32, True, notes={})
    write(tmp_path / "db/tunebook_notes.jsonl", note.decode())
    write(tmp_path / "pair/my_workloads.json", ADD)
    write(tmp_path / "pair/my_records.json")
    write(tmp_path / "a.json", ansor())
    write(tmp_path / "b.json", ansor(cost=2))
    write(tmp_path / "b.json.rejected", "{")
    write(tmp_path / "joined.json", ansor() + ansor())
    write(tmp_path / "prefixed.txt", f"INFO {ansor()}")
    write(tmp_path / "holed.json", "\0" * 4096 + ansor())
    (tmp_path / "packed").write_bytes(gzip.compress(ansor().encode()))
    (tmp_path / "link.html").symlink_to("b.json")
    (tmp_path / "dangling").symlink_to("new/database_workload.json")
    (tmp_path / "hard.html").hardlink_to(tmp_path / "db/tunebook_notes.jsonl")
    return tmp_path


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


PROTECTED = {
    "db/database_tuning_record.json": "a part of a database",
    "db/../db/database_workload.json": "a part of a database",
    "db/tunebook_notes.jsonl": "a part of a database",
    "pair/my_records.json": "a part of a database",
    "dangling": "a part of a database",
    "hard.html": "a part of a database",
    "a.json": "the input",
    "b.json": "a tuning log",
    "packed": "a tuning log",
    "link.html": "a tuning log",
    "b.json.rejected": "what was set aside",
    "joined.json": "a file that may be a damaged tuning log",
    "prefixed.txt": "a file that may be a damaged tuning log",
    "holed.json": "a file that may be a damaged tuning log",
}


@pytest.mark.parametrize("name", ["export", "report", "train"])
def test_no_function_writes_over_a_log(folder, name):
    before = snapshot(folder)
    for output, what in PROTECTED.items():
        with pytest.raises(tunebook.TunebookError, match=f"it is {what}"):
            getattr(tunebook, name)(folder / "a.json", output=folder / output)
    assert snapshot(folder) == before


def test_compile_and_run_write_over_neither_a_log_nor_their_inputs(folder):
    model, library, inputs = (write(folder / name, "x") for name in ("m.onnx", "m.so", "in.npz"))
    (folder / "twin.so").hardlink_to(model)
    before = snapshot(folder)
    for *command, what in [
        ("compile", model, "-o", folder / "db/database_tuning_record.json", "a part of a database"),
        ("compile", model, "-o", folder / "twin.so", "the input"),
        ("run", library, "--outputs", folder / "link.html", "a tuning log"),
        ("run", library, "--outputs", library, "the input"),
        ("run", library, "--inputs", inputs, "--outputs", inputs, "the input"),
        ("report", folder / "a.json", "--model", model, "-o", model, "the input"),
    ]:
        refused = run(*command)
        assert (refused.exit_code, f"it is {what}" in refused.stderr) == (1, True), command
    assert snapshot(folder) == before


@pytest.mark.parametrize("name", ["table.csv", "table.json", "table.jsonl.gz", "page.html"])
def test_an_earlier_output_is_replaced_even_among_the_logs(tmp_path, name):
    write(tmp_path / "log", ansor(), ansor())
    function = tunebook.report if name.endswith("html") else tunebook.export
    assert [function(tmp_path, output=tmp_path / name).records for _ in range(2)] == [2, 2]


@pytest.mark.parametrize(
    ("encoding", "shown"),
    [("ascii", r"caf\xe9\u5377"), ("latin-1", r"café\u5377"), ("utf-8", "café卷")],
)
def test_a_table_escapes_what_standard_output_cannot_encode(tmp_path, monkeypatch, encoding, shown):
    log = write(tmp_path / "café卷.json", ansor())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding))
    assert tunebook.export(log, output="-").records == 1
    assert f"{shown}.json" in written.getvalue().decode(encoding)


def test_inputs_that_name_no_file_are_passed_over(tmp_path):
    model = write(tmp_path / "rank.json", json.dumps({"version": 1, "trees": [0.5] * 50_000}))
    check_output(model, [None, object(), "matmul:8x8x8", "x" * 5000])
    with pytest.raises(tunebook.TunebookError, match="the input"):
        check_output(model, [None, model])
