"""Legal values that random inputs never reach, where NumPy says what is right.

ONNX Runtime is no reference here: its reductions drop most NaNs, and its long sums round too.
"""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto
from onnx_support import Builder

import tunebook

NAN, INF, LOWEST = np.nan, np.inf, np.finfo("float32").min


def run(g, *outputs, dims=None, rewrite=True, **sizes):
    model = tunebook.compile(g.model(*outputs), dims=dims, rewrite=rewrite, check=False)
    return list(model(g.feeds(**sizes)).values())


def extreme_rows():
    rows = np.random.default_rng(0).normal(size=(8, 37)).astype("float32")
    rows[0], rows[1], rows[2], rows[3] = -INF, INF, -INF, LOWEST
    rows[2, 20], rows[4, 0], rows[5, [9, 30]], rows[6, -1] = LOWEST, NAN, NAN, NAN
    return rows


@pytest.mark.parametrize("columns", [37, "n"])
def test_maxima_and_minima_reach_infinity_and_keep_nan(columns):
    g, rows = Builder(), extreme_rows()
    x, flipped = g.input(8, columns, values=rows), g.input(columns, 8, values=rows.T)
    names = "ReduceMax", "ReduceMin", "ArgMax", "ArgMin"
    outputs = [
        g.node(name, source, *[[axis]] * (n < 2), keepdims=0, **({"axis": axis} if n > 1 else {}))
        for source, axis in ((x, 1), (flipped, 0))
        for n, name in enumerate(names)
    ]
    wanted = [function(rows, 1) for function in (np.max, np.min, np.argmax, np.argmin)]
    results = run(g, outputs, dims={"n": (1, 64)} if columns == "n" else None, n=37)
    for got, right in zip(results, wanted * 2, strict=True):
        assert_array_equal(got, right)


def test_the_place_of_an_extreme_integer_is_found():
    g, arrays = Builder(), []
    for dtype in ("uint8", "int8", "int32", "int64"):
        arrays.append(np.array([[np.iinfo(dtype).min] * 3, [np.iinfo(dtype).max] * 3], dtype))
    inputs = [g.input(2, 3, dtype=array.dtype, values=array) for array in arrays]
    first = [g.node(name, x, axis=1, keepdims=0) for x in inputs for name in ("ArgMax", "ArgMin")]
    last = g.ArgMax(inputs[0], axis=1, keepdims=0, select_last_index=1)
    assert [places.tolist() for places in run(g, first, last)] == [[0, 0]] * 8 + [[2, 2]]


@pytest.mark.parametrize("rewrite", [True, False])
def test_a_max_pool_ignores_its_padding_and_keeps_nan(rewrite):
    image = np.full((1, 16, 6, 6), -INF, "float32")
    image[0, 1, 0, 0], image[0, 2, 3, 3], image[0, 3] = NAN, NAN, 1
    g = Builder()
    pooled = g.MaxPool(g.input(*image.shape, values=image), kernel_shape=[3, 3], pads=[1] * 4)
    padded = np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-INF)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    assert_array_equal(*run(g, pooled, rewrite=rewrite), windows.max((4, 5)))


def test_a_nan_reaches_the_scores_of_a_network_and_only_those_of_its_own_row():
    g = Builder()
    image, tokens = g.random((2, 16, 12, 12)), g.random((2, 1, 20, 16))
    image[0, 3, 5, 5] = tokens[0, 0, 7, 2] = NAN
    x = g.Conv(g.input(*image.shape, values=image), g.weights(16, 16, 3, 3), pads=[1] * 4)
    x = g.MaxPool(g.HardSwish(g.Clip(g.Relu(x), 0.0, 6.0)), kernel_shape=[2, 2], strides=[2, 2])
    scores = g.Softmax(g.MatMul(g.Flatten(g.GlobalMaxPool(x)), g.weights(16, 3)))
    q = g.input(*tokens.shape, values=tokens)
    weights = g.Softmax(g.MatMul(q, g.Transpose(q, perm=[0, 1, 3, 2])))
    attended = g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), q)

    scores, attended = run(g, scores, attended)
    assert np.isnan(scores).tolist() == [[True] * 3, [False] * 3]
    assert np.isnan(attended[0, ..., 2]).all()
    assert np.isfinite(attended[1]).all()


def test_nan_sorts_last_and_is_one_unique_value():
    g = Builder()
    x = g.input(7, values=[1, NAN, 5, 1, NAN, -INF, INF])
    values, first, inverse, counts = run(g, g.Unique(x, outputs=4))
    assert_array_equal(values, [-INF, 1, 5, INF, NAN])
    assert (first.tolist(), counts.tolist()) == ([5, 0, 2, 6, 1], [1, 2, 1, 1, 2])
    assert inverse.tolist() == [1, 4, 2, 1, 4, 0, 3]


def test_softplus_is_precise_far_below_zero_and_bfloat16_rounds():
    g, values = Builder(), np.linspace(-80, 20, 401, dtype="float32")
    wide = np.array([257, 259, 1 + 2**-8, 3.4e38, 1e-40, NAN, -INF], "float32")
    narrow = g.Cast(g.input(7, values=wide), to=TensorProto.BFLOAT16)
    soft, rounded = run(g, g.Softplus(g.input(401, values=values)), g.Cast(narrow, to=1))
    assert_allclose(soft, np.logaddexp(0, values.astype(float)), 5e-6)
    with np.errstate(over="ignore"):
        assert_array_equal(rounded, wide.astype(ml_dtypes.bfloat16).astype("float32"))


def test_a_product_with_a_mask_or_a_zero_keeps_nan():
    g = Builder()
    x = g.input("n", 16, values=np.full((2, 16), INF))
    zeros = g.ConstantOfShape(g.Shape(x))
    outputs = g.Mul(x, zeros), g.Mul(x, 0.0), g.Div(0.0, g.Sub(x, x)), g.Mul(g.Div(x, 0.0), zeros)
    assert np.isnan(run(g, outputs, dims={"n": (1, 4)}, n=2)).all()


def test_arithmetic_on_sizes_and_positions_wraps():
    g, n = Builder(), 300
    size = g.Squeeze(g.Shape(g.input("n")))
    small = g.Cast(size, to=TensorProto.INT32)
    factor, prime = (g.constant(number, "int32") for number in (1000003 * 1001, 10007))
    positions = g.Range(g.constant(0, "int32"), small, g.constant(1, "int32"))
    slots = g.Mod(g.Mul(positions, factor), prime)
    outputs = [
        g.Cast(g.Cast(size, to=TensorProto.UINT8), to=TensorProto.INT64),
        g.Less(g.Cast(size, to=TensorProto.INT8), g.constant(50, "int8")),
        g.Mod(g.Mul(small, factor), prime),
        g.Div(g.Mul(size, 2**62), 2**62),
        g.Gather(np.arange(10007), slots),
    ]
    hashes = np.arange(n + 1, dtype="int32") * np.int32(1000003 * 1001) % 10007
    results = [result.tolist() for result in run(g, outputs, dims={"n": (1, 1000)}, n=n)]
    assert results == [n % 256, True, hashes[n], 0, hashes[:n].tolist()]


def test_unsigned_integers_wrap():
    g, wanted, outputs = Builder(), [], []
    for dtype in ("uint8", "uint16", "uint32", "uint64"):
        a = np.array([0, 1, 200, np.iinfo(dtype).max] * 5, dtype)
        x, c = g.input(20, dtype=dtype, values=a), np.dtype(dtype).type(201)
        outputs += [
            g.Less(g.Add(x, g.constant(c)), x),
            g.Div(g.Sub(g.Mul(x, x), g.constant(c)), g.constant(c)),
        ]
        wanted += [a + c < a, (a * a - c) // c]
    for got, right in zip(run(g, outputs), wanted, strict=True):
        assert_array_equal(got, right, strict=True)


@pytest.mark.parametrize("side", [640, "side"])
def test_long_sums_of_equal_terms_stay_precise(side):
    g, page = Builder(), np.full((1, 1, 640, 640), 0.9, "float32")
    page[..., 60:90, 60:-60] = 0.1
    scales = np.linspace(0.5, 1.5, 16, dtype="float32").reshape(16, 1, 1, 1)
    x = g.Conv(given := g.input(1, 1, side, side, values=page), scales)
    ones, zeros, row = np.ones(16), np.zeros(16), g.Reshape(given, [1, -1])
    outputs = {
        "mean": g.GlobalAveragePool(x),
        "instance": g.InstanceNormalization(x, ones, zeros),
        "group": g.GroupNormalization(x, ones, zeros, num_groups=16),
        "length": g.ReduceL2(row),
        "softmax": g.Softmax(g.Transpose(row), axis=0),
    }
    if side == 640:
        outputs["pool"] = g.AveragePool(x, kernel_shape=[640, 640])
        outputs["layer"] = g.LayerNormalization(row, np.ones(page.size))
        outputs["dot"] = g.MatMul(row, np.full((page.size, 8), 0.7))
    dims = None if side == 640 else {"side": (1, 1024)}
    got = dict(zip(outputs, run(g, list(outputs.values()), dims=dims, side=640), strict=True))

    def normal(array):
        centred = array - array.mean((2, 3), keepdims=True)
        return centred / np.sqrt(centred.var((2, 3), keepdims=True) + 1e-5)

    exact = page.astype(float)
    image = exact * scales.reshape(1, 16, 1, 1)
    wanted = dict.fromkeys(("mean", "pool"), image.mean((2, 3)))
    wanted |= dict.fromkeys(("instance", "group"), normal(image)) | {"layer": normal(exact)}
    wanted |= {"length": np.linalg.norm(exact), "softmax": np.exp(exact) / np.exp(exact).sum()}
    wanted["dot"] = np.full(8, 0.7 * exact.sum())
    for name, result in got.items():
        assert_allclose(result.ravel(), np.ravel(wanted[name]), 3e-5, err_msg=name)
