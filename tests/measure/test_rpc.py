"""Tuning, replaying and running on devices behind TVM's real tracker."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import tvm
from rpc_hosts import HOST, Hosts
from sabotage import tune_with_faults
from tvm import relax, rpc, tirx
from tvm_support import (
    invoke,
    notes,
    onnx_outputs,
    records,
    small_model,
    stock_database,
    tune_with,
)

import tunebook
from tunebook._compiler.frontend.named import named_kernel
from tunebook._measure.fleet import Fleet
from tunebook._measure.measurer import Measurer
from tunebook._measure.tracker import Tracker

KERNEL = "matmul:32x32x32"
ARM = "llvm -mtriple=aarch64-linux-gnu -mattr=+neon"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with Hosts(tmp_path_factory.mktemp("hosts")) as running:
        running.add("pair")
        yield running


def sessions(group):
    return {child.pid for child in psutil.Process(group).children()}


@pytest.mark.usefixtures("shared_forkserver")
def test_every_device_is_used_and_one_that_is_killed_costs_no_trial(hosts, tmp_path):
    victim, survivor = hosts.add("mortal")
    used, log = set(), tmp_path / "tunebook_notes.jsonl"

    def kill_in_mid_job():
        while len(used) < 2:
            used.update(filter(sessions, (victim, survivor) if log.exists() else ()))
            time.sleep(0.01)
        ending = sessions(victim)
        while not sessions(victim) - ending:
            time.sleep(0.01)
        os.killpg(victim, signal.SIGKILL)

    threading.Thread(target=kill_in_mid_job, daemon=True).start()
    where = {"rpc": hosts.address, "key": "mortal", "min_repeat_ms": 20}
    with pytest.warns(UserWarning, match="lost (its|the) device"):
        result = tunebook.tune(KERNEL, db=tmp_path, trials=12, **where)

    assert used == {victim, survivor}
    assert (result.trials, result.threads) == (12, 2)
    # Only a kill in the instant of a first call cannot be told from a crash.
    assert all(reason.endswith("during its first call") for reason, _ in result.failures)
    assert result.failed <= 1
    assert len(stock_database(tmp_path)) == 12
    assert {note["key"] for note in notes(tmp_path)} == {"mortal"}


@pytest.mark.usefixtures("shared_forkserver")
def test_waiting_for_a_device_is_no_timeout_and_a_replay_uses_the_variables(
    hosts, tmp_path, monkeypatch
):
    hosts.add("busy", 1)
    taken = []

    def hold_the_device(result):
        if not taken and result.new_trials:
            taken.append(rpc.connect_tracker(HOST, hosts.port).request("busy"))
            threading.Timer(2.5, lambda: taken.__setitem__(0, None)).start()

    where = {"rpc": hosts.address, "key": "busy", "run_timeout_s": 1, "threads": 1}
    result = tunebook.tune(KERNEL, db=tmp_path / "a", trials=5, progress=hold_the_device, **where)
    assert (result.trials, result.failed, result.warnings) == (5, 0, ())

    for name, value in {"HOST": HOST, "PORT": hosts.port, "KEY": "pair"}.items():
        monkeypatch.setenv(f"TVM_TRACKER_{name}", str(value))
    replayed = json.loads(invoke("replay", tmp_path / "a", "-o", tmp_path / "b", "--json").stdout)
    assert (replayed["measured"], replayed["kernels"][0]["failed"]) == (5, 0)
    assert {note["key"] for note in notes(tmp_path / "b")} == {"pair"}


def test_one_candidate_takes_no_more_than_one_of_tvms_own_servers(hosts, tmp_path):
    hosts.add("abused", 4)
    faults = "none", "writes nothing", "hangs running", "dies running", "none again"
    tracker = Tracker(HOST, hosts.port, "abused")
    result, reasons = tune_with_faults(faults, tmp_path, tracker)

    assert reasons.pop("writes nothing").startswith("wrong output")
    assert reasons == {
        "none": None,
        "hangs running": "run timeout: over 1 s",
        "dies running": "crash: the session on the device ended during its first call",
        "none again": None,
    }
    (warning,) = result.warnings
    assert warning.startswith("2 jobs lost the device or got no answer while a kernel ran")
    assert hosts.count("abused") == 3


def test_our_own_server_outlives_every_crash_so_a_kernel_gets_a_second_try(hosts, tmp_path):
    options = ["--rpc", hosts.address, "--key", "sturdy", "--host", HOST, "--threads", "2"]
    command = [sys.executable, "-m", "tunebook", "serve", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as server:
        try:
            assert server.stdout.readline().startswith(f"Serving sturdy at {HOST}:")
            while not hosts.count("sturdy"):
                time.sleep(0.02)
            faults, tracker = (
                ("none", "dies running", "none again"),
                Tracker(HOST, hosts.port, "sturdy"),
            )
            result, reasons = tune_with_faults(faults, tmp_path / "db", tracker)
            assert hosts.count("sturdy") == 1
        finally:
            server.send_signal(signal.SIGINT)
        log = server.communicate()[1]

    assert reasons.pop("dies running").endswith("during its first call, on a second try too")
    assert reasons == {"none": None, "none again": None}
    assert result.warnings == ("a job lost its device or got no answer, and was repeated (1 time)",)
    assert (log.count("a session failed"), "Traceback" in log) == (2, False)


def test_serve_names_a_port_that_is_taken_and_a_missing_tracker(hosts):
    where = ["--rpc", hosts.address, "--key", "k", "--host", HOST]
    assert "cannot listen at" in invoke("serve", *where, "--port", hosts.port, status=1).stderr
    assert "give the tracker" in invoke("serve", "--host", HOST, status=2).stderr


def test_a_run_that_is_cut_off_leaves_the_servers_fit_for_the_next(hosts, tmp_path):
    def interrupt(result):
        if result.new_trials >= 3:
            raise KeyboardInterrupt

    where = {"rpc": hosts.address, "key": "pair"}
    with pytest.raises(KeyboardInterrupt):
        tunebook.tune(KERNEL, db=tmp_path, trials=50, progress=interrupt, min_repeat_ms=50, **where)
    assert hosts.count("pair") == 2
    assert tunebook.tune(KERNEL, db=tmp_path, trials=6, **where).failed == 0


@pytest.mark.usefixtures("shared_forkserver")
def test_records_have_the_threads_that_ran_when_the_server_allows_fewer(hosts, tmp_path):
    where = {"rpc": hosts.address, "key": "pair"}
    assert tunebook.tune(KERNEL, db=tmp_path, trials=1, threads=8, **where).threads == 2
    assert (notes(tmp_path)[0]["threads"], records(tmp_path)[0][2]["num-cores"]) == (2, 2)


@pytest.mark.usefixtures("shared_forkserver")
def test_losing_every_device_ends_the_run_and_keeps_its_trials(hosts, tmp_path):
    groups = hosts.add("doomed", 1)

    def impatient(server, timing, target):
        fleet = Fleet(server, Tracker(HOST, hosts.port, "doomed"), absence_s=1)
        return Measurer(server, timing, target, fleet)

    def kill(result):
        if result.new_trials and groups:
            os.killpg(groups.pop(), signal.SIGKILL)

    with pytest.raises(tunebook.TunebookError, match="no device with the key 'doomed'"):
        tune_with(impatient, KERNEL, tmp_path, trials=9, progress=kill)
    assert tunebook.stats(tmp_path).failed == 0 < len(stock_database(tmp_path))


@pytest.mark.usefixtures("shared_forkserver")
def test_a_model_runs_on_a_device_with_its_own_names(hosts, tmp_path):
    feeds = small_model(tmp_path / "net.onnx")
    np.savez(tmp_path / "in.npz", **feeds)
    shapes = ["--shape", "image/0=1x3x8x8", "--shape", "ids=1x6"]
    invoke("compile", tmp_path / "net.onnx", *shapes, "--no-check", "-o", tmp_path / "net.so")
    files = ["--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz"]
    where = ["--rpc", hosts.address, "--key", "pair", "--threads", 1, "--repeat", 4, "--json"]
    timing = json.loads(invoke("run", tmp_path / "net.so", *files, *where).stdout)

    outputs = np.load(tmp_path / "out.npz")
    assert list(outputs) == ["z/features", "a scores"]
    for name, expected in zip(outputs, onnx_outputs(tmp_path / "net.onnx", feeds), strict=True):
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5)
    assert (timing["runs"], timing["threads"]) == (4, 1)
    np.savez(tmp_path / "in.npz", mask=np.zeros(1))
    refused = invoke("run", tmp_path / "net.so", *files, *where, status=1)
    assert "Error: the model takes image/0, ids; the file has mask" in refused.stderr


def test_a_run_leaves_a_silent_device_for_another_or_says_that_there_is_none(hosts, tmp_path):
    """The model hangs only in the call that makes its folder."""
    made = tirx.call_extern("int32", "mkdir", str(tmp_path / "tried"), 0o700)  # 0, or else -1
    sleep = tirx.call_extern("int32", "sleep", 600 * (made + 1))
    builder = relax.BlockBuilder()
    kernel = named_kernel("softmax:2x2")["main"].with_body(tirx.Evaluate(sleep))
    x = relax.Var("x", relax.TensorType((2, 2), "float32"))
    with builder.function("main", [x]):
        function = builder.add_func(kernel.without_attr("global_symbol"), "kernel")
        builder.emit_func_output(builder.emit(relax.call_tir(function, x, x.ty)))
    tvm.compile(builder.get(), "llvm").export_library(str(tmp_path / "net.so"))
    np.savez(tmp_path / "in.npz", x=np.ones((2, 2), "float32"))
    command = ["run", tmp_path / "net.so", "--inputs", tmp_path / "in.npz", "--repeat", 3]
    command += ["--rpc", hosts.address, "--run-timeout", 2, "--key"]

    hosts.add("alone", 1)
    assert "gave no answer for over 2 s" in invoke(*command, "alone", status=1).stderr
    (tmp_path / "tried").rmdir()
    hosts.add("spare")
    assert "of 3 runs" in invoke(*command, "spare").stdout
    assert (tmp_path / "tried").exists()


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the target must not be this machine")
@pytest.mark.usefixtures("shared_forkserver")
def test_a_target_that_is_not_the_devices_is_no_fault_of_a_schedule(hosts, tmp_path):
    with pytest.raises(tunebook.TunebookError, match="the device cannot load code for aarch64"):
        tunebook.tune(KERNEL, db=tmp_path, trials=2, target=ARM, rpc=hosts.address, key="pair")
    assert tunebook.stats(tmp_path).records == 0
    with pytest.raises(tunebook.TunebookError, match=r"does not run aarch64.*--rpc"):
        tunebook.tune(KERNEL, db=tmp_path, trials=2, target=ARM)


@pytest.mark.usefixtures("shared_forkserver")
def test_each_way_of_missing_the_devices_is_named(hosts, tmp_path):
    def refusal(*options):
        return invoke("tune", KERNEL, "--db", tmp_path, *options, status=1).stderr

    assert "no device with the key 'pear'" in refusal("--rpc", hosts.address, "--key", "pear")
    assert "give --key" in refusal("--rpc", hosts.address)
    assert "give --rpc" in refusal("--key", "pair")
    assert "not a tracker's address" in refusal("--rpc", HOST, "--key", "pair")
    with socket.socket() as silent:
        silent.bind((HOST, 0))
        options = "--rpc", f"{HOST}:{silent.getsockname()[1]}", "--key", "pair"
        assert "cannot reach the RPC tracker" in refusal(*options)
        silent.listen()
        assert "does not answer as an RPC tracker" in refusal(*options)
