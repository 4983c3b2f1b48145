"""The list of passes, its dumps and its log."""

import logging
from types import SimpleNamespace

import pytest
from tvm_support import HOST, Net, invoke

import tunebook
from tunebook._cli import verbose
from tunebook._compiler import pipeline


def model():
    net = Net(x=[4, 16])
    return net.model(net.op("Sigmoid", net.op("MatMul", "x", net.weights(16, 16))))


def test_the_ir_is_written_and_progress_is_logged_after_each_pass(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TUNEBOOK_DUMP_IR", str(tmp_path / "ir"))
    with caplog.at_level(logging.INFO, "tunebook.progress"):
        tunebook.compile(model(), target=HOST, check=False)

    files = sorted((tmp_path / "ir").iterdir())
    dumps = {file.stem.split("-")[1]: file.read_text() for file in files}
    names = [entry.name for entry in pipeline.GRAPH_PASSES]
    late = [entry.name for entry in pipeline.KERNEL_PASSES]
    assert list(dumps) == ["input", *names, "schedule", *late]
    assert "R.matmul" in dumps["input"]
    assert "R.matmul" not in dumps["pack_weights"]
    assert "T.sigmoid" in dumps["schedule"]
    assert "T.sigmoid" not in dumps["vector_math"]
    assert sum(message.startswith("pass ") for message in caplog.messages) == len(names)
    assert {"scheduling kernel 1 of 1", "generating code"} <= set(caplog.messages)


@pytest.mark.parametrize(("before", "after"), [(["-v"], []), ([], ["-v"]), (["-v"], ["-v"])])
def test_v_shows_the_log_once_and_for_that_command_alone(tmp_path, before, after):
    command = "compile", "softmax:4x8", "-o", tmp_path / "kernel.so"
    assert invoke(*before, *command, *after).stderr.count("progress: generating code") == 1
    assert "progress: " not in invoke(*command).stderr


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_on_a_terminal_only(tmp_path, monkeypatch, is_terminal):
    stderr = SimpleNamespace(isatty=lambda: is_terminal)
    monkeypatch.setattr(verbose, "sys", SimpleNamespace(stderr=stderr))
    monkeypatch.setattr(verbose, "_PROGRESS_EVERY_S", 0)
    shown = invoke("compile", "softmax:4x8", "-o", tmp_path / "kernel.so").stderr
    assert ("linking" in shown) == is_terminal
