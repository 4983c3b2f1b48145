"""Layers with short sums get other defaults without AVX-512, whatever this machine has itself."""

import pytest
from foreign_kernels import runs_here
from onnx_support import Builder, assert_agrees

TARGETS = list(filter(runs_here, ["llvm -mcpu=haswell", "llvm -mcpu=x86-64"]))


@pytest.mark.parametrize("target", TARGETS)
def test_a_mobile_networks_first_layers_are_right_at_the_edges_of_an_odd_image(target):
    g = Builder()
    first = g.Conv(g.input(1, 3, 75, 67), g.weights(16, 3, 3, 3), pads=[1] * 4, strides=[2, 2])
    wide = g.Conv(g.Relu(first), g.weights(44, 16, 1, 1), g.weights(44))
    windows = g.Conv(wide, g.weights(44, 1, 5, 5), group=44, pads=[2, 1, 0, 2], strides=[1, 2])
    pooled = g.MaxPool(g.Neg(g.Abs(first)), kernel_shape=[3, 3], pads=[1] * 4)
    tokens = g.MatMul(g.input(2, 515, 20), g.weights(20, 36))
    assert_agrees(g, windows, pooled, tokens, target=target)
