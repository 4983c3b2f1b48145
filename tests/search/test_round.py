"""Rank models, and the tuner that follows one."""

import gzip
import itertools
import json
import random

import numpy as np
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st

from tunebook import TunebookError, search
from tunebook.search._significance import rank_correlation
from tunebook.search._trees import DEPTH, Trees

KNOBS = {"tile": range(1, 33), "unroll": range(1, 9), "layout": ["a", "b", "c"]}
POINTS = [dict(zip(KNOBS, v, strict=True)) for v in itertools.product(*KNOBS.values())]


def cost(point, size=16):
    """The best tile is half the size, the largest unrolling fails, and each layout is slower."""
    if point["unroll"] == 8:
        return None
    return size * (
        3 + abs(point["tile"] - size / 2) + 4 * "abc".index(point["layout"]) + 2 / point["unroll"]
    )


@pytest.fixture(scope="module")
def model():
    rng = random.Random(0)
    return search.RankModel.fit(
        [({"size": size, **point}, cost(point, size)) for point in rng.sample(POINTS, 200)]
        for size in (8, 12, 14, 18, 20, 28, 32, 40)
    )


def test_it_measures_in_rank_order_and_says_where_the_best_was(model):
    tuner = search.create("round", KNOBS, rank_model=model, workload={"size": 16})
    points = tuner.ask(999)
    tuner.tell(points, [cost(point) for point in points])

    scores = model.scores([{"size": 16, **point} for point in points])
    everything = model.scores([{"size": 16, **point} for point in POINTS])
    assert scores == sorted(filter(None, everything), reverse=True)[:32]
    assert points[tuner.best.rank - 1] == tuner.best.point
    assert (tuner.best.failed, tuner.best.point["tile"], tuner.best.point["layout"]) == (0, 8, "a")


def test_groups_are_chosen_by_their_best_and_each_keeps_its_own(model):
    options = {"rank_model": model, "workload": {"size": 16}, "top": 5, "groups": 2}
    found = search.minimize(cost, KNOBS, tuner="round", key=lambda p: p["layout"], **options)
    assert found == search.minimize(cost, KNOBS, tuner="round", key="layout", **options)
    assert {name: group.trials for name, group in found.groups.items()} == {"a": 5, "b": 5}
    assert found.groups["a"].cost == found.cost < found.groups["b"].cost


def test_quality_comes_from_workloads_that_were_held_out(model):
    assert model.quality.workloads == 8
    assert model.quality.correlation > 0.7
    assert model.quality.validity_accuracy == 1
    rng = random.Random(0)
    noise = [[({"size": s, **p}, rng.random()) for p in rng.sample(POINTS, 60)] for s in range(4)]
    assert abs(search.RankModel.fit(noise).quality.correlation) < 0.25
    assert search.RankModel.fit(noise[:1]).quality is None


def test_unseen_knobs_are_reported_and_searched_another_way_but_a_new_category_is_scored(model):
    with pytest.warns(UserWarning, match="has not seen these knobs"):
        found = search.minimize(lambda p: p["x"], {"x": range(9)}, tuner="round", rank_model=model)
    assert (found.cost, found.rank) == (0, None)
    assert model.scores([{"size": 16, "tile": 8, "unroll": 2, "layout": "new"}]) != [None]


@pytest.mark.parametrize(
    "encode",
    [str.encode, lambda t: t.encode("utf-16"), lambda t: gzip.compress(t.encode("utf-8-sig"))],
)
def test_a_saved_model_scores_exactly_as_before(model, tmp_path, encode):
    (tmp_path / "m").write_bytes(encode(model.to_json()))
    loaded = search.RankModel.load(tmp_path / "m")
    assert (loaded.scores(POINTS), loaded.quality) == (model.scores(POINTS), model.quality)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-9], "not a whole rank model"),
        (lambda _: "[1]", "not a whole rank model"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "version 2; upgrade"),
        (lambda text: json.dumps(json.loads(text) | {"columns": []}), "is damaged"),
    ],
)
def test_a_bad_model_file_is_named(model, tmp_path, damage, message):
    (tmp_path / "m").write_text(damage(model.to_json()))
    with pytest.raises(TunebookError, match=message):
        search.RankModel.load(tmp_path / "m")


def test_our_trees_predict_what_xgboost_does():
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 9, (200, 5)).astype("float32")
    data = xgboost.DMatrix(rows, rows[:, 0] * rows[:, 1] + rng.random(200))
    booster = xgboost.train({"max_depth": DEPTH, "base_score": 0, "nthread": 1}, data, 10)
    np.testing.assert_allclose(Trees.from_booster(booster)(rows), booster.predict(data), atol=1e-4)


@given(st.permutations(range(7)))
def test_rank_correlation_matches_the_formula_for_distinct_values(order):
    squares = sum((place - value) ** 2 for place, value in enumerate(order))
    assert rank_correlation(range(7), [2**n for n in order]) == pytest.approx(1 - squares / 56)
    assert rank_correlation([1] * 7, order) is None
