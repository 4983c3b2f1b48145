"""The check of a library against ONNX Runtime."""

import json
import os

import numpy as np
import onnx
import pytest
from onnx_support import Builder
from tvm import tirx
from tvm_support import invoke

import tunebook
from tunebook._api import compile as api
from tunebook._check import first_difference
from tunebook._check.client import run_worker
from tunebook._check.job import Job
from tunebook._check.reference import onnx_runtime
from tunebook._cli.models import _verdict
from tunebook._compiler.frontend.builder import kernels
from tunebook._compiler.frontend.onnx import operators  # noqa: F401 (fills the table)
from tunebook._compiler.frontend.onnx.node import CONVERTERS


def text_model(path, last="Tanh"):
    g = Builder()
    words = g.Gather(g.weights(30, 8), g.Reshape(g.input(1, 6, dtype="int64"), [6]))
    kinds = g.Gather(g.weights(2, 8), g.input(6, dtype="int64"))
    onnx.save(g.model(g.Relu(g.Abs(g.node(last, g.Add(words, kinds))))), path)
    return path


def test_compile_checks_and_check_compares_values_and_speeds(tmp_path):
    model, library = text_model(tmp_path / "m.onnx"), tmp_path / "m.so"
    check = json.loads(invoke("compile", model, "-o", library, "--json").stdout)["check"]
    assert (check["status"], check["error"] < 1e-5) == ("passed", True)
    np.savez(tmp_path / "in.npz", x0=[[29] * 6], x1=[1] * 6)
    answer = json.loads(
        invoke("check", model, library, "--inputs", tmp_path / "in.npz", "--json").stdout
    )
    assert answer["ok"]
    assert min(answer["median_s"], answer["reference_s"]) > 0
    other = text_model(tmp_path / "other.onnx", "Sigmoid")
    answer = json.loads(invoke("check", other, library, "--json", status=1).stdout)
    assert (answer["ok"], answer["error"] > 0.1) == (False, True)


def test_a_formula_that_falls_is_worked_out_and_the_timed_size_is_named(tmp_path):
    g, model, library = Builder(), tmp_path / "m.onnx", tmp_path / "m.so"
    whole = g.Concat(g.input("past"), g.input("12 - past"), axis=0)
    onnx.save(g.model(g.Add(whole, g.weights(12))), model)
    invoke("compile", model, "--dim", "past=1..9", "-o", library, "--no-check")
    assert "Median" in invoke("run", library, "--repeat", 1).stdout
    shown = invoke("check", model, library, "--dim", "past=4").stdout
    assert "At past=4, 12 - past=8, a run takes" in shown
    assert "is a library, not a model" in invoke("check", library, model, status=1).stderr


def test_a_mismatch_names_the_first_wrong_node_and_keeps_the_old_library(tmp_path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Tanh"), lambda x: x.apply("tanh") * 1.01)
    model, library = text_model(tmp_path / "m.onnx"), tmp_path / "m.so"
    library.write_text("the old one")
    error = invoke("compile", model, "-o", library, status=1).stderr
    assert "first node that differs is 'Tanh4' (Tanh)" in error
    assert library.read_text() == "the old one"
    unchecked = invoke("compile", model, "-o", library, "--no-check", "--json").stdout
    assert json.loads(unchecked)["check"]["status"] == "skipped"


def test_a_library_that_crashes_fails_its_check_and_spares_the_caller(monkeypatch):
    def aborting(x):
        return kernels.elementwise(lambda v: v + tirx.call_extern("float32", "abort"), "abort", x)

    monkeypatch.setitem(CONVERTERS, ("", "Tanh"), aborting)
    g = Builder()
    with pytest.raises(tunebook.TunebookError, match="it crashes, with SIGABRT"):
        tunebook.compile(g.model(g.Tanh(g.input(3))))


def test_a_check_that_cannot_run_is_skipped_with_a_warning():
    g = Builder()
    with pytest.warns(UserWarning, match="check was skipped.*riscv64"):
        other = tunebook.compile(
            g.model(g.Relu(g.input(5))), target="llvm -mtriple=riscv64-linux-gnu"
        )
    assert other.check.status == "skipped"


def test_made_up_inputs_that_the_model_is_not_meant_for_raise_no_alarm():
    g = Builder()
    x, counts = g.input(4, 33), g.input(33, dtype="int8")
    outputs = [
        *(g.ArgMax(g.Log(x), axis=1), g.ReduceMax(g.Sqrt(x), [1]), g.Relu(g.Acos(x))),
        *(g.Cast(g.Mul(x, 500.0), to=onnx.TensorProto.UINT8), g.Mul(counts, counts)),
        g.Div(counts, g.input(33, dtype="int8")),
        g.GatherElements(x, g.input(2, 33, dtype="int64")),
    ]
    assert tunebook.compile(g.model(*outputs)).check.status == "passed"


def test_a_nan_inside_the_model_does_not_excuse_a_wrong_library(monkeypatch):
    monkeypatch.setitem(CONVERTERS, ("", "Neg"), lambda x: x)
    g = Builder()
    with pytest.raises(tunebook.TunebookError, match=r"\(Neg\)"):
        tunebook.compile(g.model(g.Neg(g.ReduceMax(g.Log(g.input(4, 33)), [1]))))


def test_a_quantised_model_that_rounding_decides_is_skipped_but_a_wrong_one_fails(monkeypatch):
    def model(offset):
        """Every value lies at ``offset`` between two steps, and the input cannot be nudged."""
        g = Builder()
        ones = g.Cast(g.Greater(g.input(64, dtype="int64"), 0), to=onnx.TensorProto.FLOAT)
        x = g.Neg(g.Mul(ones, np.full(64, -offset, "float32")))
        return g.model(g.DequantizeLinear(g.QuantizeLinear(x, np.float32(1)), np.float32(1)))

    monkeypatch.setitem(CONVERTERS, ("", "Neg"), lambda x: x * -1.000001)
    with pytest.warns(UserWarning, match="rounding alone"):
        assert tunebook.compile(model(0.5)).check.status == "skipped"
    monkeypatch.setitem(CONVERTERS, ("", "Neg"), lambda x: x * -2.0)
    with pytest.raises(tunebook.TunebookError, match="is off by"):
        tunebook.compile(model(0.4))


def test_a_model_that_magnifies_rounding_raises_no_alarm(monkeypatch):
    """The library is off by as much as a few layers' roundings add up to."""
    monkeypatch.setitem(CONVERTERS, ("", "Neg"), lambda x: x * -1.000006)
    g = Builder()
    angle = g.Mul(g.Neg(g.input(1)), 2000.0)
    check = tunebook.compile(g.model(g.Concat(g.Sin(angle), g.Cos(angle), axis=0))).check
    assert check.status == "passed"
    assert 0.001 == check.widened_from < check.error < check.tolerance
    assert "widened from 0.001" in _verdict(check)


def test_the_reference_is_stopped_in_a_loop_without_end(tmp_path):
    g, body = Builder(), Builder(prefix="body_")
    body.input(dtype="int64")
    again, x = body.input(dtype="bool"), body.input(1)
    steps = body.graph(body.Identity(again), body.Neg(x))
    onnx.save(g.model(g.Loop("", g.constant(True), g.input(1), body=steps)), tmp_path / "m.onnx")
    with pytest.raises(tunebook.TunebookError, match="does not end within"):
        onnx_runtime(str(tmp_path / "m.onnx"), 1, timeout_s=0.1)(g.feeds())


def test_a_range_is_checked_at_its_ends():
    g = Builder()
    x = g.input("n", 4)
    model = g.model(g.Add(x, g.Slice(g.weights(16, 4), [0], g.Shape(x, end=1))))
    with pytest.raises(tunebook.TunebookError, match="the model itself cannot run at n=17"):
        tunebook.compile(model, dims={"n": (1, 17)})


def test_a_mismatch_is_told_before_the_search_which_has_a_time_limit(monkeypatch, caplog):
    monkeypatch.setitem(CONVERTERS, ("", "Neg"), lambda x: x)
    monkeypatch.setattr(first_difference, "SEARCH_S", 0)
    g = Builder()
    with pytest.raises(tunebook.TunebookError, match=r"between 'Abs0' \(Abs\) and 'Neg1'"):
        tunebook.compile(g.model(g.Neg(g.Abs(g.input(9)))))
    assert "does not match ONNX Runtime: output 't1_0' is off by" in caplog.text


def test_a_check_that_takes_too_long_is_stopped(tmp_path):
    os.mkfifo(stuck := tmp_path / "m.onnx")
    invoke("compile", "matmul:4x4x4", "-o", tmp_path / "m.so")
    check = run_worker(Job(str(tmp_path), str(tmp_path / "m.so"), str(stuck), timeout_s=1))
    assert check.status != "passed"
    assert "within" in check.reason


def test_a_fault_that_shows_only_among_other_nodes_is_not_put_down_to_rounding(monkeypatch):
    """As when a product that wraps is simplified with the remainder that follows it."""
    prepare = api._prepare

    def wrong_unless_taken_apart(source, *arguments):
        with monkeypatch.context() as patch:
            if len(getattr(source, "values", ())) < 2:
                patch.setitem(CONVERTERS, ("", "Mod"), lambda a, b: a)
            return prepare(source, *arguments)

    monkeypatch.setattr(api, "_prepare", wrong_unless_taken_apart)
    g = Builder()
    with pytest.raises(tunebook.TunebookError, match=r"differs in 9 of 9 values.*\(Mod\)"):
        tunebook.compile(g.model(g.Mod(g.Mul(g.input(9, dtype="int64"), 1000003), 10007)))
