"""Sizes that vary, and that the graph or their names relate to one another."""

import numpy as np
import pytest
from onnx_support import Builder, assert_agrees

import tunebook
from tunebook import TunebookError


def test_a_pyramid_takes_every_size_at_which_its_levels_line_up():
    g = Builder()
    fine = g.Conv(g.input(1, 3, "h", "w"), g.weights(4, 3, 3, 3), pads=[1] * 4, strides=[2, 2])
    coarse = g.MaxPool(fine, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    enlarged = g.Resize(coarse, "", [1.0, 1, 2, 2])
    sizes = [{"h": 8, "w": 12}, {"h": 31, "w": 7}]
    dims = {"h": (4, 64), "w": (4, 64)}
    compiled = assert_agrees(g, g.Relu(g.Add(enlarged, fine)), dims=dims, at=sizes)
    with pytest.raises(TunebookError, match="sizes"):
        compiled(g.feeds(h=10, w=8))


def test_a_varying_size_of_one_broadcasts():
    g = Builder()
    x, y, z = g.input("n", 4), g.input("m", 4), g.input(2, "k")
    total = g.Add(x, y)
    outputs = g.Mul(total, x), g.Sub(z, g.weights(2, 3)), g.Shape(total)
    outputs += g.Expand(y, g.Shape(x)), g.MatMul(g.Unsqueeze(x, [1]), g.Unsqueeze(y, [2]))
    cases = [(1, 5, 1), (5, 1, 3), (3, 3, 1), (1, 1, 3), (0, 1, 1), (1, 0, 3)]
    sizes = [dict(zip("nmk", case, strict=True)) for case in cases]
    compiled = assert_agrees(g, outputs, dims=dict.fromkeys("nmk", (0, 8)), at=sizes)
    for n, m, k in (2, 3, 3), (0, 2, 3), (2, 2, 2), (2, 2, 0):
        with pytest.raises(TunebookError, match="sizes"):
            compiled(g.feeds(n=n, m=m, k=k))


def attention(g, x, mask):
    heads = g.Transpose(g.Reshape(x, [0, 0, 2, 16]), perm=[0, 2, 1, 3])
    scores = g.MatMul(heads, g.Transpose(heads, perm=[0, 1, 3, 2]))
    mixed = g.MatMul(g.Softmax(g.Add(scores, g.Unsqueeze(mask, [1, 2]))), heads)
    return g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), g.Shape(x))


def test_attention_stays_one_kernel_beside_a_mask_with_sizes_of_its_own():
    g = Builder()
    y = attention(g, g.input("batch", "length", 32), g.input("masks", "keys"))
    dims = dict.fromkeys(("batch", "length", "masks", "keys"), (1, 40))
    cases = [(3, 20, 3, 20), (3, 20, 1, 20), (2, 7, 2, 1), (1, 1, 1, 1)]
    sizes = [dict(zip(dims, case, strict=True)) for case in cases]
    compiled = assert_agrees(g, y, dims=dims, at=sizes)
    assert compiled.outputs[0].shape == ("batch", "length", 32)
    assert any(kernel.name == "attention" for kernel in compiled.signature.kernels)


def test_one_name_may_stand_for_two_sizes_unless_the_graph_relates_them():
    g = Builder()
    image, rows = g.input("None", "None"), g.input("None", 1)
    source, target, mask = (g.input("length") for _ in range(3))
    joined = g.Concat(g.Mul(source, mask), target, axis=0)
    shapes = {image: [(1, 9)] * 2, rows: [(1, 9), 1]}
    shapes |= dict.fromkeys((source, target, mask), ((1, 9),))
    compiled = tunebook.compile(g.model(g.Add(image, rows), joined), shapes=shapes, check=False)
    assert [entry.shape for entry in compiled.inputs[2:]] == [("length",), ("x3[0]",), ("length",)]
    a, b, c, d, e = arrays = [g.random(shape) for shape in ((5, 9), (1, 1), 3, 7, 3)]
    total, joined = compiled(*arrays).values()
    np.testing.assert_array_equal(total, a + b)
    np.testing.assert_array_equal(joined, np.concatenate([c * e, d]))


def test_a_hyphen_in_a_name_is_a_minus_only_between_dimensions():
    g = Builder()
    model = g.model(g.Neg(g.input("batch-size", "n", "n-1")))
    compiled = tunebook.compile(model, dims={"n": 3}, check=False)
    assert compiled.inputs[0].shape == ("batch-size", 3, 2)
    compiled = tunebook.compile(model, dims={"batch-size": (1, 4), "n": 3}, check=False)
    assert compiled.inputs[0].shape == ("batch-size", 3, 2)


def test_a_range_that_starts_below_a_window_is_tuned_above_it(tmp_path):
    g = Builder()
    y = g.Conv(g.input(1, 3, "h", 32), g.weights(8, 3, 32, 16), strides=[16, 16])
    model, dims = g.model(g.Relu(y)), {"h": (1, 224)}
    tunebook.tune(model, dims=dims, db=tmp_path, trials=1)
    compiled = assert_agrees(g, g.Relu(y), dims=dims, db=tmp_path, at=[{"h": 32}, {"h": 100}])
    for height in 1, 31:
        with pytest.raises(TunebookError, match="window"):
            compiled(g.feeds(h=height))
