"""Choices about a graph are raced, stored, and repeated by whoever is given the database."""

import json
import math

import numpy as np
import onnx
import pytest
from borrowed_forkserver import BorrowedForkserver
from onnx_support import Builder, assert_agrees
from tvm_support import HOST, QUICK, done, invoke, stock_database

import tunebook
from tunebook._compiler.prepared import prepare_all
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._dispatch.lookup import Dispatch
from tunebook._kernels.choices import by_rule
from tunebook._measure.cutouts import CutoutBuilder, cutout_of
from tunebook._measure.jobs import Failure, value_of
from tunebook._measure.measurer import Measurer
from tunebook._records import choices
from tunebook._tuning import graph_search
from tunebook._tuning.graph_search import GraphSearch
from tunebook._tuning.options import fastest_options
from tunebook._tuning.settings import Settings

pytestmark = pytest.mark.usefixtures("shared_forkserver")

DRIFT = np.array([1, 1, 1.5, 1.5, 1.5, 1, 1, 1.4, 1, 1.2, 1])


class ChallengersWin(Measurer):
    """Builds, checks and races for real, and then makes up the times."""

    races, ratios = 0, 0.5

    def race(self, job, deadline):
        self.races += 1
        outcome = super().race(job, deadline).result()
        if isinstance(outcome.value, Failure):
            return done(outcome.value)
        assert all(0 < seconds < math.inf for samples in outcome.value for seconds in samples)
        return done([list(DRIFT * self.ratios), list(DRIFT)])


class ChallengersAreWrong(ChallengersWin):
    def race(self, job, deadline):
        weights = job.entrants[0].weights
        weights |= {number: 1.01 * array for number, array in weights.items()}
        return super().race(job, deadline)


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
            settings = Settings(db, **options)
            stored = GraphChoices(target, db, settings.sources)
            work = GraphSearch(settings, measurer, stored, Dispatch(None, settings.sources, True))
            graphs = work.run([model], math.inf)
        return [kernel.name for kernel in graphs.prepared.kernels], measurer.races, graphs.warnings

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
    assert [(c.kind, c.seconds) for c in stored(tmp_path)] == [("attention", {})]
    names, races, warnings = search(ChallengersWin, model, tmp_path, dims=dims)
    assert (any("softmax" in name for name in names), races, warnings) == (True, 1, [])


@pytest.mark.parametrize(
    ("ratios", "wins"),
    [(0.98, False), ([0.7] * 7 + [1.1] * 4, False), ([0.9] * 10 + [3], True)],
    ids=["close", "erratic", "disturbed once"],
)
def test_only_a_clear_win_counts_however_the_machine_drifts(search, tmp_path, ratios, wins):
    g, y = joined()
    kind = type("MadeUp", (ChallengersWin,), {"ratios": ratios})
    names, _, _ = search(kind, g.model(y), tmp_path, dims={"h": 6})
    assert has_join(names) != wins
    assert stored(tmp_path)[0].seconds["read through"] == pytest.approx(np.median(ratios))


def test_several_questions_are_searched_together_and_every_option_passes_the_check(forkserver):
    """The fewest kernel calls win here, which takes a new option at both sites."""

    class FewerCallsWin(Measurer):
        def race(self, job, deadline):
            value_of(super().race(job, deadline).result())
            return done([list(DRIFT * len(entrant.calls)) for entrant in job.entrants])

    g, y = joined()
    y = g.Conv(g.Concat(y, g.Tanh(y), axis=1), g.weights(16, 64, 1, 1))
    prepared = prepare_all([g.model(y)], HOST, None, True, {"h": 6}, keeps_questions=True)
    asked = [each for each in prepared.asked[0] if not each.question.layer]
    cutout = cutout_of(prepared.models[0], asked, by_rule)
    with BorrowedForkserver(forkserver) as server:
        builder = CutoutBuilder(FewerCallsWin(server, QUICK, HOST), Dispatch(None, (), True), {})
        best, seconds = fastest_options(cutout, builder, Settings("", tuner="droplet"), math.inf)

    assert (best, len(seconds), builder.warnings) == (("read through",) * 2, 4, [])
