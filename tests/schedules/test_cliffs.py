"""Kinds of kernel that once ran far below their limit keep their fast form, and stay right."""

import re

import numpy as np
import pytest
from foreign_kernels import assembly_of, only_kernel
from onnx_support import Builder, assert_agrees

import tunebook

TARGET = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"


def kernel_names(compiled):
    return [kernel.name for kernel in compiled.signature.kernels]


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("length", [40, 70])
def test_a_convolution_with_a_long_sum_keeps_float32_accumulators(groups, length):
    g = Builder()
    y = g.Conv(g.input(1, 64, length), g.weights(32, 64 // groups, 40), group=groups)
    assert_agrees(g, y)
    assert "float64" not in tunebook.prepare(g.model(y)).script()


def test_a_join_at_whole_vectors_is_not_made_element_by_element():
    g = Builder()
    x = g.input(40, 24)
    y = g.Div(g.Concat(x, g.weights(40, 96), x, axis=1), g.weights(144))
    kernel, _ = only_kernel(g.model(y), TARGET, np.ones((40, 24), "float32"))
    assert set(re.findall(r"vdiv\w+", assembly_of(kernel))) == {"vdivps"}


@pytest.mark.parametrize("length", [19, (1, 70)])
def test_joins_and_pads_whose_borders_fall_inside_vectors(length):
    g = Builder()
    joined = g.Concat(g.input(5, 3), g.input(5, "n"), g.input(5, 29), g.input(5, "n"), axis=1)
    y = g.Sigmoid(g.Pad(joined, [0, 9, 0, 13]))
    sizes = [{}] if length == 19 else [{"n": n} for n in (1, 5, 16, 61)]
    assert_agrees(g, y, dims={"n": length}, at=sizes)


@pytest.mark.parametrize("batch", [2, (1, 3)])
def test_tokens_become_an_image_and_tokens_again_with_no_transpose(batch):
    g = Builder()
    image = g.Reshape(g.Transpose(g.Relu(g.input("n", 30, 16)), perm=[0, 2, 1]), [0, 16, 5, 6])
    larger = g.Resize(image, "", [1.0, 1.0, 2.0, 2.0], mode="linear")
    mixed = g.Conv(larger, g.weights(24, 16, 2, 2))
    tokens = g.Tanh(g.Transpose(g.Reshape(mixed, [0, 24, -1]), perm=[0, 2, 1]))
    compiled = assert_agrees(g, tokens, dims={"n": batch}, at=[{"n": 2}])
    assert not any("transpose" in name for name in kernel_names(compiled))


def test_an_einsum_does_not_transpose_its_largest_operand():
    g = Builder()
    y = g.Einsum(g.input(1, 8, 20, 64), g.input(20, 50, 64), equation="bhqd,qkd->bhqk")
    assert_agrees(g, y)
    assert "(20, 64, 50)" not in tunebook.prepare(g.model(y)).script()
