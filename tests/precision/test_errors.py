"""What the error of ``--max-error`` means, and how a budget is read."""

import math
from dataclasses import replace

import numpy as np
import pytest
from onnx_support import Builder

from tunebook import TunebookError
from tunebook._check.errors import Errors, Expected
from tunebook._check.joins import BY_VALUES, Join, joins_of
from tunebook._precision.budget import read_budget
from tunebook._precision.jury import convene, distinct


def error(pairs, join=None):
    calls = [Expected(0, np.asarray(wanted), join).sums(np.asarray(got)) for got, wanted in pairs]
    return Errors(calls).worst()[0]


def test_floats_are_judged_by_their_root_mean_square_over_all_calls():
    wanted, noise = np.random.default_rng(0).standard_normal((2, 3, 50))
    wanted[0] *= 10
    found = error(zip(wanted + noise / 100, wanted, strict=True))
    assert found == pytest.approx(np.linalg.norm(noise / 100) / np.linalg.norm(wanted))


def test_whole_numbers_are_judged_by_the_share_that_differs():
    assert error([([1, 2, 9], [1, 2, 3]), ([4], [4])]) == 0.25


@pytest.mark.parametrize("got", [[1.0], [1.0, math.nan], [1.0, math.inf]])
def test_another_shape_or_a_new_nan_is_an_infinite_error(got):
    assert error([(got, [1.0, 2.0])]) == math.inf


def test_masked_values_do_not_hide_the_error_of_the_others():
    assert error([([-3e38, math.nan, 1.1], [-3e38, math.nan, 1.0])]) == pytest.approx(0.1)


@pytest.mark.parametrize("join", [Join(-1, (4, 8)), BY_VALUES])
def test_a_joined_part_is_judged_by_itself(join):
    wanted = np.tile([600.0] * 4 + [0.5] * 8, (5, 1))
    got = wanted + np.array([0.0] * 4 + [0.05] * 8)
    assert error([(got, wanted)]) < 0.001
    assert error([(got, wanted)], join) == pytest.approx(0.1)


def test_joins_are_followed_through_the_graph():
    g = Builder()
    a, b, c = g.input("n", 4, 7), g.input("n", 2, 7), g.input("n", 3, 7)
    joined = g.Concat(g.Concat(a, b, axis=1), c, axis=-2)
    turned = g.Transpose(g.Mul(g.Sigmoid(joined), 2.0), perm=[0, 2, 1])
    outputs = [joined, turned, g.Flatten(joined), g.Softmax(joined), g.Relu(a)]
    found = joins_of(g.model(outputs), outputs)
    assert found == [Join(-2, (4, 2, 3)), Join(-1, (4, 2, 3)), BY_VALUES, None, None]


def test_the_margin_grows_as_samples_differ_and_none_both_ranks_and_judges():
    samples = [{"x": np.full(100, 1.0 + n)} for n in range(16)]
    jury = convene(distinct(samples * 2), lambda s: [s["x"]], "", None, is_made_up=False)
    steady = jury.verdict(lambda s: [s["x"] * 1.01], is_safe=False)
    erratic = jury.verdict(lambda s: [s["x"] * (1 + s["x"][0] % 2 / 50)], is_safe=False)

    ranking, judging = ({case.inputs["x"][0] for case in own} for own in (jury.ranking, jury.cases))
    assert (len(ranking), len(judging), ranking & judging) == (4, 12, set())
    assert 1.1 < steady.bound / steady.error < 1.3
    assert erratic.bound / erratic.error > 2


def test_a_plan_that_is_worse_on_other_data_needs_a_wider_margin():
    usual, other = (
        convene(
            [{"x": np.full(9, sign * n)} for n in range(1, 17)],
            lambda s: [s["x"] / 2],
            "",
            None,
            False,
        )
        for sign in (1, -1)
    )
    jury = replace(usual, unusual=other.cases)
    for factor, bound in (1.02, 0.02), (9, 0.03):
        verdict = jury.verdict(
            lambda s, f=factor: [s["x"] / 2 * (1.01 if s["x"][0] > 0 else f)], False
        )
        assert verdict == pytest.approx((0.01, bound))


def test_a_few_labels_that_agree_do_not_vouch_for_8_bits():
    samples = [{"x": np.array([n])} for n in range(16)]
    jury = convene(samples, lambda s: [s["x"]], "", None, is_made_up=False)
    assert jury.verdict(lambda s: [s["x"]], is_safe=True).bound == 0
    assert jury.verdict(lambda s: [s["x"]], is_safe=False).bound > 0.05


@pytest.mark.parametrize("given", ["1%", " 1 %", "0.01", "1e-2", 0.01, np.float32(0.01)])
def test_a_budget_is_a_share_or_a_percentage(given):
    assert read_budget(given) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *((given, "Did you mean 5%") for given in ("5", 5, 5.0)),
        *((given, "above 0 and below 100%") for given in (0, "0%", "100%", 250)),
        *((given, "such as 1% or 0.01") for given in ("", "-1%", "one", math.nan, True, [0.01])),
    ],
)
def test_a_bad_budget_is_refused(given, message):
    with pytest.raises(TunebookError, match=message):
        read_budget(given)
