"""Each kind of kernel is right at any of its points, is tuned, stored and served like the rest."""

import json
import random

import numpy as np
import onnx
import pytest
import tvm
import tvm_ffi
from kernel_support import BY_NAME, assert_gives_reference, attention, recurrent
from onnx_support import Builder, assert_agrees
from tvm_support import HOST, invoke, stock_database

import tunebook
from tunebook._compiler.prepared import prepare_all
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._ir.lowering import build_kernels
from tunebook._schedules.gpu.sequential import bind_sequential


def winograd(g):
    return g.Conv(g.input(1, 16, "n", 21), g.weights(48, 16, 3, 3, scale=0.1), pads=[1, 0, 1, 2])


def transpose(g):
    return g.Transpose(g.input(37, 3, "n", 11), perm=[1, 3, 2, 0])


GRAPHS = {build.__name__: build for build in (attention, winograd, recurrent, transpose)}


@pytest.fixture(autouse=True)
def winograd_in_one_kernel(monkeypatch):
    def answer(_, question):
        is_convolution = question.site.kind == "convolution"
        return "winograd 4 in one kernel" if is_convolution else question.default

    monkeypatch.setattr(GraphChoices, "__call__", answer)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", GRAPHS)
def test_any_point_agrees_with_onnx_runtime(name, seed, monkeypatch):
    rng, points = random.Random(seed), []

    def any_point(sketch):
        draws = ({knob: rng.choice(own) for knob, own in sketch.knobs.items()} for _ in range(999))
        points.append(next(filter(sketch.allowed, draws)))
        return points[-1:]

    monkeypatch.setattr(BY_NAME[name], "guesses", any_point)
    g, is_ranged = Builder(), seed == 2 and name != "transpose"
    sizes = {"dims": {"n": (2, 99)}, "at": [{"n": 2}, {"n": 75}]} if is_ranged else {}
    assert_agrees(g, GRAPHS[name](g), **sizes or {"dims": {"n": 53}})
    assert points


@pytest.mark.usefixtures("shared_forkserver")
@pytest.mark.parametrize("name", GRAPHS)
def test_its_records_serve_compile_and_another_size_and_are_right_in_stock_tvm(name, tmp_path):
    g, (path, db, library) = Builder(), (tmp_path / n for n in ("net.onnx", "db", "net.so"))
    onnx.save(g.model(GRAPHS[name](g)), path)
    only = "gru" if name == "recurrent" else f"*{name}*"

    def source(length):
        options = "--dim", f"n={length}", "--db", db, "--threads", 2, "--no-check"
        compiled = json.loads(invoke("compile", path, *options, "-o", library, "--json").stdout)
        return {row["source"] for row in compiled["kernels"] if row["name"] == kernel.name}

    settings = {"tuner": "droplet", "trials": 3, "threads": 2, "only": [only]}
    (kernel,) = tunebook.tune(path, db=db, dims={"n": 32}, **settings).kernels[:1]

    assert kernel.failed == 0 < kernel.trials
    assert (source(64), source(32)) == ({"borrowed"}, {"exact"})
    rows = json.loads(invoke("profile", library, "--repeat", 1, "--json").stdout)["kernels"]
    assert [row["source"] for row in rows if row["name"] == kernel.name] == ["exact"]
    record = stock_database(db).get_all_tuning_records()[0]
    schedule = tvm.s_tir.Schedule(record.workload.mod)
    record.trace.apply_to_schedule(schedule, remove_postproc=False)
    assert_gives_reference(tvm.tirx.build(schedule.mod, HOST), record.workload.mod)


def test_kernels_with_dependent_steps_get_threads_for_a_gpu():
    g = Builder()
    y, _ = recurrent(g, "LSTM", 4)
    outputs = g.CumSum(y, 0), g.TopK(y, [3], outputs=2)[1], g.RandomNormalLike(y)
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"})
    with pytest.warns(UserWarning, match="check was skipped"):
        compiled = tunebook.compile(g.model(outputs), dims={"n": 5}, target=target)
    assert {"lstm", "running", "ranking"} <= {kernel.name for kernel in compiled.signature.kernels}

    # With its threads as plain loops, the recurrent kernel runs here, and must be right.
    prepared = prepare_all([g.model(y)], target, None, True, {"n": 5})
    (plain,) = (kernel.mod for kernel in prepared.kernels if kernel.name == "lstm")
    launched, threads = bind_sequential(plain)["main"], []

    def backwards(loop):
        if loop.thread_binding is None:
            return loop
        threads.append(int(loop.extent))
        flipped = tvm.tirx.Var("flipped", "int64")
        body = tvm.tirx.SeqStmt(
            [tvm.tirx.Bind(loop.loop_var, loop.extent - 1 - flipped), loop.body]
        )
        return tvm.tirx.For(flipped, loop.min, loop.extent, tvm.tirx.ForKind.SERIAL, body)

    serial = launched.with_body(tvm_ffi.structural_map(launched.body, (tvm.tirx.For, backwards)))
    assert np.prod(threads[4:6]) >= 2 * 6 * 4 * 48  # one for each gate of each unit
    assert_gives_reference(build_kernels(tvm.IRModule({"main": serial}), HOST), plain)
