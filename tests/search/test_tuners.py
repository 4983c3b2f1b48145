"""What every tuner promises."""

import doctest
import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunebook import search

every_tuner = pytest.mark.parametrize("name", ["auto", "droplet", "random", "grid"])
spaces = st.lists(st.integers(1, 5), max_size=4).map(
    lambda sizes: {f"k{i}": list(range(size)) for i, size in enumerate(sizes)}
)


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
