"""Attention, norms and projections are fused however they were exported, and stay right."""

import itertools

import numpy as np
import pytest
from onnx_support import Builder, assert_agrees

LOWEST = float(np.finfo("float32").min)


def kernel_names(compiled):
    return [kernel.name for kernel in compiled.signature.kernels]


def heads(g, x, count, size, order=(0, 2, 1, 3)):
    projected = g.Add(g.MatMul(x, g.weights(24, count * size)), g.weights(count * size))
    return g.Transpose(g.Reshape(projected, [0, 0, count, size]), perm=order)


def merged(g, weights, values):
    return g.Reshape(g.Transpose(g.MatMul(weights, values), perm=[0, 2, 1, 3]), [0, 0, -1])


@pytest.mark.parametrize("length", [(1, 200), 53])
def test_a_padding_mask_and_the_copies_around_the_heads(length):
    g = Builder()
    x, mask = g.Tanh(g.input(2, "n", 24)), g.input(2, 1, 1, "n", dtype="bool")
    scores = g.MatMul(heads(g, x, 3, 16), heads(g, x, 3, 16, (0, 2, 3, 1)))
    weights = g.Softmax(g.Add(g.Div(scores, 4.0), g.Where(mask, 0.0, LOWEST)))
    sizes = [{}] if length == 53 else [{"n": n} for n in (1, 7, 48, 49, 131)]
    y = merged(g, weights, heads(g, x, 3, 21))
    names = kernel_names(assert_agrees(g, y, dims={"n": length}, at=sizes))
    assert "attention" in names
    assert sum("matmul" in name for name in names) == 1
    assert not any(word in name for name in names for word in ("softmax", "transpose", "slice"))


@pytest.mark.parametrize("penalty", [-np.inf, LOWEST])
@pytest.mark.parametrize("is_guarded", [False, True])
def test_a_fully_masked_row_gives_what_the_graph_gives(penalty, is_guarded):
    g, seen = Builder(), np.tri(20, 70, 51, dtype=bool)
    seen[3], seen[5, :60] = False, False
    scores = g.Where(
        g.input(20, 70, dtype="bool", values=seen),
        g.MatMul(g.input(2, 20, 8), g.input(2, 8, 70)),
        penalty,
    )
    weights = g.Softmax(scores)
    weights = g.Where(g.IsNaN(weights), 0.0, weights) if is_guarded else weights
    assert "attention" in kernel_names(assert_agrees(g, g.MatMul(weights, g.input(2, 70, 5))))


@pytest.mark.parametrize("penalty", [-np.inf, LOWEST])
@pytest.mark.parametrize("is_guarded", [False, True])
def test_one_query_at_any_number_of_keys_of_which_it_may_see_none(penalty, is_guarded):
    def seen(shape):
        mask = g.rng.random(shape) < 0.7
        mask[0], mask[1, :, :20] = False, False
        return mask

    g = Builder()
    products = g.MatMul(g.input(3, 1, 32), g.Transpose(g.input(3, "n", 32), perm=[0, 2, 1]))
    weights = g.Softmax(g.Where(g.input(3, 1, "n", dtype="bool", values=seen), products, penalty))
    weights = g.Where(g.IsNaN(weights), 0.0, weights) if is_guarded else weights
    y, sizes = g.MatMul(weights, g.input(3, "n", 20)), [{"n": n} for n in (1, 16, 17, 83)]
    assert "attention" in kernel_names(assert_agrees(g, y, dims={"n": (1, 99)}, at=sizes))


def test_grouped_heads_a_cache_and_a_cap():
    g = Builder(23)
    new = g.input(2, 6, "n", 16), g.input(2, 2, "n", 16), g.input(2, 2, "n", 16)
    past = g.input(2, 2, "past", 16), g.input(2, 2, "past", 16)
    settings = {"is_causal": 1, "softcap": 3.0, "outputs": 3}
    outputs = g.Attention(*new, "", *past, **settings)
    sizes = [{"n": 1, "past": 60}, {"n": 35, "past": 2}]
    compiled = assert_agrees(g, outputs, dims={"n": (1, 40), "past": (0, 99)}, at=sizes)
    assert "attention" in kernel_names(compiled)
    assert not any("broadcast" in name for name in kernel_names(compiled))


def test_position_biases_on_scores_whose_leading_axes_are_reshaped():
    g = Builder()
    parts = g.Transpose(g.Reshape(g.input(4, 9, 48), [4, 9, 3, 2, 8]), perm=[2, 0, 3, 1, 4])
    query, key, value = (g.Gather(parts, place) for place in range(3))
    scores = g.MatMul(g.Mul(query, 0.3), g.Transpose(key, perm=[0, 1, 3, 2]))
    windows = g.Reshape(g.Add(scores, g.weights(2, 9, 9)), [2, 2, 2, 9, 9])
    weights = g.Softmax(g.Reshape(g.Add(windows, g.weights(2, 1, 9, 9)), [4, 2, 9, 9]))
    assert kernel_names(assert_agrees(g, merged(g, weights, value))) == ["attention"]


def test_weights_that_are_used_again_are_left_alone():
    g = Builder()
    weights = g.Softmax(g.MatMul(g.input(5, 8), g.input(8, 6)))
    assert "attention" not in kernel_names(
        assert_agrees(g, g.MatMul(weights, g.input(6, 4)), weights)
    )


def test_norms_that_were_exported_as_chains_are_one_kernel_each():
    g = Builder()

    def root_mean(squares):
        return g.Sqrt(g.Add(g.ReduceMean(squares, [-1]), 1e-5))

    x, y = g.input(5, 40, values=lambda shape: 300 + g.random(shape)), g.input(5, 24)
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    layer = g.Add(
        g.Mul(g.Div(centred, root_mean(g.Pow(centred, 2.0))), g.weights(40)), g.weights(40)
    )
    rms = g.Mul(g.weights(24), g.Mul(y, g.Reciprocal(root_mean(g.Mul(y, y)))))
    names = kernel_names(assert_agrees(g, layer, rms, tolerance=1e-3))
    assert [name.split("_norm")[0] for name in names] == ["fused_layer", "fused_rms"]


MASKS = {
    "causal": lambda query, key: key <= query + 90,
    "window": lambda query, key: abs(key - query - 60) <= 9,
    "left padding": lambda query, key: key >= 130,
    "right padding": lambda query, key: key < 20,
    "blind rows": lambda query, key: (key < 30) & (query % 37 != 5),
}


@pytest.mark.parametrize("penalty", [-np.inf, LOWEST, -10_000.0])
def test_blocks_that_a_mask_hides_are_skipped_only_where_they_cannot_matter(penalty):
    g = Builder()
    query, key, value = g.input(2, 70, 16), g.input(2, 16, 200), g.input(2, 200, 12)
    mask = g.input(70, 200, values=np.zeros((70, 200), "float32"))
    y = g.MatMul(g.Softmax(g.Add(g.MatMul(query, key), mask)), value)
    compiled, rng = assert_agrees(g, y), np.random.default_rng(0)
    names = [tensor.name for tensor in compiled.signature.inputs]
    for seen, spoil in itertools.product(MASKS.values(), [None, "key", "value", "huge key"]):
        q, k, v = (
            rng.normal(size=s).astype("float32") for s in [(2, 70, 16), (2, 16, 200), (2, 200, 12)]
        )
        penalties = np.where(seen(*np.indices((70, 200))), 0, penalty).astype("float32")
        if spoil == "key":
            k[0, 3, 110] = np.nan
        elif spoil == "value":
            v[1, 110, 4] = np.inf
        elif spoil == "huge key":  # its scores outweigh a mild penalty
            k[0, :, 110] = 1e7
        with np.errstate(invalid="ignore"):
            scores = q @ k + penalties
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            expected = weights / weights.sum(-1, keepdims=True) @ v
        (found,) = compiled(dict(zip(names, (q, k, v, penalties), strict=True))).values()
        np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize(("shared", "group", "value_size"), [(1, 7, 24), (3, 3, 64), (2, 10, 6)])
def test_one_query_reads_shared_heads_in_parts(shared, group, value_size):
    g = Builder(opset=23)
    query, key = g.input(1, shared * group, 1, 16), g.input(1, shared, "n", 16)
    # Whole blocks, and so whole parts, are hidden.
    mask = g.input(
        1,
        1,
        1,
        "n",
        values=lambda s: np.where(np.arange(s[-1]) >= s[-1] * 0.7 - 1, 0, -np.inf).reshape(s),
    )
    y = g.Attention(query, key, g.input(1, shared, "n", value_size), mask)
    assert_agrees(g, y, dims={"n": (1, 300)}, at=[{"n": n} for n in (1, 9, 33, 64, 203)])
