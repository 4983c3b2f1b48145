"""Rankings and non-maximum suppression, on many rows and with many ties."""

import numpy as np
import pytest
from onnx_support import Builder, assert_agrees

import tunebook


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint8", "int32"])
def test_the_best_entries_come_in_a_stable_order(dtype):
    g = Builder()
    x = g.input(3, 2, "n", dtype=dtype)
    outputs = [g.TopK(x, [40], largest=largest, outputs=2)[1] for largest in (1, 0)]
    compiled = tunebook.compile(g.model(outputs), dims={"n": (40, 900)}, check=False, threads=2)
    if "int" in dtype:
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 7]
    else:
        edges = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -1.5, np.finfo(dtype).tiny]
    for length in (40, 41, 900):
        values = g.rng.choice(np.array(edges, dtype), (3, 2, length))
        ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
        largest, smallest = compiled({x: values}).values()
        np.testing.assert_array_equal(largest, np.argsort(-ranks, kind="stable")[..., :40])
        np.testing.assert_array_equal(smallest, np.argsort(ranks, kind="stable")[..., :40])


@pytest.mark.parametrize(("most", "least"), [(33, [0.3]), ("given", ""), (2**63 - 1, [0.9])])
def test_boxes_are_suppressed_as_in_onnx_runtime(most, least):
    def boxes(shape):
        corners = g.rng.uniform(0, 100, (*shape[:2], 2))
        return np.concatenate([corners, corners + g.rng.uniform(-30, 30, corners.shape)], 2)

    g = Builder()
    limit = g.input(1, dtype="int64", values=[50]) if most == "given" else [most]
    scores = g.input(2, 3, "n", values=lambda shape: g.rng.random(shape).round(2))
    kept = g.NonMaxSuppression(g.input(2, "n", 4, values=boxes), scores, limit, [0.4], least)
    assert_agrees(g, kept, dims={"n": (1, 800)}, at=[{"n": n} for n in (1, 17, 800)])
