"""Files that releases have written, which every later release must open whole. Never edit them."""

import json
import lzma
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from onnx_support import Builder
from tvm_support import Net, invoke, notes, stock_database

import tunebook
from tunebook._compiler.prepared import prepare_all
from tunebook._dispatch.history import History
from tunebook._dispatch.lookup import Dispatch
from tunebook._records import choices
from tunebook._records.notes import TrialNotes, read_model_times
from tunebook._records.sources import find_sources
from tunebook._runtime import signature
from tunebook._schedules.backends import own_sketches
from tunebook._schedules.decode import Decoder
from tunebook._tvm import targets

pytestmark = pytest.mark.usefixtures("shared_forkserver")

KERNELS, TARGET = ["matmul:32x48x64", "softmax:16x64"], "llvm -num-cores=2"
STORED = Path(__file__).parent / "stored"
RELEASES = sorted(db.parent for db in STORED.glob("*/db"))


def unpacked(name, tmp_path):
    """Return a copy of a stored folder, with its files decompressed."""
    folder = shutil.copytree(STORED / name, tmp_path / "stored")
    for packed in list(folder.rglob("*.xz")):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
        packed.unlink()
    return folder


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return unpacked(request.param.name, tmp_path)


def test_every_record_keeps_its_notes_and_its_decisions(stored):
    history, target, count = History(stored / "db"), targets.resolve(TARGET), 0
    for key in history.database.keys():  # noqa: SIM118 (it is no dict)
        for number, line in history.database.workloads(key):
            decoder = Decoder(history.module(line), target)
            for trial in history.database.trials(number):
                sketch, point = decoder.decode(trial.trace)
                assert sketch.name == trial.notes.sketch
                assert json.loads(json.dumps(point)) == trial.notes.point
                count += 1
    assert count == len(notes(stored / "db")) == len(stock_database(stored / "db")) == 20


def test_records_serve_their_own_shape_and_others_and_tuning_goes_on(stored):
    def source(kernel):
        options = "--db", stored / "db", "--target", TARGET, "-o", stored / "kernel.so", "--json"
        return json.loads(invoke("compile", kernel, *options).stdout)["kernels"][0]["source"]

    assert [*map(source, KERNELS), source("matmul:64x48x64")] == ["exact", "exact", "borrowed"]
    options = {"tuner": "round", "rank_model": stored / "rank.json", "target": TARGET}
    result = tunebook.tune(KERNELS, db=stored / "db", trials=22, **options)
    assert (result.new_trials, result.warnings) == (2, ())


def test_notes_of_version_2_give_the_winner_and_the_models_times():
    folder = STORED / "notes-2/database"
    history, (times,) = History(folder), read_model_times(find_sources([folder]))
    (kernel,) = times.kernels
    ((_, line),) = history.database.workloads(kernel.workload)
    winner = next(history.exact(history.module(line), targets.resolve(TARGET))).trial

    assert (times.name, times.runs, kernel.calls) == ("net", 7, 4)
    assert (winner.has_won, winner.notes.timing) == (True, "cold")
    assert len(notes(folder)) == len(stock_database(folder)) == 4


def unpacked_library(folder, tmp_path):
    packed = (STORED / folder / "x86-64-linux.so.xz").read_bytes()
    if (os.uname().sysname, os.uname().machine) != ("Linux", "x86_64"):
        pytest.skip("the library is for another system")
    (tmp_path / "net.so").write_bytes(lzma.decompress(packed))
    return tmp_path / "net.so"


@pytest.mark.parametrize(
    "folder", [*(f"signature-{n}" for n in range(1, signature.VERSION + 1)), "checksum-1"]
)
def test_a_library_of_each_format_loads_and_runs(folder, tmp_path):
    """Each takes rows of [[1, 2], [3, 4], [5, 6]], and adds x to them."""
    unpacked_library(folder, tmp_path)
    outputs = tunebook.load(tmp_path / "net.so")(x=np.ones((2, 2), "float32"), ids=np.array([2, 0]))
    found = {name: array.tolist() for name, array in outputs.items()}
    assert found == {"rows": [[5, 6], [1, 2]], "total": [[6, 7], [2, 3]]}
    assert "input   ids    int64" in invoke("info", tmp_path / "net.so").stdout


@pytest.mark.parametrize("folder", ["signature-2", "checksum-1"])
def test_damage_to_a_stored_library_is_found(folder, tmp_path):
    """A library from before checksums shows only the damage that reaches its tables."""
    whole = unpacked_library(folder, tmp_path).read_bytes()
    damaged = [whole[:-100] + bytes(100), whole.replace(b"\n", b"\r\n")]
    if folder == "checksum-1":
        damaged.append(whole.replace(np.float32([5, 6]).tobytes(), bytes(8)))
    for content in damaged:
        (tmp_path / "net.so").write_bytes(content)
        with pytest.raises(tunebook.TunebookError, match="damaged"):
            tunebook.load(tmp_path / "net.so")


@pytest.mark.parametrize("version", range(1, choices.VERSION + 1))
def test_choices_of_each_version_are_repeated(version, tmp_path):
    """Each has a 3x3 convolution take Winograd's tile of 2, where the rule has it direct."""
    db, net = shutil.copytree(STORED / f"choices-{version}", tmp_path / "db"), Net(x=[1, 16, 4, 4])
    model = net.model(net.op("Conv", "x", net.weights(16, 16, 3, 3), pads=[1] * 4))
    with_choices, without = (tunebook.prepare(model, TARGET, db=path) for path in (db, None))
    assert "winograd" in str(with_choices.get_global_vars())
    assert "winograd" not in str(without.get_global_vars())


def tuned_net():
    """The model of ``stored/0.2``. Its layers bring every kind of choice that the release made."""
    g = Builder()
    x = g.Conv(g.input(1, 3, 24, 24), g.weights(16, 3, 1, 1))
    x = g.Relu(g.Conv(g.Concat(x, g.Tanh(x), axis=1), g.weights(16, 32, 1, 1)))
    x = g.Conv(x, g.weights(16, 16, 3, 3, scale=0.1), pads=[1] * 4)
    halves = g.random((64, 64), "float16").astype("float32") / 8
    x = g.MatMul(g.Reshape(x, [2, 72, 64]), halves)
    x = g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))), x)
    ids = g.input(4, 32, dtype="uint8")
    return g, [x, g.MatMulInteger(ids, g.weights(32, 16, dtype="int8"))]


def test_a_model_that_release_0_2_tuned_keeps_its_records_and_its_choices(tmp_path):
    """Which options won was made up. Two of them have since become knobs of a kernel."""
    db, (g, outputs) = unpacked("0.2/database", tmp_path), tuned_net()
    dispatch, target = Dispatch(db, (), True), targets.resolve(f"{TARGET} -mcpu=haswell")

    prepared = prepare_all([g.model(outputs)], target, None, True, None, dispatch.choices(target))

    kernels = {kernel.name: kernel.mod for kernel in prepared.kernels}
    attention, winograd = (
        own_sketches(kernels.pop(name), target)[0].guesses()[0]
        for name in ("attention", "conv2d_winograd_whole")
    )
    assert (attention["vectors"], winograd["rows"] * winograd["tiles"]) == (1, 30)
    assert len(kernels) == 7
    assert all(dispatch.answer(mod, target).trial for mod in kernels.values())


# The model of ``stored/0.3`` multiplies its input by these weights, and was allowed 1% of error.
WEIGHTS = (np.add.outer(3 * np.arange(256), 5 * np.arange(256)) % 17 - 8) / 8
HASWELL = f"{TARGET} -mcpu=haswell"
needs_avx2 = pytest.mark.skipif(
    "avx2" not in targets.features(targets.resolve()), reason="needs AVX2"
)


def error_of(model, rows):
    x = np.random.default_rng(0).standard_normal((rows, 256), "float32")
    return np.linalg.norm(model(x=x)["y"] - x @ WEIGHTS) / np.linalg.norm(x @ WEIGHTS)


@needs_avx2
def test_a_library_of_release_0_3_keeps_its_levels_its_precision_and_its_work(tmp_path):
    """It is for the target x86-64, and takes 1 to 64 rows."""
    model = tunebook.load(path := unpacked_library("0.3", tmp_path))
    assert max(error_of(model, rows) for rows in (1, 7, 64)) < 1e-3

    found = json.loads(invoke("info", path, "--json").stdout)
    assert found["targets"] == ["avx512-vnni", "avx512", "avx2-vnni", "avx2"]
    assert (found["precision"]["max_error"], found["precision"]["shares"]) == (0.01, {"int16": 1.0})
    assert 0 < found["precision"]["error"] < 1e-3
    np.savez(tmp_path / "x.npz", x=np.ones((8, 256), "float32"))
    options = "--inputs", tmp_path / "x.npz", "--repeat", 1, "--json"
    kernels = json.loads(invoke("profile", path, *options).stdout)["kernels"]
    (matmul,) = (kernel for kernel in kernels if kernel["format"] == "int16")
    assert matmul["limit_s"] > 0
    assert 1e9 * matmul["gflop_per_s"] * matmul["time_s"] == pytest.approx(2 * 8 * WEIGHTS.size)


@pytest.mark.parametrize(("name", "count"), [("plan", 3), ("space", 4)])
def test_a_database_of_release_0_3_loses_no_record_and_no_field(name, count, tmp_path):
    db = unpacked(f"0.3/{name}", tmp_path)
    assert len(stock_database(db)) == len(notes(db)) == count
    for fields in notes(db):
        assert TrialNotes.from_json(fields).to_json() == fields


@needs_avx2
def test_a_model_that_release_0_3_tuned_keeps_its_plan_and_its_records(tmp_path):
    """The times that the plan went by were made up."""
    folder = unpacked("0.3", tmp_path)
    db, lines = folder / "plan", (folder / "plan/tunebook_choices.jsonl").read_bytes().splitlines()
    raced, plan = choices.read(db / "tunebook_choices.jsonl")
    assert [json.loads(each.line()) for each in (raced, plan)] == list(map(json.loads, lines))
    (times,) = read_model_times(find_sources([db]))
    assert [kernel.name for kernel in times.kernels] == ["int16_matmul", "round"]

    options = {"db": db, "target": HASWELL, "max_error": 0.01, "check": False}
    model = tunebook.compile(folder / "net.onnx", **options)

    assert (model.precision.error, model.precision.shares) == (plan.error, {"int16": 1.0})
    assert [kernel.source for kernel in model.signature.kernels] == ["exact", "exact"]
    assert error_of(model, 48) < 1e-3


def test_records_of_a_users_space_keep_their_knobs_and_need_no_template(tmp_path):
    """The template declares the knob ``lanes`` only where ``vectors`` is true."""
    db = unpacked("0.3/space", tmp_path)
    tunebook.export(db, output=tmp_path / "all.jsonl")
    rows = list(map(json.loads, (tmp_path / "all.jsonl").read_text().splitlines()))
    assert [row["knobs"] for row in rows] == [
        {"tile_y": [1, 16], "vectors": False},
        {"tile_y": [1, 16], "vectors": True, "lanes": 8},
        {"tile_y": [16, 1], "vectors": False},
        {"tile_y": [8, 2], "vectors": True, "lanes": 8},
    ]
    assert {row["tuner"] for row in rows} == {"random"}
    (best,) = json.loads(invoke("best", db, "--json").stdout)
    assert best["knobs"] == rows[-1]["knobs"]

    compiled = tunebook.compile("matmul:16x16x16", db=db, target=TARGET)
    assert compiled.signature.kernels[0].source == "exact"
    a, b = np.random.default_rng(0).random((2, 16, 16), "float32")
    compiled(a, b, out=(c := np.empty_like(a)))
    np.testing.assert_allclose(c, a @ b, rtol=1e-5)
