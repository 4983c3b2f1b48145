"""The one comparison of an output with its reference."""

import numpy as np
import pytest

from tunebook._comparing import compare, parts


@pytest.mark.parametrize(
    ("got", "wanted", "error"),
    [
        ([1, 2.5], [1.0, 2], 0.25),
        (2.5, 2.0, 0.25),
        ([], [], 0),
        ([np.nan, np.inf], [np.nan, np.inf], 0),
        ([1, np.nan], [1.0, 2], np.inf),
        ([1, 2.0], [1, np.nan], np.inf),
        ([1, 2.0], [1, np.inf], np.inf),
        ([1, -3.4e38], [1, -np.inf], np.inf),
        ([1, np.inf], [1, -np.inf], np.inf),
        ([-3e38, 3], [-3e38, 2], 0.5),
        ([[1.0]], [1.0], np.inf),
        ([1000, 2**62 + 1], [1000, 2**62], 0.5),
        (True, False, 1),
    ],
)
def test_the_measure_of_error(got, wanted, error):
    result = compare(np.array(got), np.array(wanted), 1e-3)
    assert (result.error, bool(result.mismatch)) == (error, error > 0)


def joined(boxes, scores):
    yield (side_by_side := np.concatenate([boxes, scores], 1))
    yield side_by_side.T[None]
    yield side_by_side.ravel()
    yield side_by_side[:, :5]
    yield side_by_side[0, :5]
    yield np.concatenate([boxes.ravel(), scores.ravel(), boxes.ravel()])
    yield np.stack([boxes, scores[:, :4]], -1)
    yield np.concatenate([boxes * 1e3, boxes, scores], 1)
    yield np.where(np.tri(20, dtype=bool), scores[:20], -1e9)


def test_small_values_are_judged_by_their_own_scale_however_they_are_joined():
    rng = np.random.default_rng(0)
    boxes, scores = rng.uniform(0, 640, (100, 4)), rng.uniform(0.3, 1, (100, 20))
    for got, wanted in zip(joined(boxes, scores * 1.1), joined(boxes, scores), strict=True):
        assert compare(got, wanted, 1e-3, least_scale=0).mismatch
        assert not compare(wanted * 1.0005, wanted, 1e-3, least_scale=0).mismatch
        places = [np.arange(wanted.size)[part.places] for part in parts(wanted)]
        assert sorted(np.concatenate(places)) == list(range(wanted.size))


@pytest.mark.parametrize("shape", [(2,), (10,), (1, 1000), (50, 3), (8, 7, 7)])
def test_values_that_are_small_by_chance_raise_no_alarm(shape):
    rng = np.random.default_rng(0)
    for _ in range(100):
        exact = rng.standard_normal(shape)
        rounded = exact + 2e-6 * rng.standard_normal(shape)
        for low in (-np.inf, 0):
            assert not compare(rounded.clip(low), exact.clip(low), 1e-3, least_scale=0).mismatch


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_labels_that_rounding_flips_are_judged_by_the_share_that_differs(dtype):
    def flipped(count):
        return (np.arange(1000) % 5 + (np.arange(1000) < count)).astype(dtype)

    few, many, unsteady = (
        compare(flipped(ours), flipped(0), 1e-3, variants=[flipped(theirs)])
        for ours, theirs in ((8, 5), (1000, 5), (400, 300))
    )
    assert (few.mismatch, few.is_decided, few.error, few.limit) == ("", True, 0.008, 0.02)
    assert "differs in 1000 of 1000 values, where 20 may" in many.mismatch
    assert (unsteady.mismatch, unsteady.is_decided) == ("", False)
