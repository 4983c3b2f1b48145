"""Integer kernels give exactly NumPy's sums, with every kind of dot product that can be run."""

import itertools

import numpy as np
import pytest
import tvm
from foreign_kernels import assembly_of, needs_cross_tools, only_kernel, run_kernel, runs_here
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_support import Builder

import tunebook

BYTES = st.sampled_from(["uint8", "int8"])
#: With AVX-512 or AVX2 or neither, whatever this machine has itself.
TARGETS = [None, *filter(runs_here, ["llvm -mcpu=haswell", "llvm -mcpu=x86-64"])]
KINDS = ("7 bits", "a few large", "extremes", "any")


def drawn(rng, shape, dtype, kind):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if kind == "extremes":
        return rng.choice([low, high, high], shape).astype(dtype)
    if kind == "any":
        return rng.integers(low, high, shape, dtype, endpoint=True)
    values = rng.choice([-64, 64, 64, 3], shape)
    if kind == "a few large":
        values.flat[rng.integers(0, values.size, 3)] = 127, -128, 100
    return (values + low + 128).astype(dtype)


def zero_point(rng, dtype, kind, shape=()):
    """Weights of 7 bits, or with a few large ones, keep that kind about their zero point."""
    if kind in KINDS[:2]:
        return np.full(shape, np.iinfo(dtype).min + 128, dtype)
    return drawn(rng, shape, dtype, kind)


def call(g, output, target, dims=None):
    compiled = tunebook.compile(g.model(output), target=target, dims=dims, check=False, threads=2)
    names = [kernel.name for kernel in compiled.signature.kernels]
    assert any("integer_" in name for name in names), names
    return lambda feeds: next(iter(compiled(feeds).values()))


@settings(max_examples=10)
@given(
    st.tuples(st.integers(1, 40), st.sampled_from([1, 7, 64, 130, 304]), st.integers(1, 90)),
    st.tuples(BYTES, BYTES, st.sampled_from(KINDS)),
    st.sampled_from(["constant", "computed", "by row", "ranged"]),
    st.sampled_from(TARGETS),
)
def test_a_matmul_is_exact(sizes, types, zero_kind, target):
    (rows, depth, columns), (of_data, of_weights, kind), g = sizes, types, Builder()
    weights = drawn(g.rng, (depth, columns), of_weights, kind)
    weight_zero = zero_point(g.rng, of_weights, kind, (columns,))
    zero = drawn(g.rng, (rows,) if zero_kind == "by row" else (), of_data, "any")
    x = g.input("n" if zero_kind == "ranged" else rows, depth, dtype=of_data)
    given_zero = g.input(dtype=of_data) if zero_kind == "computed" else zero
    output = g.MatMulInteger(x, weights, given_zero, weight_zero)
    run = call(g, output, target, {"n": (1, 40)} if zero_kind == "ranged" else None)
    for data_kind in ("extremes", "any"):
        data = drawn(g.rng, (rows, depth), of_data, data_kind)
        wanted = (data.astype(int) - zero[..., None]) @ (weights.astype(int) - weight_zero)
        feeds = dict(zip(g.inputs, (data, zero), strict=False))
        np.testing.assert_array_equal(run(feeds), wanted)


def convolved(image, weights, groups, stride, dilation, pads):
    image = np.pad(image, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    spans = [(size - 1) * dilation + 1 for size in weights.shape[2:]]
    windows = np.lib.stride_tricks.sliding_window_view(image, spans, (2, 3))
    windows = windows[:, :, ::stride, ::stride, ::dilation, ::dilation]
    parts = zip(np.split(windows, groups, 1), np.split(weights, groups), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *part) for part in parts], 1)


@settings(max_examples=12)
@given(
    # Groups, and the input and output channels of each.
    st.sampled_from([(1, 3, 20), (1, 64, 35), (2, 6, 16), (4, 5, 3), (24, 1, 1), (7, 1, 1)]),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(1, 2)),
    st.lists(st.integers(0, 2), min_size=4, max_size=4),
    st.tuples(BYTES, BYTES, st.sampled_from(KINDS)),
    st.sampled_from(["constant", "computed", "ranged"]),
    st.sampled_from(TARGETS),
)
def test_a_convolution_is_exact(channels, window, pads, types, zero_kind, target):
    (groups, depth, each), (*size, stride, dilation) = channels, window
    (of_data, of_weights, kind), g = types, Builder()
    weights = drawn(g.rng, (groups * each, depth, *size), of_weights, kind)
    zero, weight_zero = drawn(g.rng, (), of_data, "any"), zero_point(g.rng, of_weights, kind)
    x = g.input(2, groups * depth, 7, "w" if zero_kind == "ranged" else 9, dtype=of_data)
    given_zero = g.input(dtype=of_data) if zero_kind == "computed" else zero
    attributes = {"group": groups, "strides": [stride] * 2, "dilations": [dilation] * 2}
    output = g.ConvInteger(x, weights, given_zero, weight_zero, pads=pads, **attributes)
    run = call(g, output, target, {"w": (5, 20)} if zero_kind == "ranged" else None)
    for data_kind in ("extremes", "any"):
        image = drawn(g.rng, (2, groups * depth, 7, 9), of_data, data_kind)
        operands = image.astype(int) - zero, weights.astype(int) - weight_zero
        feeds = dict(zip(g.inputs, (image, zero), strict=False))
        np.testing.assert_array_equal(
            run(feeds), convolved(*operands, groups, stride, dilation, pads)
        )


def one_matmul(kind, target):
    """Return the one kernel of a matmul, its arguments, and the sums that it must give."""
    g = Builder()
    data, weights = (
        drawn(g.rng, (13, 192), "uint8", "extremes"),
        drawn(g.rng, (192, 80), "int8", kind),
    )
    output = g.MatMulInteger(g.input(13, 192, dtype="uint8"), weights)
    return *only_kernel(g.model(output), target, data), data.astype(int) @ weights


@pytest.mark.parametrize(
    ("processor", "kind", "used", "unused"),
    [
        *((cpu, "extremes", "vpdpbusd", "vpmadd") for cpu in ("cascadelake", "alderlake")),
        *(
            (cpu, *case)
            for cpu, case in itertools.product(
                ("skylake-avx512", "haswell"),
                [
                    ("7 bits", "vpmaddubsw", "vpmovsxbw"),
                    ("a few large", "vpmaddubsw", "vpmovsxbw"),
                    ("extremes", "vpmaddwd", "vpmaddubsw"),
                ],
            )
        ),
    ],
)
def test_x86_uses_the_fastest_instruction_that_cannot_saturate(processor, kind, used, unused):
    target = f"llvm -mtriple=x86_64-linux-gnu -mcpu={processor}"
    kernel, arguments, wanted = one_matmul(kind, target)
    assert used in assembly_of(kernel)
    assert unused not in assembly_of(kernel)
    if runs_here(target):
        tensors = [tvm.runtime.tensor(array) for array in arguments]
        kernel(*tensors)
        np.testing.assert_array_equal(tensors[-1].numpy(), wanted)


@needs_cross_tools
@pytest.mark.parametrize(
    ("processor", "used"),
    [("neoverse-n1", "sdot"), ("neoverse-v1", "usdot"), ("cortex-a72", "smlal")],
)
def test_arm_is_exact_with_its_own_instructions(arm_runner, tmp_path, processor, used):
    target = f"llvm -mtriple=aarch64-linux-gnu -mcpu={processor}"
    kernel, arguments, wanted = one_matmul("extremes", target)
    assert f"\t{used}" in assembly_of(kernel)
    found = run_kernel(arm_runner, kernel, target, arguments, tmp_path)
    np.testing.assert_array_equal(found[-1], wanted)
