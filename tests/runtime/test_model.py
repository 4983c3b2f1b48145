"""A loaded model, called as a service would call it."""

import gc
import hashlib
import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st
from tvm import relax, te, tirx
from tvm_support import Net, invoke, onnx_outputs, run_executable

import tunebook
from tunebook import TunebookError, _core
from tunebook._runtime.threads import usable_cores

ROWS, WIDTH = 32, 256


def feeds(seed):
    rng = np.random.default_rng(seed)
    return {"ids": rng.integers(0, 11, ROWS), "x/0": rng.random((ROWS, WIDTH), "float32")}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder of a model whose kernels are large enough to run in parallel, and the model."""
    folder = tmp_path_factory.mktemp("model")
    net = Net(**{"ids": [ROWS], "x/0": [ROWS, WIDTH]})
    total = net.op("Add", net.op("Gather", net.weights(11, WIDTH), "ids"), "x/0", name="z sum")
    net.op("MatMul", total, net.weights(WIDTH, WIDTH), name="a product")
    onnx.save(net.model("z sum", "a product"), folder / "net.onnx")
    compiled = tunebook.compile(folder / "net.onnx", threads=2, check=False)
    compiled.export_library(str(folder / "net.so"))
    return folder, compiled


@pytest.fixture(scope="module")
def library(built):
    return built[0] / "net.so"


@pytest.fixture(scope="module")
def model(library):
    return tunebook.load(library, threads=2)


@pytest.fixture(scope="module")
def cases(built):
    """Inputs, and what ONNX Runtime makes of them."""
    return [(feeds(n), onnx_outputs(built[0] / "net.onnx", feeds(n))) for n in range(4)]


def assert_right(outputs, expected):
    assert list(outputs) == ["z sum", "a product"]
    for found, wanted in zip(outputs.values(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_inputs_go_in_order_by_name_as_a_dict_or_through_dlpack(built, model, cases):
    inputs, expected = cases[0]
    ids, x = inputs.values()
    for callee in (model, built[1]):
        described = [(t.name, t.shape, t.dtype) for t in (*callee.inputs, callee.outputs[1])]
        assert described == [
            ("ids", (ROWS,), "int64"),
            ("x/0", (ROWS, WIDTH), "float32"),
            ("a product", (ROWS, WIDTH), "float32"),
        ]
        assert_right(callee(ids, x), expected)
        assert_right(callee(ids, **{"x/0": x}), expected)
        assert_right(callee({"x/0": x}, ids=ids), expected)
        assert_right(callee(tvm.runtime.tensor(ids), tvm.runtime.tensor(x)), expected)
    np.testing.assert_allclose(run_executable(built[1], ids, x)[1], expected[1], atol=1e-4)


def test_outputs_outlive_later_calls_and_the_model(library, cases):
    model = tunebook.load(library)
    kept = [model(inputs) for inputs, _ in cases]
    del model
    gc.collect()
    for outputs, (_, expected) in zip(kept, cases, strict=True):
        assert_right(outputs, expected)


def test_an_output_never_shares_memory_with_an_input_a_weight_or_another_output():
    x, builder = relax.Var("x", relax.TensorType((64,), "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        twice = builder.emit(relax.op.add(x, x))
        weight = relax.const(np.ones(64, "float32"))
        builder.emit_func_output([x, weight, twice, relax.op.reshape(twice, (8, 8))])
    model = tunebook.compile(builder.get())
    aligned = np.from_dlpack(tvm.runtime.tensor(np.ones(64, "float32")))
    for _ in range(2):
        for array, value in zip(model(aligned).values(), (1, 1, 2, 2), strict=True):
            assert (array == value).all()
            array.fill(-1)


@given(offset=st.integers(0, 64), step=st.sampled_from([1, 2, -1]), is_writable=st.booleans())
def test_any_alignment_and_stride_gives_the_same(model, cases, offset, step, is_writable):
    inputs, expected = cases[0]
    memory = np.empty(offset + 8 * ROWS * WIDTH, "uint8")[offset:].view("float32")
    x = memory[::step][: ROWS * WIDTH].reshape(ROWS, WIDTH)
    x[:] = inputs["x/0"]
    x.flags.writeable = is_writable
    assert_right(model(inputs["ids"], x), expected)


def test_a_kernel_gets_an_aligned_input_as_it_is_and_runs_without_the_gil():
    def write(inputs, outputs):
        address = tirx.call_extern("uint64", "labs", inputs[0].access_ptr("r"))  # as a number
        has_gil = tirx.call_extern("int32", "PyGILState_Check").astype("uint64")
        facts = enumerate([address, has_gil])
        return tirx.SeqStmt([tirx.BufferStore(outputs[0], fact, [at]) for at, fact in facts])

    def probe(x):
        return te.extern((2,), [x], write, dtype="uint64")

    x, builder = relax.Var("x", relax.TensorType((16,), "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit_te(probe, x))
    model = tunebook.compile(builder.get())
    aligned = np.from_dlpack(tvm.runtime.tensor(np.ones(16, "float32")))
    assert model(aligned)["output_0"].tolist() == [aligned.ctypes.data, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.zeros(5, "int64")}, r"'ids' must have shape \[32\], not \[5\]"),
        ({"ids": np.zeros((ROWS, 1), "int64")}, r"must have shape \[32\], not \[32, 1\]"),
        ({"ids": np.zeros(ROWS, "int32")}, "'ids' must be int64, not int32"),
        ({"ids": np.zeros(ROWS, ">i8")}, "'ids' must be int64, not >i8"),
        ({"ids": [0] * ROWS}, "'ids' must be a NumPy array or have DLPack, not list"),
        ({"mask": np.zeros(1)}, "there is no input 'mask'; the model takes ids, x/0"),
    ],
)
def test_a_wrong_input_is_named(model, change, message):
    with pytest.raises(TunebookError, match=message):
        model(feeds(0) | change)


def test_too_few_or_too_many_inputs_are_refused(model):
    ids, x = feeds(0).values()
    for ordered, named, message in [
        ([ids], {}, "'x/0' is missing"),
        ([ids], {"ids": ids}, "'ids' was given twice"),
        ([ids, x, x], {}, "3 inputs were given"),
    ]:
        with pytest.raises(TunebookError, match=message):
            model(*ordered, **named)


def test_four_threads_get_their_own_answers_and_memory_stays_level(library, cases):
    model = tunebook.load(library, threads=2)
    model(cases[0][0])
    one_call = model._executable.held_bytes()

    def serve(case):
        first = model(case[0])
        assert_right(first, case[1])
        for _ in range(200):
            assert np.array_equal(model(case[0])["a product"], first["a product"])

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(serve, cases))
    # Four machines at most, each with its last outputs and twice a call's peak to spare.
    assert 0 < model._executable.held_bytes() <= 4 * 3 * one_call


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_calls_can_call(model, cases):
    (inputs, expected), children = cases[0], []

    def keep_calling():
        while len(children) < 3:
            model(inputs)

    with ThreadPoolExecutor(1) as caller:
        calling = caller.submit(keep_calling)
        for _ in range(3):
            child = multiprocessing.get_context("fork").Process(
                target=lambda: assert_right(model(inputs), expected), daemon=True
            )
            child.start()
            children.append(child)
        calling.result()
    for child in children:
        child.join(60)
        assert child.exitcode == 0


SERVICE = """
import json, os, sys, time
import numpy as np, psutil, tunebook

def call(**options):
    model = tunebook.load(sys.argv[1], **options)
    before = psutil.Process().num_threads()
    model(*(np.zeros(t.shape, t.dtype) for t in model.inputs))
    return psutil.Process().num_threads() - before

cores = os.sched_getaffinity(0)
os.sched_setaffinity(0, {max(cores)})
added = [call(threads=2)]
os.sched_setaffinity(0, cores)
added += [call(threads=1), call(threads=2), call(threads=2)]
is_pinned = any(os.sched_getaffinity(t.id) != cores for t in psutil.Process().threads())
others = [psutil.Process(t.id) for t in psutil.Process().threads() if t.id != os.getpid()]
while any(thread.status() != psutil.STATUS_SLEEPING for thread in others):
    time.sleep(0.01)
print(json.dumps([added, is_pinned, [m for m in sys.modules if m.startswith("tvm")]]))
"""


@pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="needs a mask of two")
def test_a_service_has_one_unpinned_pool_that_sleeps_and_does_not_import_tvm(library):
    command = [sys.executable, "-c", SERVICE, library]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    printed = subprocess.check_output(command, env=env, timeout=120)  # if the pool never sleeps
    added, is_pinned, imported = json.loads(printed)
    assert added == [0, 0, 1, 0]
    assert (is_pinned, imported) == (False, [])


def test_a_file_that_is_cut_short_or_not_ours_is_refused(library, tmp_path):
    whole = library.read_bytes()
    for content, message in [
        (b"", "not a shared library"),
        (b"<html>" * 100, "not a shared library"),
        (whole[:40], "cut short"),
        (whole[: len(whole) // 2], "cut short"),
        (whole[:-1], "cut short"),
        (whole[:18] + b"\xf3\0" + whole[20:], "for RISC-V processors"),
    ]:
        (tmp_path / "bad.so").write_bytes(content)
        with pytest.raises(TunebookError, match=message):
            tunebook.load(tmp_path / "bad.so")
    with pytest.raises(TunebookError, match="not a compiled model"):
        tunebook.load(_core.__file__)
    with pytest.raises(TunebookError, match="cannot read"):
        tunebook.load(tmp_path / "absent.so")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the target is an x86 processor")
def test_a_library_for_other_instructions_is_described_but_not_loaded(tmp_path):
    target = "llvm -mcpu=bdver2"  # no later processor has its TBM
    invoke("compile", "softmax:2x2", "--target", target, "-o", tmp_path / "other.so")
    assert target in invoke("info", tmp_path / "other.so").stdout
    with pytest.raises(TunebookError, match=r"uses .*tbm.*, which this machine lacks"):
        tunebook.load(tmp_path / "other.so")


def test_a_replaced_file_is_loaded_anew_and_an_archive_still_runs(tmp_path):
    models = []
    for size in (2, 3):
        invoke("compile", f"softmax:1x{size}", "-o", tmp_path / "net.so")
        models.append(tunebook.load(tmp_path / "net.so"))
    for model, size in zip(models, (2, 3), strict=True):
        (result,) = model(np.zeros((1, size), "float32")).values()
        np.testing.assert_allclose(result, 1 / size, rtol=1e-5)
    invoke("compile", "softmax:1x2", "-o", tmp_path / "net.tar")
    assert "of 2 runs" in invoke("run", tmp_path / "net.tar", "--repeat", 2).stdout


def test_info_says_what_a_library_takes_and_came_from(library):
    facts = json.loads(invoke("info", library, "--json").stdout)
    digest = hashlib.sha256(library.with_suffix(".onnx").read_bytes()).hexdigest()
    assert facts["inputs"][0] == {"name": "ids", "shape": [ROWS], "dtype": "int64"}
    assert [output["name"] for output in facts["outputs"]] == ["z sum", "a product"]
    assert (facts["model_sha256"], facts["target"]["kind"]) == (digest, "llvm")
    assert (facts["tunebook"], facts["tvm"]) == (tunebook.__version__, tvm.__version__)
    assert "output  a product  float32  [32, 256]" in invoke("info", library).stdout


def test_a_profile_accounts_for_every_kernel(library):
    done = json.loads(invoke("profile", library, "--repeat", 5, "--json").stdout)
    listed = json.loads(invoke("tasks", library.with_suffix(".onnx"), "--json").stdout)["kernels"]
    rows = {kernel["name"]: kernel for kernel in done["kernels"]}
    assert {name: row["calls"] for name, row in rows.items()} == {
        kernel["name"]: kernel["weight"] for kernel in listed
    }
    spent_s = sum(row["time_s"] for row in rows.values()) + done["overhead_s"]
    assert spent_s == pytest.approx(done["total_s"])
    product = rows[max(listed, key=lambda kernel: kernel["flops"])["name"]]
    flops = product["gflop_per_s"] * 1e9 * product["time_s"]
    assert flops == pytest.approx(2 * ROWS * WIDTH**2, rel=0.05)
    assert product["source"] == "default"
    assert product["name"] in invoke("profile", library, "--repeat", 1).stdout
