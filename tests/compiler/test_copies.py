"""Copies fold into the kernels beside them, and large images take the rewrites made for them."""

import pytest
from onnx_support import Builder, assert_agrees


def kernel_names(compiled):
    return " ".join(kernel.name for kernel in compiled.signature.kernels)


@pytest.mark.parametrize(
    ("size", "stride", "kernel"), [((7, 9), 2, "conv2d"), ((57, 61), 1, "whole")]
)
def test_a_convolution_reads_through_slices_joins_pads_and_enlargements(size, stride, kernel):
    g = Builder()
    small = g.Conv(g.input(1, 3, *size), g.weights(48, 3, 1, 1))
    large = g.Conv(g.input(1, 3, *(2 * n for n in size)), g.weights(16, 3, 1, 1))
    enlarged = g.Resize(g.Slice(small, [8], [40], [1]), "", [1.0, 1, 2, 2])
    padded = g.Pad(g.Concat(enlarged, large, axis=1), [0, 0, 1, 0, 0, 0, 2, 1], 0.5)
    y = g.Conv(padded, g.weights(48, 48, 3, 3, scale=0.1), pads=[0, 1, 1, 1], strides=[stride] * 2)
    names = kernel_names(assert_agrees(g, y))
    assert kernel in names
    assert not any(word in names for word in ("slice", "concat", "pad", "resize"))


def test_large_transposes_and_the_reshapes_after_them():
    g = Builder()
    x = g.input(2, 37, 21, 43)
    turned = [g.Transpose(x, perm=order) for order in ([0, 3, 1, 2], [3, 2, 0, 1])]
    joined = g.Concat(g.Reshape(turned[0], [2, 43, -1]), g.input(2, 43, 5), axis=2)
    names = kernel_names(assert_agrees(g, g.Sigmoid(joined), turned[1]))
    assert "reshape" not in names


def test_a_model_that_keeps_channels_last_itself_gets_no_transposes_inside():
    g = Builder()
    x = g.Transpose(g.input(1, 6, 6, 16), perm=[0, 3, 1, 2])
    y = g.Transpose(g.Conv(x, g.weights(16, 1, 3, 3), group=16, pads=[1] * 4), perm=[0, 2, 3, 1])
    y = g.Transpose(g.MatMul(y, g.weights(16, 16)), perm=[0, 3, 1, 2])
    y = g.Transpose(g.Add(x, g.Mul(y, g.weights(16, 1, 1))), perm=[0, 2, 3, 1])
    assert "transpose" not in kernel_names(assert_agrees(g, y))


@pytest.mark.filterwarnings("error:.*will be slow")
def test_a_convolution_keeps_its_tiles_when_its_shortcut_is_fused_before_it():
    g = Builder()
    x = g.Relu(g.Conv(g.input(1, 3, 28, 28), g.weights(128, 3, 1, 1)))
    other = g.Conv(
        g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]),
        g.weights(256, 128, 3, 3),
        g.weights(256),
        pads=[1] * 4,
    )
    y = g.Add(other, g.Conv(x, g.weights(256, 128, 1, 1), g.weights(256), strides=[2, 2]))
    assert "fused_add_conv2d" in kernel_names(assert_agrees(g, y))
