"""Choices about a graph are raced, stored, and repeated by whoever is given the database."""

import json
import math

import numpy as np
import onnx
import pytest
from borrowed_forkserver import BorrowedForkserver
from onnx_support import Builder, assert_agrees
from tvm_support import HOST, QUICK, invoke, stock_database

import tunebook
from tunebook._measure.cutout_jobs import weights_file
from tunebook._measure.jobs import Failure
from tunebook._measure.measurer import Measurer
from tunebook._records import choices
from tunebook._records.database import Database
from tunebook._tuning import graph_search
from tunebook._tuning.graph_search import GraphSearch, winner
from tunebook._tuning.settings import Settings

pytestmark = pytest.mark.usefixtures("shared_forkserver")


class ChallengersWin(Measurer):
    """Builds, checks and races for real, and then makes up the times."""

    races = 0

    def race_cutouts(self, job, deadline):
        self.races += 1
        outcome = super().race_cutouts(job, deadline)
        for place, samples in enumerate(outcome.value):
            if not isinstance(samples, Failure):
                assert all(0 < seconds < math.inf for seconds in samples)
                outcome.value[place] = [0.5 if place else 1.0] * 9
        return outcome


class ChallengersAreWrong(ChallengersWin):
    def race_cutouts(self, job, deadline):
        with np.load(path := weights_file(job.libraries[1])) as stored:
            weights = [1.01 * array for array in stored.values()]
        np.savez(path, *weights)
        return super().race_cutouts(job, deadline)


def joined():
    """A convolution that may read through the join before it. The rule has the join copied."""
    g = Builder()
    x = g.Conv(g.input(1, 3, "h", 6), g.weights(32, 3, 1, 1))
    return g, g.Relu(g.Conv(g.Concat(x, g.Tanh(x), axis=1), g.weights(32, 64, 1, 1)))


@pytest.fixture
def search(forkserver, monkeypatch):
    monkeypatch.setattr(graph_search, "_LEAST_WORK", 0)

    def run(kind, model, db, target=HOST, **options):
        with BorrowedForkserver(forkserver) as server:
            measurer = kind(server, QUICK, target)
            work = GraphSearch(Settings(db, **options), measurer, Database(db))
            names = [kernel.name for kernel in work.prepare([model], math.inf).kernels]
        return names, measurer.races, work.warnings

    return run


def stored(db):
    return list(choices.parse((db / "tunebook_choices.jsonl").read_bytes()))


def has_join(names):
    return any("concat" in name for name in names)


def test_a_winner_is_stored_repeated_borrowed_and_never_raced_again(search, tmp_path):
    (g, y), db, path, size = joined(), tmp_path / "db", tmp_path / "m.onnx", {"h": 6}
    onnx.save(g.model(y), path)

    names, races, warnings = search(ChallengersWin, path, db, dims=size)

    assert (has_join(names), races, warnings) == (False, 1, [])
    assert [(c.default, c.chosen) for c in stored(db)] == [("copied", "read through")]
    assert search(ChallengersWin, path, db, dims=size) == (names, 0, [])
    assert search(ChallengersWin, path, tmp_path / "new", dims=size, sources=[db])[:2] == (names, 0)
    assert stored(tmp_path / "new") == stored(db)

    tuned = tunebook.tune(path, db=db, dims=size, threads=2, trials=len(names))
    assert [kernel.name for kernel in tuned.kernels] == names
    assert len(stock_database(db)) == tuned.trials

    def listed(*options):
        output = invoke("tasks", path, "--dim", "h=6", "--json", *options).stdout
        return [kernel["name"] for kernel in json.loads(output)["kernels"]]

    assert listed("--db", db, "--threads", 2) == names
    assert has_join(listed("--db", db, "--threads", 1))
    assert not has_join(map(str, tunebook.prepare(path, HOST, dims=size, db=db).get_global_vars()))
    assert tunebook.plan(db, models=[path], target=HOST, dims=size).considered == len(names)
    for height in (6, 12):
        kernels = assert_agrees(g, y, dims={"h": height}, db=db).signature.kernels
        assert not has_join(kernel.name for kernel in kernels)


def test_a_fast_option_with_wrong_values_loses_and_is_named(search, tmp_path):
    g, y = joined()
    names, _, warnings = search(ChallengersAreWrong, g.model(y), tmp_path, dims={"h": 6})
    assert has_join(names)
    assert len(warnings) == 1
    assert "'read through' for operand (concat of 2" in warnings[0]
    assert "wrong output" in warnings[0]


def test_a_range_is_raced_and_a_site_that_was_only_noted_is_raced_later(search, tmp_path):
    g = Builder()
    x = g.Tanh(g.Reshape(g.input("n", 2, 8), [1, -1, 8]))
    scores = g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))
    model, dims = g.model(g.MatMul(g.Softmax(scores), x)), {"n": (1, 9)}
    assert search(ChallengersWin, model, tmp_path, dims=dims, only=["*"])[1] == 0
    assert [(c.kind, c.seconds) for c in stored(tmp_path)] == [
        ("attention", {}),
        ("attention vectors", {}),
    ]
    names, races, warnings = search(ChallengersWin, model, tmp_path, dims=dims)
    # Once the steps are apart, there is no tile left to choose.
    assert (any("softmax" in name for name in names), races, warnings) == (True, 1, [])


def test_only_a_clear_win_counts_however_the_machine_drifts():
    drift = np.array([1, 1, 1.5, 1.5, 1.5, 1, 1, 1.4, 1, 1.2, 1])

    def chosen(**ratios):
        return winner({"old": list(drift)} | {k: list(drift * r) for k, r in ratios.items()})[0]

    assert chosen(close=0.98) == "old"
    assert chosen(erratic=[0.7] * 7 + [1.1] * 4) == "old"
    assert chosen(good=0.93, disturbed_once=[0.9] * 10 + [3], slow=1.2) == "disturbed_once"
