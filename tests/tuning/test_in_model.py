"""Timing as a model feels it: cold weights, the model's own verdict, and times of two kinds."""

import json
import math
import shutil
from concurrent.futures import Future
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tvm_ffi
from tvm_support import HOST, Net, done, invoke, notes, records, stock_database, tune_with

import tunebook
from tunebook._compiler.prepared import prepare_all
from tunebook._dispatch.history import History
from tunebook._measure.footprint import Footprint, footprints
from tunebook._measure.jobs import Failure, InModel, Outcome
from tunebook._measure.measurer import Measurer
from tunebook._measure.worker.cold import Arena
from tunebook._records.notes import read_model_times
from tunebook._records.sources import find_sources
from tunebook._runtime.limits import Rates
from tunebook._tuning.graph_search import GraphSearch

pytestmark = pytest.mark.usefixtures("shared_forkserver")

LAYERS, WIDTH = 4, 512


@pytest.fixture(scope="module")
def model():
    """One kernel, which is called with four megabytes of weights in all."""
    net, x = Net(x=[4, WIDTH]), "x"
    for _ in range(LAYERS):
        x = net.op("MatMul", x, net.weights(WIDTH, WIDTH, low=-0.05, high=0.05))
    return net.model(x)


@pytest.fixture(scope="module")
def kernel(model):
    (found,) = prepare_all([model], HOST, None, True).kernels
    return found


def scripted(unit_s=1e-3, race=(1, 0.5), comparison=(1, 0.5)):
    """Return a measurer for which each library is faster alone than the one before.

    In the race and the comparison, the default and then any other take the given times.
    """

    class Scripted(Measurer):
        default = None

        def build(self, job, deadline):
            self.default = self.default or job.library
            return super().build(job, deadline)

        def race(self, job, deadline):
            return done([[unit_s / (1 + int(Path(path).stem))] * 5 for path in job.entrants])

        def prepare_model(self, job, deadline):
            return done(None)

        def race_in_model(self, job, expected_run_s):
            ((name, paths),) = job.libraries.items()
            times = comparison if job.times_whole else race
            drift = [1 + turn % 3 / 4 for turn in range(job.samples)]
            own = [[unit_s * times[path != self.default] * d for d in drift] for path in paths]
            whole = [[LAYERS * s for s in samples] for samples in own] if job.times_whole else []
            return Outcome(InModel({name: own}, {}, {name: LAYERS}, whole, unit_s, None))

    return Scripted


def with_whole_runs(ratios):
    """Return a measurer whose winner holds, while whole runs take these shares of the time."""

    class Noisy(scripted()):
        def race_in_model(self, job, expected_run_s):
            outcome = super().race_in_model(job, expected_run_s)
            if whole := outcome.value.whole:
                whole[1] = [s * ratio for s, ratio in zip(whole[0], ratios, strict=True)]
            return outcome

    return Noisy


def picked(db, kernel):
    """Return the record that compiling takes, having checked that stock TVM takes it too."""
    exact = next(History(db).exact(kernel.mod, HOST))
    theirs = stock_database(db).query_ir_module(kernel.mod, HOST, "main")
    assert tvm_ffi.structural_equal(exact.schedule.mod, theirs)
    return exact.trial


def test_a_model_is_timed_cold_and_as_a_whole_and_the_notes_keep_both(tmp_path, model, kernel):
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    db = tmp_path / "db"
    options = "--db", db, "--trials", 3, "--threads", 2, "--min-repeat-ms", 0.2, "--json"
    result = json.loads(invoke("tune", tmp_path / "net.onnx", *options).stdout)

    assert (result["failed"], result["warnings"]) == (0, [])
    assert {note["timing"] for note in notes(db)} == {"cold"}
    (shown,), (stored,) = result["models"], read_model_times(find_sources([db]))
    assert (stored.name, stored.tuned_s, stored.runs) == ("net", shown["tuned_s"], 7)
    assert stored.speedup == shown["speedup"]
    (part,) = stored.kernels
    assert (part.name, part.calls) == (kernel.name, LAYERS)
    assert 0 < part.limit_s <= part.tuned_s == result["kernels"][0]["best_s"]
    assert picked(db, kernel).has_won


@pytest.mark.parametrize(
    ("race", "comparison", "speedup"),
    [((1, 0.5), (1, 0.8), 1.25), ((1, 0.995), (1, 0.5), 1), ((1, 0.5), (1, 1.05), 1)],
    ids=["clear win", "narrow win", "win that does not hold"],
)
def test_only_a_clear_win_inside_the_model_is_picked(
    tmp_path, model, kernel, race, comparison, speedup
):
    measurer = scripted(race=race, comparison=comparison)
    result = tune_with(measurer, model, tmp_path, trials=4, tuner="random")

    (times,) = result.models
    assert times.speedup == pytest.approx(speedup)
    assert times.default_s / times.tuned_s == pytest.approx(speedup)
    assert (picked(tmp_path, kernel).notes.origin == "default") == (speedup == 1)


@pytest.mark.parametrize(
    ("ratios", "is_kept"), [([1.2, 0.9] * 3 + [1.02], True), ([1.05] * 7, False)]
)
def test_only_a_clear_loss_of_the_whole_model_takes_a_winner_back(
    tmp_path, model, kernel, ratios, is_kept
):
    result = tune_with(with_whole_runs(ratios), model, tmp_path, trials=4, tuner="random")

    assert (picked(tmp_path, kernel).notes.origin != "default") == is_kept
    assert result.models[0].speedup == pytest.approx(1 / 1.02 if is_kept else 1)


def test_a_schedule_that_had_no_finals_is_not_picked_until_a_later_run_races_it(
    tmp_path, model, kernel
):
    class OutOfTime(scripted()):
        def race(self, job, deadline):
            if job.is_challenge:
                return super().race(job, deadline)
            (late := Future()).set_result(None)
            return late

        def race_in_model(self, job, expected_run_s):
            return None

    result = tune_with(OutOfTime, model, tmp_path, trials=3, tuner="random")
    assert "the new schedules of 1 kernel had no finals" in result.warnings[-1]
    assert picked(tmp_path, kernel).notes.origin == "default"
    fastest = min(notes(tmp_path), key=lambda note: note["steady_s"])

    class NothingNewBuilds(scripted()):
        def build(self, job, deadline):
            return done(Failure("build", "no")) if job.sketch else super().build(job, deadline)

    tune_with(NothingNewBuilds, model, tmp_path, trials=4, tuner="random")
    assert picked(tmp_path, kernel).notes.program == fastest["program"]


def test_a_graph_with_other_choices_is_timed_with_the_kernels_that_it_shares(tmp_path, model):
    """Here the other graph is another model, with a kernel of its own."""
    net = Net(x=[4, WIDTH])
    other = net.model(net.op("Softmax", net.op("MatMul", "x", net.weights(WIDTH, WIDTH))))
    prepare, races = GraphSearch.run, []

    def with_other_graph(search, *arguments):
        return prepare(search, *arguments)._replace(by_rule=prepare_all([other], HOST, None, True))

    class Watching(Measurer):
        def race_in_model(self, job, expected_run_s):
            races.append(super().race_in_model(job, expected_run_s).value)
            return Outcome(races[-1])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GraphSearch, "run", with_other_graph)
        (times,) = tune_with(Watching, model, tmp_path, trials=1).models

    _, tuned, untuned = races[-1].whole
    assert len(untuned) == len(tuned) == times.runs
    assert times.speedup == pytest.approx(np.median(np.divide(untuned, tuned)))


def test_warm_records_keep_their_times_recoverable_and_never_outrank_a_cold_winner(
    tmp_path, model, kernel
):
    db, old = tmp_path / "db", tmp_path / "old"
    tune_with(scripted(1e-6), kernel.mod, db, trials=6, tuner="random")
    shutil.copytree(db, old)

    result = tune_with(scripted(), model, db, trials=8, tuner="random")

    assert (result.trials, result.new_trials) == (8, 2)
    assert [note["timing"] for note in notes(db)] == ["warm"] * 6 + ["cold"] * 2
    assert result.kernels[0].best_s > 1e-5
    winner = picked(db, kernel)
    scaled = [
        (fmean(now[1]) / note["scaled_by"], fmean(before[1]))
        for now, before, note in zip(records(db), records(old), notes(db), strict=False)
        if "scaled_by" in note and "retimed" not in note
    ]
    assert len(scaled) >= 2
    assert all(math.isclose(*pair) for pair in scaled)

    # Merging brings the low warm times back, and only the notes can tell that they do not count.
    tunebook.merge(old, db, output=tmp_path / "merged")
    assert next(History(tmp_path / "merged").exact(kernel.mod, HOST)).trial.trace == winner.trace


def test_only_weights_that_the_rest_of_the_model_evicts_are_cold(model):
    def footprint(source):
        (found,) = footprints(prepare_all([source], HOST, None, True)).values()
        return found

    small = Net(x=[4, 64])
    layered, size = footprint(model), 4 * WIDTH * WIDTH
    assert 1 in layered.cold_arguments
    assert LAYERS * size < layered.working_set < (LAYERS + 1) * size
    assert footprint(small.model(small.op("MatMul", "x", small.weights(64, 64)))).cold_bytes == 0
    assert footprint("matmul:1024x1024x1024").cold_arguments == ()


def test_a_limit_is_that_of_arithmetic_or_of_memory_whichever_is_slower():
    rates = Rates(flops=100, far_bytes=10, near_bytes=40)
    assert Footprint(cold_bytes=20, warm_bytes=40, flops=100).limit_s(rates) == 3
    assert Footprint(cold_bytes=20, warm_bytes=40, flops=500).limit_s(rates) == 5


def test_cold_weights_come_round_only_after_the_working_set():
    shape, working_set = (100, 101), 2**21
    arena = Arena("float32", working_set)

    parts = [np.from_dlpack(arena.take(shape)) for _ in range(100)]

    places = [part.ctypes.data for part in parts]
    assert {part.shape for part in parts} == {shape}
    assert all(place % 64 == 0 for place in places)
    assert working_set <= places.index(places[0], 1) * parts[0].nbytes
    assert min(np.diff(sorted(set(places)))) >= parts[0].nbytes
