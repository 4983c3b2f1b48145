import base64
import gzip
import json
import lzma
import math
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from records.samples import (
    ADD,
    MATMUL_32,
    MATMUL_64,
    ansor,
    autotvm,
    database,
    meta,
    old_autotvm,
    write,
)

import tunebook

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

MIXED = [ansor(cost=[1.0, 3.0]), autotvm(error=7), old_autotvm(), old_autotvm(None), ansor(["é"])]
CLEAN = "".join(f"{line}\n" for line in MIXED)
COMMAND = [sys.executable, "-m", "tunebook"]


def summary(records):
    return [(r.format, r.workload, r.target, r.cost_s, r.failure) for r in records]


def test_formats_mix_in_one_file(tmp_path):
    records = tunebook.read(write(tmp_path / "log", *MIXED))
    assert summary(records)[:4] == [
        ("ansor", '["f", 8]', "llvm", 2.0, None),
        ("autotvm", '["dense", 8]', "llvm", None, "run timeout"),
        ("autotvm", '["conv", 8]', "llvm -mtriple=armv7a-linux", 1.0, None),
        ("autotvm", '["topi_conv", 8]', "llvm -mtriple=armv7a-linux", 1.0, None),
    ]
    assert [r.text.decode() for r in records] == MIXED
    assert records[-1].line == 5


def respaced(text):
    records = (dict(reversed(json.loads(line).items())) for line in text.splitlines())
    return "\n".join(json.dumps(r, separators=(" ,\t", " : "), ensure_ascii=False) for r in records)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(CLEAN.encode("utf-8-sig"), id="bom"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="powershell"),
        pytest.param(CLEAN.encode("utf-16-be"), id="utf-16 without a bom"),
        pytest.param(CLEAN.replace("\n", "\n\n # note\n").encode(), id="comments"),
        pytest.param(respaced(CLEAN).encode(), id="order, spacing and no last newline"),
        pytest.param(
            gzip.compress(CLEAN[:99].encode()) + gzip.compress(CLEAN[99:].encode()), id="gz"
        ),
        pytest.param(lzma.compress(CLEAN.encode("utf-16")), id="xz"),
    ],
)
def test_how_a_log_was_saved_does_not_matter(tmp_path, content):
    (tmp_path / "saved").write_bytes(content)
    expected = summary(tunebook.read(write(tmp_path / "clean", *MIXED)))
    assert summary(tunebook.read(tmp_path / "saved", strict=True)) == expected


def test_zstd_from_another_program_is_read(tmp_path):
    import pyarrow

    (tmp_path / "log").write_bytes(pyarrow.compress(CLEAN.encode(), "zstd", asbytes=True))
    assert len(tunebook.read(tmp_path / "log", strict=True)) == len(MIXED)


@given(cut=st.integers(len(MIXED[0]), len(CLEAN)))
def test_a_log_cut_at_any_byte_keeps_every_finished_record(tmp_path_factory, cut):
    path = tmp_path_factory.getbasetemp() / "cut.json"
    path.write_text(CLEAN[:cut])
    lines = CLEAN[:cut].splitlines()
    finished = [line for line in lines if line in MIXED]

    records = tunebook.read(path)

    assert [record.text.decode() for record in records] == finished
    assert [bad.line for bad in records.bad_lines] == [len(lines)] * (len(lines) - len(finished))


def test_cut_compressed_data_keeps_what_came_before(tmp_path):
    text = "".join(ansor(cost=1 + n) + "\n" for n in range(5000))
    (tmp_path / "log").write_bytes(gzip.compress(text.encode())[:-2000])
    records = tunebook.read(tmp_path / "log")
    assert 3000 < len(records) < 5000
    assert "breaks off" in records.bad_lines[0].reason
    assert records.bad_lines[0].line == len(records) + 1


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (ansor().replace('"SP", 2,', '"SP" 2,'), "expected `,` or `]`"),
        (ansor().replace("[4]", "[04]"), "expected `,` or `]`"),
        (ansor().replace("max_step", "max\0step"), "closing quote"),
        (ansor().replace("[4]", "[" * 500 + "]" * 500), "at most 128 levels"),
        (ansor().replace('"r"', '"q"'), "key of the result"),
        (ansor(cost="0.1"), "expected a run time"),
        (ansor() + ansor(), "end of the line"),
        (ansor(target=5), "a target must be"),
        (autotvm().replace("entity", "entify"), "list of knobs"),
        (MATMUL_32[:500] + MATMUL_32[504:], "not as long as it says"),
    ],
    ids=range(10),
)
def test_damage_is_reported_wherever_it_lies(tmp_path, line, reason):
    path = write(tmp_path / "log", ansor(), line, ansor())
    with pytest.warns(UserWarning, match="Skipped 1"):
        records = tunebook.read(path)
    [bad] = records.bad_lines
    assert (len(records), bad.file, bad.line) == (2, str(path), 2)
    assert reason in bad.reason
    with pytest.raises(tunebook.RecordError) as raised:
        tunebook.read(path, strict=True)
    assert (raised.value.file, raised.value.line, raised.value.reason) == bad


def test_a_pickled_record_is_refused_by_name(tmp_path):
    field = base64.b64encode(pickle.dumps(["dense", [8], {}])).decode()
    line = "\t".join(["llvm", field, field, field, "0.2", "0.19.0"])
    [bad] = tunebook.read(write(tmp_path / "mixed", ansor(), line)).bad_lines
    assert "pickled" in bad.reason
    with pytest.raises(tunebook.TunebookError, match="pickled AutoTVM"):
        tunebook.read(write(tmp_path / "only", line))


@pytest.mark.parametrize(
    ("content", "appearance"),
    [
        (b"<!DOCTYPE html>\n", "HTML"),
        (b"version https://git-lfs.example/spec/v1\n", "Git LFS"),
        (json.dumps(json.loads(ansor()), indent=2).encode(), "several lines"),
        (b'{"name": 1}\n', "JSON of another kind .line 1: .* the key"),
        (CLEAN.replace("\n", "\r").encode(), "end in CR"),
        (b"\1\0\0\3" * 99, "binary"),
    ],
    ids=range(6),
)
def test_a_file_with_no_record_is_described(tmp_path, content, appearance):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(tunebook.TunebookError, match=appearance):
        tunebook.read(tmp_path / "file")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_endless_line_is_refused(tmp_path, pack):
    (tmp_path / "log").write_bytes(pack(CLEAN.encode() * 1000) + pack(b"1" * 2**20) * 70)
    with pytest.raises(tunebook.RecordError, match=r":5001: .* limit of 64 MiB"):
        tunebook.read(tmp_path / "log")


@pytest.mark.parametrize("ending", ["", "\n", "\n{"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_lines_of_any_length_keep_their_order_across_threads(tmp_path, pack, ending):
    lines = [ansor(cost=n + 1) + " " * (n % 2999 == 0) * 100 * n for n in range(15_000)]
    (tmp_path / "log").write_bytes(pack(("\n".join(lines) + ending).encode()))
    records = tunebook.read(tmp_path / "log")
    assert list(records.column("cost_s")) == list(records.column("line")) == [*range(1, 15_001)]
    assert records.bad_line_count == ending.count("{")


def test_a_tree_gives_each_log_once_and_passes_over_the_rest(tmp_path):
    folder = database(tmp_path / "db", [MATMUL_32, ADD], [meta(1), meta(0)])
    write(folder / "logs/task_0.log", "2024-01-01 [INFO] Initializing")
    write(tmp_path / "a.json", ansor())
    assert [r.format for r in tunebook.read(tmp_path, folder)] == ["ansor", *["metaschedule"] * 2]
    for half in folder.glob("*.json"):
        assert json.loads(tunebook.read(half)[1].workload)[1:] == [[32, 32], "float32"] * 3


def test_a_damaged_workload_misfiles_no_record(tmp_path):
    workloads = [ADD[:80], "", ADD + MATMUL_32, MATMUL_64]
    records = tunebook.read(database(tmp_path, workloads, [meta(n) for n in range(5)]))
    assert [(r.line, json.loads(r.workload)[1]) for r in records] == [(4, [64, 64])]
    assert records.bad_line_count == 6


def test_records_without_their_workloads_take_shapes_from_their_arguments(tmp_path):
    records = tunebook.read(write(tmp_path / "database_tuning_record.json", meta(7), meta(9)))
    assert json.loads(records[0].workload)[1:] == [[32, 32], "float32"]
    assert records[0].workload != records[1].workload


def test_numpy_and_arrow_columns_agree_with_the_records(tmp_path):
    import duckdb
    import pandas
    import polars
    import pyarrow

    records = tunebook.read(write(tmp_path / "log", *MIXED))
    table = pyarrow.table(records)
    assert table.column_names == list(records.columns)
    for name in records.columns:
        expected = [r.cost_s is None if name == "failed" else getattr(r, name) for r in records]
        assert table[name].to_pylist() == expected
        if name == "cost_s":
            expected = [math.nan if cost is None else cost for cost in expected]
        np.testing.assert_equal(records.column(name).tolist(), expected)
    assert polars.DataFrame(records)["cost_s"].max() == 2.0
    assert pandas.DataFrame.from_arrow(records)["failed"].sum() == 1
    assert duckdb.sql("select count(*) from records where format = 'ansor'").fetchall() == [(2,)]


def test_a_large_log_is_read_again_for_text_and_notices_a_change(tmp_path):
    lines = [ansor(cost=n + 1) + " " * 2**20 for n in range(40)]
    path = write(tmp_path / "log", *lines)
    records = tunebook.read(path)
    assert records[39].text.decode() == lines[39]
    write(path, ansor())
    with pytest.raises(tunebook.TunebookError, match="changed since"):
        records[39]


def test_standard_input_is_read():
    done = subprocess.run(
        [*COMMAND, "stats", "-", "--json"], input=gzip.compress(CLEAN.encode()), capture_output=True
    )
    assert json.loads(done.stdout)["records"] == len(MIXED)


def test_ctrl_c_stops_a_read_that_waits_for_input():
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "stats", "-"], **pipes) as process:
        process.stdin.write(CLEAN.encode() * 2000)  # more than a pipe holds, so reading has begun
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=30) == 1
        assert b"Aborted" in process.stderr.read()


def test_progress_is_told_the_bytes_read_and_can_stop_the_read():
    script = (
        "import tunebook\n"
        "def progress(done, total):\n"
        "    if done > 500: raise SystemExit(7)\n"
        "tunebook.read('-', progress=progress)"
    )
    assert subprocess.run([sys.executable, "-c", script], input=CLEAN.encode()).returncode == 7


def test_log_commands_import_neither_tvm_nor_numpy(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tunebook", "stats"]
    done = subprocess.run(
        [*command, write(tmp_path / "log", *MIXED)], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "tunebook._records.sources" in imported
    assert not imported & {"tvm", "numpy"}


def test_a_damaged_record_that_begins_like_a_workload_costs_only_itself(tmp_path):
    record = b'[0,[[[["A",[],[],[]]],[]],[1.0],null,null]]\n'
    path = tmp_path / "records.json"
    path.write_bytes(record + b'["' + record[2:] + record + record)
    records = tunebook.read(path)
    assert (len(records), records.bad_line_count) == (3, 1)
