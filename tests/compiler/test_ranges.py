"""One library for a range of sizes."""

import json

import numpy as np
import onnx
import pytest
from onnx_support import Builder, assert_agrees
from tvm_support import invoke, stock_database

import tunebook


def dense(g, x, inputs, outputs):
    return g.Add(g.MatMul(x, g.weights(inputs, outputs)), g.weights(outputs))


def test_every_count_of_rows_in_a_matmul_and_a_norm():
    g = Builder()
    x = g.Gelu(dense(g, g.input("batch", "n", 40), 40, 88))
    y = g.LayerNormalization(x, g.weights(88), g.weights(88))
    sizes = [{"batch": 1, "n": n} for n in range(15)] + [{"batch": 3, "n": 131}]
    outputs = dense(g, y, 88, 5), g.Softmax(y, axis=1), g.ReduceSum(g.Transpose(y), [1, 2])
    assert_agrees(g, outputs, dims={"batch": (1, 4), "n": (0, 200)}, at=sizes)


def test_convolutions_on_images_of_any_size():
    g = Builder()
    x = g.Relu(
        g.Conv(g.input("n", 3, "h", "w"), g.weights(32, 3, 3, 3), strides=[2, 2], pads=[1] * 4)
    )
    x = g.Add(x, g.Conv(x, g.weights(32, 32, 3, 3, scale=0.1), g.weights(32), pads=[1] * 4))
    x = g.Conv(x, g.weights(32, 1, 3, 3), group=32, pads=[1] * 4)
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
    x = g.ConvTranspose(
        g.Conv(x, g.weights(24, 8, 1, 1), group=4), g.weights(24, 16, 4, 4), strides=[2, 2]
    )
    x = g.Resize(x, "", [1.0, 1, 2, 2], mode="linear")
    sizes = [{"n": 1, "h": 8, "w": 9}, {"n": 3, "h": 37, "w": 20}]
    dims = {"n": (1, 8), "h": (8, 900), "w": (8, 900)}
    compiled = assert_agrees(g, x, g.GlobalAveragePool(x), dims=dims, at=sizes)
    assert any("winograd" in kernel.name for kernel in compiled.signature.kernels)


def test_kernels_fuse_where_every_size_is_a_formula():
    g = Builder()
    x = g.ConvTranspose(g.input(1, 16, "n"), g.weights(16, 16, 4), strides=[2], pads=[1, 1])
    y = g.Relu(g.Add(g.Conv(x, g.weights(16, 16, 3), g.weights(16), pads=[1, 1]), x))
    compiled = assert_agrees(g, y, dims={"n": (1, 50)}, at=[{"n": 1}, {"n": 37}])
    assert all("conv1d" in k.name for k in compiled.signature.kernels if "add" in k.name)


def test_weights_with_leading_ones_are_packed():
    g = Builder()
    y = g.MatMul(g.input(2, 3, "n", 24), g.weights(1, 1, 24, 37))
    wider = g.MatMul(g.input(5, 24), g.weights(1, 24, 37))
    assert_agrees(g, y, wider, dims={"n": (1, 50)}, at=[{"n": 1}, {"n": 37}])
    assert "(1, 1, 24, 37)" not in tunebook.prepare(g.model(y), dims={"n": 9}).script()


def test_sizes_that_do_not_fit_are_named():
    g = Builder()
    cache = g.Concat(g.input("past", 4), g.input(1, 4), axis=0)
    model = g.model(g.Mul(cache, g.input("past + 1", 1)))
    compiled = tunebook.compile(model, dims={"past": (0, 8)}, check=False)
    assert compiled(g.feeds(past=0))["t1_0"].shape == (1, 4)
    with pytest.raises(tunebook.TunebookError, match=r"'past' is 9 .* for 0 to 8"):
        compiled(g.feeds(past=9))
    with pytest.raises(tunebook.TunebookError, match=r"'past \+ 1' is 3 .* make it 5"):
        compiled(g.feeds(past=4) | {"x2": np.ones((3, 1), "float32")})


def test_two_dimensions_that_must_be_equal_are_compared_when_it_runs():
    g = Builder()
    model = g.model(g.Add(g.input("a", 4), g.input("b", 4)))
    compiled = tunebook.compile(model, dims={"a": (2, 9), "b": (2, 9)}, check=False)
    with pytest.raises(tunebook.TunebookError, match="the model failed"):
        compiled(g.feeds(a=8, b=3))


def test_a_range_is_tuned_at_fixed_sizes_and_shares_records_with_them(tmp_path):
    g, db = Builder(), tmp_path / "db"
    y = g.Relu(dense(g, g.input("n", 64), 64, 128))
    onnx.save(g.model(y), path := tmp_path / "m.onnx")
    invoke("tune", path, "--dim", "n=1..300", "--sizes", "n=24", "--db", db, "--trials", 3)
    (workload, *_) = (record.workload.mod for record in stock_database(db).get_all_tuning_records())
    assert [int(size) for size in workload["main"].params[0].shape] == [24, 64]
    for size in ("1..300", "48"):
        arguments = (
            "--dim",
            f"n={size}",
            "--db",
            db,
            "-o",
            tmp_path / "m.so",
            "--no-check",
            "--json",
        )
        (kernel,) = json.loads(invoke("compile", path, *arguments).stdout)["kernels"]
        assert kernel["source"] == "borrowed", kernel["note"]
    assert_agrees(g, y, dims={"n": (1, 300)}, at=[{"n": 1}, {"n": 299}], db=db)
    assert (
        "outside its range"
        in invoke("tune", path, "--dim", "n=1..9", "--sizes", "n=24", "--db", db, status=1).stderr
    )


def test_a_heavy_kernel_with_no_register_tile_is_named():
    g = Builder()
    model = g.model(g.MatMul(g.input(90000, "n"), g.input("n", 3)))
    with pytest.warns(UserWarning, match="matmul has 100.0% of the work and will be slow: no axis"):
        tunebook.compile(model, dims={"n": (1, 99)}, check=False)
