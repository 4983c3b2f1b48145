"""Plans of number formats, from the commands down to real libraries."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_support import Builder, session
from tvm_support import invoke

import tunebook
from tunebook._compiler.prepared import prepare_all
from tunebook._kernels.layers import FLOAT32, INT8, INT16
from tunebook._precision import planner, speeds
from tunebook._precision.plan import layers_of
from tunebook._records import choices
from tunebook._tvm import targets

pytestmark = [
    pytest.mark.usefixtures("shared_forkserver"),
    pytest.mark.skipif("avx2" not in targets.features(targets.resolve()), reason="needs AVX2"),
]

ROWS, WIDTH = 48, 256


@pytest.fixture(autouse=True)
def steady_times(monkeypatch):
    """Formats are really raced, but each narrower one is then taken to be faster."""
    real = speeds.Speeds.by_layer
    times = {FLOAT32: 4e-5, INT16: 2e-5, INT8: 1e-5}
    monkeypatch.setattr(speeds.Speeds, "by_layer", lambda self: dict.fromkeys(real(self), times))
    monkeypatch.setattr(planner, "_QUICK_BUILD_S", 0)


def network(rows=ROWS):
    """Three layers of one shape. The second's input has a loud channel that its weights ignore."""
    g = Builder()
    first, second, third = (g.random((WIDTH, WIDTH)) / 8 for _ in range(3))
    loud = np.zeros(WIDTH, "float32")
    loud[0], second[0] = 60, 0
    x = g.Add(g.Relu(g.MatMul(g.input(rows, WIDTH, name="x"), first)), loud)
    return g, g.model(g.MatMul(g.Relu(g.MatMul(x, second)), third))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g, model = network()
    onnx.save(model, "net.onnx")
    Path("samples").mkdir()
    for number in range(16):
        np.savez(f"samples/{number}.npz", **g.feeds())
    return g, model


def true_error(library, g, model, **sizes):
    feeds = g.feeds(**sizes)
    (got,), (wanted,) = library(feeds).values(), session(model).run(None, feeds)
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def printed(*arguments, **options):
    return json.loads(invoke(*arguments, "--json", **options).stdout)


def test_with_no_samples_layers_take_16_bits_and_every_command_says_so(files):
    said = invoke("compile", "net.onnx", "--max-error", "1%", "-o", "net.so").stdout
    described, checked = printed("info", "net.so"), printed("check", "net.onnx", "net.so")

    assert "Arithmetic: 100% int16." in said
    assert "against ONNX Runtime on made-up inputs, where 1% is allowed" in said
    error = true_error(tunebook.load("net.so"), *files)
    assert error / 2 < described["precision"]["error"] < 2 * error < 0.01
    assert (checked["ok"], checked["tolerance"]) == (True, 0.01)
    for kernels in (described["kernels"], printed("profile", "net.so", "--repeat", 1)["kernels"]):
        assert INT16 in {kernel["format"] for kernel in kernels}

    weights = (model := files[1]).graph.initializer[-1]
    scaled = onnx.numpy_helper.to_array(weights) * np.float32(1.02)
    weights.CopyFrom(onnx.numpy_helper.from_array(scaled, weights.name))
    onnx.save(model, "other.onnx")
    said = invoke("check", "other.onnx", "net.so", "--inputs", "samples", status=1).stdout
    assert "is off by 2%, where 1% is allowed" in said


def test_tune_widens_the_harmful_layer_and_the_plan_is_carried_repeated_and_shown(files):
    options = "--max-error", "4%"
    tuned = printed(
        "tune", "net.onnx", *options, "--inputs", "samples", "--db", "db", "--trials", 1
    )
    invoke("merge", "db", "-o", "merged")
    compiled = printed("compile", "net.onnx", *options, "--db", "merged", "-o", "net.so")

    found = tuned["precision"]
    assert found["shares"] == pytest.approx({INT16: 1 / 3, INT8: 2 / 3})
    assert found["samples"] == 12
    assert compiled["precision"] | {"note": ""} == found | {"note": ""}
    assert "exact" in {kernel["source"] for kernel in compiled["kernels"]}
    assert true_error(tunebook.load("net.so"), *files) == pytest.approx(found["error"], rel=0.2)

    invoke("report", "merged", "-o", "report.html")
    wide = Path("report.html").read_text().partition("had to stay wide")[2].partition("</table>")[0]
    assert ("MatMul3" in wide, "MatMul0" in wide) == (True, False)

    plain = printed("compile", "net.onnx", "--db", "db", "--no-check", "-o", "net.so")
    assert plain["precision"] is None
    assert ["tuned with --max-error 4%" in warning for warning in plain["warnings"]] == [True]


def test_a_tight_budget_keeps_the_harmful_layer_in_float32_over_a_range():
    g, model = network("rows")
    samples = [g.feeds(rows=rows) for rows in (40, 90)]
    compiled = tunebook.compile(model, dims={"rows": (1, 128)}, max_error=1e-3, inputs=samples)

    assert compiled.precision.shares == pytest.approx({FLOAT32: 1 / 3, INT16: 2 / 3})
    assert "too few samples (2 distinct)" in compiled.precision.note
    assert 1e-5 < true_error(compiled, g, model, rows=7) < 1e-3


def test_a_budget_that_nothing_meets_gives_float32():
    g, model = network()
    with pytest.warns(UserWarning, match="keeps float32: nothing narrower"):
        compiled = tunebook.compile(model, max_error="0.001%")
    assert compiled.precision.shares == {FLOAT32: 1}
    assert true_error(compiled, g, model) < 1e-5


def test_no_error_is_claimed_for_a_target_that_does_not_run_here():
    target = "llvm -mtriple=x86_64-pc-windows-msvc -mcpu=haswell"
    with pytest.warns(UserWarning, match="cannot be measured"):
        compiled = tunebook.compile(network()[1], max_error=0.01, target=target, check=False)
    assert (compiled.precision.error, compiled.precision.is_narrow) == (None, False)


def test_bad_samples_are_named(files):
    def refusal(*options, status=1):
        return invoke("compile", "net.onnx", "-o", "net.so", *options, status=status).stderr

    options = "--max-error", "5%", "--inputs"
    Path("empty").mkdir()
    assert "Did you mean 5%?" in refusal("--max-error", "5", status=2)
    assert "holds no .npz files" in refusal(*options, "empty")
    np.savez("samples/3.npz", y=np.ones(3))
    assert "3.npz: the model takes x; the file has y" in refusal(*options, "samples")
    np.savez("samples/3.npz", x=np.ones((2, WIDTH), "float32"))
    assert "3.npz: input 'x'" in refusal(*options, "samples")
    assert not Path("net.so").exists()
    for inputs, message in ([], "is empty"), ([np.ones(3)], r"inputs\[0\] must be a dict"):
        with pytest.raises(tunebook.TunebookError, match=message):
            tunebook.compile("net.onnx", max_error=0.05, inputs=inputs)


def test_a_stored_plan_of_version_2_is_repeated(tmp_path):
    db = shutil.copytree(Path(__file__).parents[1] / "release/stored/choices-2", tmp_path / "db")
    onnx.save(network()[1], path := tmp_path / "net.onnx")
    options = {"db": db, "target": "llvm -mcpu=haswell -num-cores=2", "check": False}
    with pytest.warns(UserWarning, match="holds no records"):
        compiled = tunebook.compile(path, max_error=0.04, **options)
    stored = choices.read(db / "tunebook_choices.jsonl")[-1]
    assert compiled.precision.error == stored.error
    assert {INT8, INT16} <= {kernel.format for kernel in compiled.signature.kernels}


def test_a_length_that_is_made_up_does_not_mask_the_error_of_later_positions():
    g, loud = Builder(), np.zeros((1, ROWS, WIDTH), "float32")
    loud[:, 8:, 0], weights = 3e4, g.random((WIDTH, WIDTH))
    weights[0] = 0
    y = g.MatMul(g.Add(g.input(1, ROWS, WIDTH), loud), weights)
    length = g.input(1, dtype="int64", values=[ROWS], name="input_lengths")
    is_inside = g.Less(np.arange(ROWS).reshape(1, ROWS, 1), length)
    model = g.model(g.Where(is_inside, y, 0.0))
    with pytest.warns(UserWarning, match="keeps float32"):
        library = tunebook.compile(model, max_error=0.01)
    assert true_error(library, g, model) < 0.01


def test_a_layer_that_acts_through_a_choice_stays_wide_in_a_plan_that_is_short_of_room():
    g, loud = Builder(), np.zeros(WIDTH, "float32")
    x, weights = g.input(ROWS, WIDTH), [g.random((WIDTH, WIDTH)) for _ in range(3)]
    loud[0], weights[1][0] = 3e4, 0
    gate = g.Sign(g.Add(g.ReduceMean(g.MatMul(g.Relu(x), weights[0])), 1e3))
    y = g.Add(g.MatMul(g.Add(x, loud), weights[1]), g.MatMul(g.Tanh(x), weights[2]))
    library = tunebook.compile(g.model(g.Mul(y, gate)), max_error=0.01)
    assert library.precision.shares[INT16] == pytest.approx(1 / 3)


@pytest.mark.parametrize("keys", ["n", "m"])
def test_only_a_model_that_attends_to_a_past_is_planned_for_steps(keys):
    g = Builder()
    scores = g.MatMul(g.input(2, "n", 64), g.Transpose(g.input(2, keys, 64), perm=[0, 2, 1]))
    y = g.MatMul(g.MatMul(g.Softmax(scores), g.input(2, keys, 64)), g.weights(64, 64))
    dims = dict.fromkeys(("n", keys), (1, 512))
    prepared = prepare_all([g.model(y)], targets.resolve(), None, True, dims, keeps_questions=True)
    assert layers_of(prepared)[-1].question.takes_steps == (keys == "m")


def test_a_decoder_gets_weights_of_8_bits_in_blocks(monkeypatch):
    monkeypatch.undo()
    g = Builder()
    scores = g.MatMul(g.input(2, "n", 500), g.Transpose(g.input(2, "m", 500), perm=[0, 2, 1]))
    model = g.model(g.MatMul(g.MatMul(g.Softmax(scores), g.input(2, "m", 500)), g.weights(500, 90)))
    samples = [g.feeds(n=n, m=9) for n in range(1, 17)]
    dims = {"n": (1, 64), "m": (1, 64)}
    compiled = tunebook.compile(model, dims=dims, max_error=0.03, inputs=samples)
    assert compiled.precision.shares[INT8] > 0
    assert "int8 blocks" in {kernel.format for kernel in compiled.signature.kernels}
    assert 1e-4 < true_error(compiled, g, model, n=1, m=30) < 1e-2
