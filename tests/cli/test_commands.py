"""The main job from the command line, in real processes."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from processes import assert_all_end
from tvm_support import (
    BENCHES,
    cli,
    invoke,
    notes,
    onnx_outputs,
    records,
    small_model,
    stock_database,
)

SHAPES = ["--shape", "image/0=1x3x8x8", "--shape", "ids=1x6"]
STOCK_ONLY = """
import sys, numpy as np, tvm
inputs = np.load(sys.argv[2])
machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())
tensors = [tvm.runtime.tensor(inputs[name]) for name in ("image/0", "ids")]
print(machine["main"](*tensors)[1].numpy().sum())
assert "tunebook" not in sys.modules
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    feeds = small_model(folder / "net.onnx")
    np.savez(folder / "in.npz", **dict(reversed(feeds.items())))
    model = [folder / "net.onnx", *SHAPES, "--db", folder / "db", "--json"]
    tuned = cli("tune", *model, "--trials", 16)
    compiled = cli("compile", *model, "-o", folder / "net.so")
    return folder, feeds, tuned, compiled


def test_every_tuned_kernel_is_found_and_nothing_but_progress_is_printed(job):
    folder, _, tuned, compiled = job
    result, kernels = json.loads(tuned.stdout), json.loads(compiled.stdout)["kernels"]
    listed = json.loads(invoke("tasks", folder / "net.onnx", *SHAPES, "--json").stdout)["kernels"]

    assert (result["trials"], result["failed"], result["warnings"]) == (16, 0, [])
    assert len(stock_database(folder / "db")) == 16
    assert [k["name"] for k in kernels] == [k["name"] for k in listed]
    assert {kernel["source"] for kernel in kernels} == {"exact"}
    assert all(" trials, " in line for line in tuned.stderr.splitlines())
    assert compiled.stderr == ""


def test_outputs_match_onnx_runtime_by_name_and_in_order(job):
    folder, feeds, *_ = job
    files = ["--inputs", folder / "in.npz", "--outputs", folder / "out.npz"]
    timing = json.loads(invoke("run", folder / "net.so", *files, "--repeat", 7, "--json").stdout)

    outputs = np.load(folder / "out.npz")
    assert list(outputs) == ["z/features", "a scores"]
    for name, expected in zip(outputs, onnx_outputs(folder / "net.onnx", feeds), strict=True):
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5)
    assert timing["runs"] == 7
    assert timing["p10_s"] <= timing["median_s"] <= timing["p90_s"]
    assert "Median" in invoke("run", folder / "net.so", "--repeat", 3).stdout


def test_the_library_runs_in_stock_tvm(job):
    command = [sys.executable, "-c", STOCK_ONLY, job[0] / "net.so", job[0] / "in.npz"]
    assert float(subprocess.check_output(command)) == pytest.approx(6)  # six rows of a softmax


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.zeros((1, 5), "int64")}, "'ids' must have shape [1, 6], not [1, 5]"),
        ({"ids": np.zeros((1, 6))}, "'ids' must be int64, not float64"),
        ({"mask": np.zeros(1)}, "the model takes image/0, ids"),
        ({"ids": np.array([{}])}, "not an .npz file of plain arrays"),
    ],
)
def test_wrong_inputs_are_named(job, tmp_path, change, message):
    np.savez(tmp_path / "in.npz", **job[1] | change)
    result = invoke("run", job[0] / "net.so", "--inputs", tmp_path / "in.npz", status=1)
    assert message in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [["--time", "soon"], ["--shape", "x=1x"], ["--tuner", "best"], ["--trials", "0"]],
)
def test_wrong_usage_exits_2(tmp_path, arguments):
    assert (
        arguments[0] in invoke("tune", "softmax:2x2", "--db", tmp_path, *arguments, status=2).stderr
    )


def test_when_every_trial_fails_the_run_fails_and_says_why(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text("#!/bin/sh\necho 'cannot find ld' >&2\nexit 1\n")
    compiler.chmod(0o755)
    command = ["tune", "matmul:8x8x8", "--db", tmp_path / "db", "--trials", 3]
    failed = cli(*command, env={"CXX": str(compiler)}, status=1)
    assert "all 3 trials failed" in failed.stderr
    assert "cannot find ld" in failed.stderr
    assert "needs a C compiler" in cli(*command, env={"CXX": "absent"}, status=1).stderr


def test_an_incompatible_tvm_ffi_is_refused_before_it_can_crash(tmp_path):
    info = tmp_path / "apache_tvm_ffi-0.1.16.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: apache-tvm-ffi\nVersion: 0.1.16\n")
    for command in (["tasks", "matmul:8x8x8"], ["tune", "matmul:8x8x8", "--db", tmp_path]):
        refused = cli(*command, env={"PYTHONPATH": str(tmp_path)}, status=1)
        assert "but 0.1.16 is installed. Run: pip install" in refused.stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_run_keeps_its_trials_and_leaves_nothing_behind(tmp_path, how):
    db, scratch = tmp_path / "db", tmp_path / "tmp"
    scratch.mkdir()
    command = [
        sys.executable,
        "-m",
        "tunebook",
        "tune",
        "matmul:32x32x32",
        "--db",
        db,
        "--time",
        "5m",
    ]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(scratch)},
    ) as tuner:
        log = db / "database_tuning_record.json"
        while tuner.poll() is None and not (log.exists() and log.read_text().count("\n") >= 3):
            time.sleep(0.05)
        workers = psutil.Process(tuner.pid).children(recursive=True)
        tuner.send_signal(how)
        _, errors = tuner.communicate()

    assert len(workers) >= 3
    assert_all_end(workers)
    assert not [path for path in scratch.iterdir() if path.is_dir()]
    assert len(stock_database(db)) >= 3
    assert b"Traceback" not in errors
    assert how == signal.SIGKILL or b"run this again to go on" in errors


def test_a_terminal_gets_a_live_table(tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "tunebook", "tune", "matmul:32x32x32", "--db", tmp_path]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": "1"}
    with subprocess.Popen(
        [*command, "--trials", "4"], stdout=subprocess.PIPE, stderr=terminal, env=env
    ) as tuner:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the terminal has closed
            while chunk := os.read(screen, 65536):
                shown += chunk
        os.close(screen)
        summary = tuner.stdout.read().decode()

    assert tuner.returncode == 0
    assert shown.count(b"GFLOP/s") > 1
    assert not re.search(rb"\x1b\[(\d+;)*[39]\d[;m]", shown)
    assert f"{len(notes(tmp_path))} trials" in summary


@pytest.mark.usefixtures("shared_forkserver")
def test_the_judge_accepts_our_database(tmp_path):
    invoke("tune", "matmul:128x768x768", "--db", tmp_path, "--trials", 3)
    command = [sys.executable, "-B", BENCHES / "judge.py", "matmul:128x768x768", tmp_path]
    env = os.environ | {"TVM_NUM_THREADS": "1"}  # two stall for minutes on a busy machine
    assert json.loads(subprocess.check_output(command, env=env))[str(tmp_path)]["speed"] == 1
    assert len(records(tmp_path)) == 3
