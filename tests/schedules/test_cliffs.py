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


@pytest.mark.parametrize("channels", [5, 13, 58])
@pytest.mark.parametrize("side", [9, (3, 12)])
def test_windows_over_channels_that_are_not_whole_vectors(channels, side):
    g = Builder()
    x = g.Conv(g.input(2, 4, "n", 7), g.weights(channels, 4, 1, 1))
    filters = g.weights(channels, 1, 3, 3), g.weights(channels)
    deep = g.Relu(g.Conv(x, *filters, group=channels, pads=[1] * 4, strides=[2, 1]))
    pooled = g.MaxPool(x, kernel_shape=[2, 3], pads=[1] * 4)
    assert_agrees(
        g, deep, pooled, dims={"n": side}, at=[{}] if side == 9 else [{"n": 3}, {"n": 10}]
    )


def test_the_tail_of_a_line_is_a_vector_too():
    g = Builder()
    y = g.Div(g.input(40, 20), g.weights(20))
    kernel, _ = only_kernel(g.model(y), TARGET, np.ones((40, 20), "float32"))
    assert set(re.findall(r"vdiv\w+", assembly_of(kernel))) == {"vdivps"}


def test_taps_that_meet_only_padding_are_left_out():
    g = Builder()
    image, clip = g.input(2, 32, 7, 9), g.input(1, 16, 1, 5, 5)
    windows = [
        {"dilations": [gap, gap], "pads": pads, "strides": [stride, stride]}
        for gap, pads, stride in [
            (8, [8] * 4, 1),
            (12, [12] * 4, 1),
            (4, [4] * 4, 1),
            (5, [9, 2, 3, 11], 2),
            (9, [14, 0, 9, 20], 3),
        ]
    ]
    results = [g.Conv(image, g.weights(24, 32, 3, 3), **window) for window in windows]
    results.append(g.Conv(clip, g.weights(8, 16, 3, 1, 1), pads=[1, 0, 0] * 2))
    kernels = assert_agrees(g, results).signature.kernels
    (widest,) = (kernel for kernel in kernels if "Conv1" in kernel.nodes and kernel.work["flops"])
    assert widest.work["flops"] == 2 * (2 * 7 * 9) * 32 * 24


@pytest.mark.filterwarnings("error:.*will be slow")
def test_a_matmul_whose_columns_vary_has_a_register_tile():
    g = Builder()
    x, y = g.input(2, "m", "k"), g.input(2, "k", "n")
    scores = g.Tanh(g.MatMul(g.input("m", 48), g.Transpose(g.input("n", 48))))
    sizes = [(1, 1, 1), (7, 3, 5), (13, 20, 8), (5, 9, 17), (160, 33, 75)]
    at = [dict(zip("mkn", own, strict=True)) for own in sizes]
    assert_agrees(g, g.MatMul(x, y), scores, dims=dict.fromkeys("mkn", (1, 600)), at=at)


@pytest.mark.parametrize("way", ["winograd 4 in one kernel", "winograd 2 in three kernels"])
@pytest.mark.parametrize("side", [10, (4, 14)])
def test_winograd_takes_videos_and_any_channels(way, side, monkeypatch):
    monkeypatch.setattr("tunebook._kernels.winograd.carving.ask", lambda *_: way)
    g = Builder()
    image, clip = g.input(2, 26, "n", 7), g.input(2, 18, 5, "n", 6)
    flat = g.Conv(image, g.weights(38, 26, 3, 3), g.weights(38), pads=[1] * 4)
    gated = g.Add(g.Mul(flat, g.Sigmoid(flat)), g.input(2, 38, "n", 7))
    deep = g.Conv(clip, g.weights(17, 18, 3, 3, 3), pads=[2, 1, 0, 1, 1, 2], strides=[2, 1, 1])
    at = [{}] if side == 10 else [{"n": 4}, {"n": 13}]
    names = kernel_names(assert_agrees(g, gated, g.Relu(deep), dims={"n": side}, at=at))
    assert not any("conv3d" in name for name in names)
    if "one" in way:
        assert any("winograd" in name and "sigmoid" in name for name in names)


def test_images_are_sampled_with_channels_last():
    g = Builder()
    image, count = g.input(2, 19, 9, 11), 5
    corners = g.rng.uniform(-3, 8, (count, 2))
    boxes = g.input(
        count, 4, values=np.hstack([corners, corners + g.rng.uniform(1, 9, (count, 2))])
    )
    regions = image, boxes, g.indices(count, below=2)
    cells = {"output_height": 3, "output_width": 2}
    results = [g.RoiAlign(*regions, **cells), g.RoiAlign(*regions, sampling_ratio=2, **cells)]
    results.append(g.GridSample(image, g.Mul(g.input(2, 4, 5, 2), 1.2)))
    results.append(g.Resize(image, "", [1.0, 1.0, 4.0, 3.0], mode="linear"))
    assert_agrees(g, results)


def test_expanded_indices_are_never_written_out():
    g = Builder()
    x, order = (
        g.input("n", 6, 3, 5),
        g.input(4, 1, 1, 1, dtype="int64", values=[[[[n]]] for n in (3, 0, -1, 1)]),
    )
    places = g.Expand(order, [4, 6, 3, 5])
    moved = g.ScatterElements(g.Mul(x, x), places, g.GatherElements(g.Neg(x), places))
    compiled = assert_agrees(g, moved, dims={"n": (5, 9)}, at=[{"n": 5}, {"n": 8}])
    assert not any("broadcast" in name for name in kernel_names(compiled))


@pytest.mark.parametrize("batch", [1, (1, 3)])
def test_shuffles_of_channels_end_in_the_weights_of_convolutions(batch):
    g = Builder()
    x = g.Conv(g.input("n", 4, 5, 6), g.weights(24, 4, 1, 1))
    for groups in 2, 3, 2:
        apart = g.Transpose(g.Reshape(x, [0, groups, -1, 5, 6]), perm=[0, 2, 1, 3, 4])
        kept, changed = g.Split(g.Reshape(apart, [0, 24, 5, 6]), [10, 14], axis=1, outputs=2)
        x = g.Concat(kept, g.Relu(g.Conv(changed, g.weights(14, 14, 1, 1))), axis=1)
    y, sizes = (
        g.Conv(x, g.weights(8, 24, 1, 1)),
        {"dims": {"n": batch}, "at": [{} if batch == 1 else {"n": 2}]},
    )
    assert not any("shuffle" in name for name in kernel_names(assert_agrees(g, y, **sizes)))
    assert_agrees(g, x, g.Conv(x, g.weights(24, 1, 3, 3), group=24), **sizes)


def test_a_library_that_is_built_for_one_thread_can_use_more(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_DUMP_IR", str(tmp_path))
    g = Builder()
    tunebook.compile(g.model(g.MatMul(g.input(64, 64), g.weights(64, 64))), threads=1, check=False)
    (written,) = tmp_path.glob("*write_loops*")
    assert "T.parallel" in written.read_text()
