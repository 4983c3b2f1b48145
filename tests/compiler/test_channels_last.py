"""Operators after a convolution compute what they do in the graph as it was given."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm_support import HOST, Net, onnx_outputs, relax_model, run_executable

import tunebook
from tunebook._compiler.passes import channels_last
from tunebook._ir.calls import calls, op_name, shape_of

op, nn = relax.op, relax.op.nn
RNG = np.random.default_rng(0)


def weights(*shape):
    return relax.const(RNG.normal(size=shape).astype("float32"))


#: Each takes the result of a convolution with 6 channels, and the model's input, which has 3.
FOLLOWING = {
    "add": lambda y, x: op.add(op.sum(x, [0, 1]), y),
    "where": lambda y, x: op.where(op.less(y, weights(6, 1, 1)), y, relax.const(2.0)),
    "clip": lambda y, x: op.clip(y, -0.5, 0.5),
    "mean": lambda y, x: op.mean(y, [-1, 2], keepdims=True),
    "max": lambda y, x: op.max(y, [2]),
    "concat": lambda y, x: op.concat([y, x, y], -3),
    "image.resize2d": lambda y, x: op.image.resize2d(y, (5, 9)),
    "nn.adaptive_avg_pool2d": lambda y, x: nn.adaptive_avg_pool2d(y, (2, 1)),
    "nn.avg_pool2d": lambda y, x: nn.avg_pool2d(y, (2, 3), padding=(1, 0, 0, 1)),
    "nn.conv2d": lambda y, x: nn.conv2d(y, weights(4, 3, 2, 3), strides=(2, 1), groups=2),
    "nn.max_pool2d": lambda y, x: nn.max_pool2d(y, (3, 2), strides=(1, 2)),
    "nn.pad": lambda y, x: nn.pad(y, [0, 1, 2, 0, 0, 3, 1, 0], pad_value=7.0),
    "nn.prelu": lambda y, x: nn.prelu(y, weights(6)),
    "nn.softmax": lambda y, x: nn.softmax(y, 2),
    "permute_dims": lambda y, x: op.permute_dims(y, [3, 0, -3, 2]),
    "squeeze": lambda y, x: op.squeeze(op.min(y, [2], keepdims=True), [2]),
    "strided_slice": lambda y, x: op.strided_slice(y, [1, 3], [1, 0], [6, 3], [2, 1]),
}


def after_convolution(shape, *makers):
    def build(builder, x):
        y = builder.emit(nn.conv2d(x, weights(6, 3, 3, 3), padding=(1, 1)))
        return [builder.emit(make(y, x)) for make in makers]

    return relax_model(build, (shape, "float32"))


def assert_as_stock(mod, *shapes):
    ours, stock = tunebook.compile(mod, target=HOST), tvm.compile(mod, "llvm")
    for shape in shapes:
        x = RNG.normal(size=shape).astype("float32")
        pairs = zip(run_executable(ours, x), run_executable(stock, x), strict=True)
        for number, (found, expected) in enumerate(pairs):
            np.testing.assert_allclose(found, expected, atol=1e-4, strict=True, err_msg=str(number))


def test_every_kind_of_entry_is_tried():
    entries = channels_last._OPERATORS
    assert {entries[name] for name in FOLLOWING} == set(entries.values())
    assert all(tvm.ir.Op.get(f"relax.{name}") for name in entries)


@pytest.mark.parametrize("name", FOLLOWING)
def test_a_listed_operator_reads_the_convolution_with_channels_last(name):
    mod = channels_last.channels_last(after_convolution([2, 3, 7, 8], FOLLOWING[name]), HOST)
    mod = relax.transform.DeadCodeElimination()(mod)
    transposed = [shape_of(call) for call in calls(mod) if op_name(call) == "permute_dims"]
    assert [2, 6, 7, 8] not in transposed[:-1]


def test_listed_operators_are_right_at_any_batch_height_and_width():
    mod = after_convolution(["n", 3, "h", "w"], *FOLLOWING.values())
    assert_as_stock(mod, (2, 3, 7, 8), (1, 3, 6, 6))


def test_other_operators_get_the_layout_of_the_model():
    others = [
        lambda y, x: nn.rms_norm(y, weights(6, 6, 6), [1, 2, 3]),
        lambda y, x: op.repeat(y, 2, 1),
        lambda y, x: op.stack([y, y], 2),
        lambda y, x: op.add(y, weights(2, 1, 6, 1, 1)),
        lambda y, x: nn.conv3d(op.expand_dims(y, 2), weights(2, 6, 1, 2, 2)),
    ]
    assert_as_stock(after_convolution([1, 3, 6, 6], *others), (1, 3, 6, 6))


def test_a_norm_a_transposed_convolution_and_a_sum_match_onnx_runtime():
    net = Net(x=[1, 3, 3, 4])
    y = net.op("Conv", "x", net.weights(2, 3, 1, 1))
    model = net.model(
        net.op("LayerNormalization", y, net.weights(2, 3, 4), net.weights(2, 3, 4), axis=1),
        net.op("ConvTranspose", y, net.weights(2, 2, 2, 2), strides=[2, 2]),
        net.op("Sum", y, net.op("Relu", y)),
    )
    x = RNG.normal(size=(1, 3, 3, 4)).astype("float32")
    found = run_executable(tunebook.compile(model, target=HOST, check=False), x)
    for ours, theirs in zip(found, onnx_outputs(model, {"x": x}), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
