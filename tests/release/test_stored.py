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
from tunebook._records.notes import read_model_times
from tunebook._records.sources import find_sources
from tunebook._runtime import signature
from tunebook._schedules.backends import own_sketches
from tunebook._schedules.decode import Decoder
from tunebook._tvm import targets

pytestmark = pytest.mark.usefixtures("shared_forkserver")

KERNELS, TARGET = ["matmul:32x48x64", "softmax:16x64"], "llvm -num-cores=2"
STORED = Path(__file__).parent / "stored"
RELEASES = sorted(db.parent for db in STORED.glob("*/db"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path / "stored")
    (folder / "rank.json").write_bytes(lzma.decompress((folder / "rank.json.xz").read_bytes()))
    return folder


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
    db, (g, outputs) = shutil.copytree(STORED / "0.2/database", tmp_path / "db"), tuned_net()
    packed = db / "database_workload.json.xz"
    packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    packed.unlink()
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
