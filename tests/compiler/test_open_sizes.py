"""Dimensions that are given no size, and inputs that only some branches read."""

import json

import numpy as np
import onnx
import pytest
import tvm
from onnx_support import Builder, assert_agrees, session
from tvm import relax
from tvm_support import invoke

import tunebook
from tunebook import TunebookError
from tunebook._check.open_sizes import modest_sizes
from tunebook._compiler.prepared import prepare_all
from tunebook._compiler.ranges import sampled
from tunebook._runtime.signature import Signature, TensorInfo
from tunebook._runtime.sizes import LARGEST
from tunebook._tvm import targets


def test_a_model_takes_any_size_and_its_shape_arithmetic_is_followed():
    g = Builder()
    x, other = g.input("batch", "length", 32), g.input("length")
    sizes = g.Cast(g.Shape(x), to=onnx.TensorProto.INT32)
    count = g.Cast(g.Div(g.ReduceProd(sizes), g.constant(32, "int32")), to=onnx.TensorProto.INT64)
    rows = g.Reshape(x, g.Concat(count, [32], axis=0), allowzero=1)
    at = [{"batch": b, "length": n} for b, n in ((1, 1), (3, 7), (2, 0), (1, 70_001))]
    compiled = assert_agrees(g, g.Softmax(g.MatMul(rows, g.weights(32, 24))), g.Neg(other), at=at)
    assert len(compiled.signature.kernels) <= 4
    # The graph does not relate the two, so their common name binds nothing.
    outputs = compiled(np.ones((1, 2, 32), "float32"), np.ones(9, "float32"))
    assert [len(output) for output in outputs.values()] == [2, 9]


def test_an_image_is_checked_timed_and_described_with_no_sizes(tmp_path):
    g = Builder()
    image = g.Conv(g.input("n", "channels", None, None), g.weights(8, 3, 3, 3))
    model = g.model(g.MaxPool(image, kernel_shape=[2, 2], strides=[2, 2]))
    onnx.save(model, tmp_path / "net.onnx")
    said = invoke("compile", tmp_path / "net.onnx", "-o", library := tmp_path / "net.so").stdout
    assert "It matches ONNX Runtime" in said
    assert "Sizes: n=any, x0[2]=any, x0[3]=any" in invoke("info", library).stdout
    assert json.loads(invoke("info", library, "--json").stdout)["bounds"]["n"] == [0, None]
    timed = json.loads(invoke("run", library, "--repeat", 1, "--json").stdout)
    assert list(timed["outputs"].values()) == [[1, 8, 111, 111]]
    for side in range(4):
        with pytest.raises(TunebookError, match="the model failed"):
            tunebook.load(library)(np.ones((1, 3, side, 40), "float32"))


def test_a_reshape_of_halved_sides_copies_nothing():
    g = Builder()
    x = g.input("n", 8, "height", "width")
    small = g.Conv(x, g.weights(16, 8, 3, 3), strides=[2, 2], pads=[1] * 4)
    flat = g.Reshape(small, [0, 16, -1])
    at = [{"n": 2, "height": 9, "width": 14}, {"n": 1, "height": 1, "width": 1}]
    compiled = assert_agrees(g, flat, g.Softmax(flat, axis=1), g.Reshape(x, [0, 8, -1]), at=at)
    assert not [kernel.name for kernel in compiled.signature.kernels if "reshape" in kernel.name]


def test_the_check_finds_the_sizes_that_a_model_needs():
    def found(shapes, runs):
        inputs = tuple(TensorInfo(str(n), shape) for n, shape in enumerate(shapes))
        bounds = {n: (0, LARGEST) for shape in shapes for n in shape if isinstance(n, str)}
        signature = Signature(inputs, (), None, {}, bounds=bounds)
        return [s for s in modest_sizes(signature, lambda s: runs(**s) or None) if runs(**s)]

    decoder = [("b", "new"), ("b", "total"), ("b", 4, "past", 8)]
    assert len(found(decoder, lambda b, new, total, past: total == new + past)) == 3
    assert found([("b", 3, "h", "w")], lambda b, h, w: h == w == 224)
    assert found([("b", "samples")], lambda b, samples: samples > 2000)


def test_an_error_is_measured_at_sizes_that_the_model_takes():
    g = Builder()
    hidden = g.MatMul(g.input("batch", "length", 256), g.weights(256, 256))
    compiled = tunebook.compile(g.model(g.Add(hidden, g.weights(77, 256))), max_error=0.01)
    assert compiled.check.status == "passed"
    assert compiled.precision.error < 0.01


@pytest.mark.parametrize("dims", [None, {"batch": 2, "past": (1, 9), "source": 6}])
def test_an_input_that_the_branch_never_reads_may_have_any_shape(dims):
    g, first, later = Builder(), Builder(prefix="first"), Builder(prefix="later")
    x, source = g.input("batch", 1, 8), g.input("batch", "source", 8)
    past, kept = g.input("batch", "past", 8), g.input("batch", "source", 8)
    uses_cache = g.input(1, dtype="bool")
    otherwise = first.graph(first.Neg(x), first.MatMul(source, first.weights(8, 8)))
    then = later.graph(later.Concat(past, x, axis=1), later.Add(kept, x))
    model = g.model(g.If(uses_cache, then_branch=then, else_branch=otherwise, outputs=2))
    compiled, reference = tunebook.compile(model, dims=dims), session(model)
    assert compiled.check.status == "passed"
    assert compiled.inputs[2].shape[1:] == ("past", 8)
    machine, feeds = relax.VirtualMachine(compiled, tvm.cpu()), g.feeds(batch=2, past=3, source=6)
    for flag, unread in (False, [past, kept]), (True, [source]):
        feeds[uses_cache] = np.array([flag])
        wanted = reference.run(None, feeds)
        for shape in (2, 0, 8), (1, 77, 3), (0,):
            given = feeds | dict.fromkeys(unread, np.zeros(shape, "float32"))
            in_stock = machine["main"](*map(tvm.runtime.tensor, given.values()))
            for ours, stock, theirs in zip(compiled(given).values(), in_stock, wanted, strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-5)
                np.testing.assert_array_equal(ours, stock.numpy())
    for shape in [(2, 3, 7), (3, 3, 8), (2, 8), *[(2, 10, 8), (2, 0, 8)] * bool(dims)]:
        with pytest.raises(TunebookError, match="input 'x2'"):
            compiled(feeds | {past: np.zeros(shape, "float32")})


def test_a_wrong_size_is_reported_in_a_few_lines_with_the_first_misfit_first():
    g = Builder()
    x = g.input("length")
    model = g.model([g.Add(x, g.weights(size)) for size in range(70, 7, -1)])
    with pytest.raises(TunebookError) as caught:
        tunebook.compile(model, dims={"length": 3})
    lines = str(caught.value).splitlines()
    assert len(lines) <= 6
    assert "3 and 70 do not broadcast" in lines[0]


def test_a_node_that_needs_a_fixed_size_says_how_to_give_one():
    g = Builder()
    with pytest.raises(TunebookError, match=r"Or fix a size with --dim .* These vary: length"):
        tunebook.prepare(g.model(g.Squeeze(g.input("length", 1))))


def test_sizes_that_follow_a_slice_of_a_table_can_be_tuned():
    g = Builder()
    x = g.input("n", 16)
    positions = g.Slice(g.weights(512, 16), [0], g.Slice(g.Shape(x), [0], [1]))
    model = g.model(g.MatMul(g.Add(x, positions), g.weights(16, 24)))
    (prepared,) = prepare_all([model], targets.resolve(), None, True, None).models
    fixed, samples = sampled(prepared, {"n": 40})
    shapes = [int(n) for n in fixed.mod[samples["matmul"]].params[-1].shape]
    assert shapes == [40, 24]
