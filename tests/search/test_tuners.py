"""What every tuner promises."""

import doctest
import itertools
import math
import random
import sys
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tunebook import TunebookError, search

NAMES = ["auto", "droplet", "ga-dqn", "round", "xgb", "ga", "random", "grid"]
every_tuner = pytest.mark.parametrize("name", NAMES)
WIDE = {f"k{i}": range(9) for i in range(4)}
spaces = st.lists(st.integers(1, 5), max_size=4).map(
    lambda sizes: {f"k{i}": list(range(size)) for i, size in enumerate(sizes)}
)


@pytest.fixture(autouse=True, scope="module")
def give_round_a_model():
    rng = random.Random(0)
    points = [{name: rng.randrange(9) for name in ("x", *WIDE)} for _ in range(60)]
    model = search.RankModel.fit([[(point, rough(point)) for point in points]])
    create = search.create

    def with_model(name, *arguments, **options):
        return create(
            name, *arguments, **options, **{"rank_model": model} if name == "round" else {}
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "create", with_model)
        yield


def drive(tuner, cost, batch):
    asked = []
    while points := tuner.ask(batch):
        assert len(points) <= batch
        asked += points
        tuner.tell(points, [cost(point) for point in points])
    return asked


def rough(point):
    value = hash(tuple(point.values())) % 11
    return None if value < 3 else float(value)


@every_tuner
@settings(max_examples=30)
@given(knobs=spaces, trials=st.integers(0, 60), batch=st.integers(1, 9), seed=st.integers(0, 9))
def test_the_budget_is_exact_and_no_point_comes_twice(name, knobs, trials, batch, seed):
    def allowed(point):
        return sum(point.values()) % 4 != 1

    def run():
        tuner = search.create(name, knobs, trials=trials, seed=seed, allowed=allowed)
        return tuner, drive(tuner, rough, batch)

    tuner, asked = run()
    everything = [dict(zip(knobs, v, strict=True)) for v in itertools.product(*knobs.values())]
    assert len(asked) == min(trials, sum(map(allowed, everything)))
    assert len({tuple(point.values()) for point in asked}) == len(asked)
    assert all(map(allowed, asked))
    assert tuner.best.cost == min(filter(None, map(rough, asked)), default=None)
    assert run()[1] == asked


@every_tuner
@pytest.mark.parametrize("failure", [None, math.nan, math.inf, [], [1.0, math.nan]])
def test_a_space_where_all_fails_has_no_best(name, failure):
    found = search.minimize(lambda _: failure, {"x": range(5)}, tuner=name)
    assert found == search.Found(None, None, trials=5, failed=5)


@every_tuner
@given(seed=st.integers(0, 99), patience=st.integers(1, 12), batch=st.integers(1, 5))
@settings(max_examples=10)
def test_early_stopping_counts_trials_since_the_last_gain(name, seed, patience, batch):
    tuner = search.create(name, WIDE, seed=seed, early_stopping=patience)
    costs = [rough(point) or math.inf for point in drive(tuner, rough, batch)]
    last_gain = costs.index(min(costs)) + 1 if min(costs) < math.inf else 0
    assert len(costs) - last_gain == patience


@every_tuner
def test_callbacks_see_each_result_and_may_end_the_search(name):
    seen = []

    def watch(tuner, points, costs):
        seen.append((points[0], costs[0], tuner.best.trials))
        if len(seen) == 7:
            raise StopIteration

    assert search.minimize(rough, WIDE, tuner=name, callbacks=[watch]).trials == 7
    assert seen == [(point, rough(point), n) for n, (point, _, _) in enumerate(seen, 1)]


@every_tuner
def test_the_time_limit_ends_the_search(name, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])

    def slow(point):
        clock[0] += 1
        return rough(point)

    assert search.minimize(slow, WIDE, tuner=name, time_s=11.5).trials == 12


@every_tuner
@pytest.mark.parametrize("offset", [-1e300, -5, 0, 1e-300])
def test_costs_of_any_sign_and_knobs_of_any_kind(name, offset):
    knobs = {"k0": [(1, 6), (2, 3), (3, 2), (6, 1)], "k1": ["a", None, {"b": 1}], "k2": [0.5]}
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        warnings.simplefilter("ignore", UserWarning)
        found = search.minimize(lambda p: offset * p["k0"][0], knobs, tuner=name)
    assert (found.trials, found.cost) == (12, min(offset, offset * 6))


@pytest.mark.parametrize("name", ["auto", "droplet", "ga-dqn", "xgb", "ga"])
def test_the_learners_beat_random_search_on_a_bowl(name):
    def mean_cost(tuner):
        def bowl(point):
            return 1 + sum((value - 3) ** 2 for value in point.values())

        knobs = {f"k{i}": range(12) for i in range(5)}
        return sum(search.minimize(bowl, knobs, tuner=tuner, seed=s).cost for s in range(4))

    assert mean_cost(name) < 0.7 * mean_cost("random")


def test_auto_needs_no_xgboost_and_xgb_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    assert search.minimize(rough, WIDE, trials=30).trials == 30
    with pytest.raises(TunebookError, match=r"tunebook\[xgboost\]"):
        search.create("xgb", WIDE)


def test_auto_follows_a_prior_from_other_workloads():
    def cost(point):
        return 1 + sum((value - 6) ** 2 for value in point.values())

    def best(is_warm, seed):
        rng, tuner = random.Random(seed), search.create("auto", WIDE, trials=10, seed=seed)
        points = [{name: rng.randrange(9) for name in WIDE} for _ in range(100 * is_warm)]
        tuner._set_prior([(point, 1 / cost(point) ** 0.5) for point in points])
        drive(tuner, cost, 1)
        return tuner.best.cost

    assert (
        sum(best(True, seed) for seed in range(5)) < sum(best(False, seed) for seed in range(5)) / 2
    )


@every_tuner
@pytest.mark.filterwarnings("ignore:the rank model has not seen")
def test_a_huge_space_where_nothing_is_allowed_ends(name):
    knobs = {f"k{i}": range(9) for i in range(12)}
    assert search.minimize(len, knobs, tuner=name, allowed=lambda _: False).trials == 0


@every_tuner
def test_history_costs_no_trial_and_is_not_asked_again(name):
    tuner = search.create(name, {"x": range(4)}, trials=3)
    tuner.tell([{"x": 2}], [1.0])
    assert sorted(point["x"] for point in drive(tuner, lambda _: 2.0, 2)) == [0, 1, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: search.create("best", {}), "no tuner 'best'"),
        (lambda: search.create("grid", {"x": []}), "'x' needs a list"),
        (lambda: search.create("grid", {"x": [1, 1]}), "same value twice"),
        (lambda: search.create("droplet", {}, pvalue=0), "pvalue"),
        (lambda: search.create("ga", {}, pvalue=0.1), "ga has no option 'pvalue'; it has allowed"),
        (lambda: search.create("ga-dqn", {}, reward="R4"), "R1, R2, R3"),
        (lambda: search.create("ga", {}, population="many"), "population must be a number"),
        (lambda: search.create("grid", {"x": [1]}).tell([{"x": 2}], [1]), "not a point"),
        (lambda: search.create("grid", {"x": [1]}).tell([{"x": 1}], []), "0 costs"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_docstring_examples_run():
    result = doctest.testmod(search)
    assert result.attempted
    assert not result.failed
