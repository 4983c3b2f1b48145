"""Dense layers and convolutions in 16 and 8 bits stay close to float32, whatever the data."""

import random
import re

import numpy as np
import pytest
from foreign_kernels import build_vnni_runner, needs_cross_tools, run_model, runs_here
from onnx_support import Builder, session
from tvm_support import HOST

import tunebook
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._kernels.formats import rounding, table
from tunebook._kernels.kinds import KINDS
from tunebook._tvm.processor import cpu_of

# What each format may be off by in one layer, on uniform random numbers.
LIMITS = {"int16": 5e-4, "int8 weights": 6e-3, "int8": 1.2e-2}


@pytest.fixture(params=LIMITS)
def format(request, monkeypatch):
    if table.named(request.param, cpu_of(HOST)) is None:
        pytest.skip("this processor has no such instruction")
    answer_with(monkeypatch, request.param)
    return request.param


def answer_with(monkeypatch, format, way="direct"):
    def answer(_, question):
        wanted = format if question.layer else way
        return wanted if wanted in question.costs else question.default

    monkeypatch.setattr(GraphChoices, "__call__", answer)


def errors(compiled, model, feeds):
    pairs = zip(compiled(feeds).values(), session(model).run(None, feeds), strict=True)
    return [np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for got, wanted in pairs]


def count(compiled, word):
    return sum(word in kernel.name for kernel in compiled.signature.kernels)


@pytest.mark.parametrize("length", [21, (1, 40)])
def test_matmuls_and_convolutions_of_any_form(format, length):
    g = Builder()
    rows, image = g.input(2, "n", 37), g.Relu(g.Conv(g.input(2, 3, "n", 9), g.weights(32, 3, 1, 1)))
    joined = g.Concat(image, g.Neg(image), axis=1)
    outputs = [
        g.Relu(g.Add(g.MatMul(rows, g.weights(37, 29)), g.weights(29))),
        g.MatMul(rows, g.weights(37, 64)),
        g.Conv(image, g.weights(24, 32, 1, 1), strides=[2, 2]),
        g.Conv(image, g.weights(32, 16, 3, 2), pads=[2, 0, 2, 1], dilations=[2, 1], group=2),
        g.Conv(joined, g.weights(16, 64, 3, 3), pads=[1] * 4, strides=[1, 2]),
        g.Conv(g.input(1, 5, "n"), g.weights(8, 5, 7), pads=[3, 3]),
    ]
    model = g.model(outputs)
    compiled = tunebook.compile(model, dims={"n": length}, check=False, threads=2)

    assert count(compiled, format.replace(" ", "_")) == 7
    assert count(compiled, "round") == 6  # the two matmuls share theirs
    for n in (21,) if length == 21 else (1, 8, 33):
        assert 1e-6 < max(errors(compiled, model, g.feeds(n=n))) < 2 * LIMITS[format]


def test_rows_of_any_size_and_sums_at_their_largest(format):
    g, depth = Builder(), 4096
    weights = g.random((depth, 24))
    weights[:, 0], weights[:, 1], weights[:, 2], weights[:, 3] = 1, -1e-20, 0, np.eye(depth)[5]
    x = g.random((12, depth))
    x[:5] *= np.array([1e33, 1e-17, 1e-24, 0, 1], "float32")[:, None]
    # Each of these lies along a channel of the weights, which gives the largest sum.
    x[5], x[6], x[7], x[8] = 1, -3, weights[:, 3], weights[:, 4]
    x[9, 7], x[10, -1], x[11, 0] = np.nan, np.inf, -np.inf
    model = g.model(g.Relu(y := g.MatMul(g.input(12, depth), weights)), y)

    after_relu, got = tunebook.compile(model, check=False)(x).values()

    exact = x[:9].astype(float) @ weights
    bound = np.outer(
        *(np.linalg.norm(a.astype(float), axis=n) for a, n in ((x[:9], 1), (weights, 0)))
    )
    assert (np.abs(got[:9] - exact) <= 4 * LIMITS[format] * bound + 1e-38).all()
    assert np.isnan(after_relu[9:]).all()


def test_an_image_has_a_scale_of_its_own_and_a_flat_one_does_not_overflow(format):
    g, weights = Builder(), np.ones((16, 64, 5, 5), "float32")
    weights[1:] = g.random((15, 64, 5, 5))
    images = g.random((4, 64, 6, 6))
    images[0], images[1] = 1e25, images[1] * 1e-25
    images[3, 9, 2, 2] = np.nan
    model = g.model(g.Conv(g.input(4, 64, 6, 6), weights, pads=[2] * 4))

    (got,) = tunebook.compile(model, check=False)(images).values()

    (wanted,) = session(model).run(None, {"x0": images})
    for own, right in zip(got[:3].astype(float), wanted[:3].astype(float), strict=True):
        assert np.linalg.norm(own - right) < 3 * LIMITS[format] * np.linalg.norm(right)
    assert np.isnan(got[3][np.isnan(wanted[3])]).all()


@pytest.mark.parametrize("height", [13, (3, 30)])
@pytest.mark.parametrize("way", ["winograd 4 in one kernel", "winograd 3 in three kernels"])
def test_winograd_in_16_bits_at_any_point(way, height, monkeypatch):
    rng = random.Random(str(height))

    def any_point(sketch):
        draws = ({knob: rng.choice(own) for knob, own in sketch.knobs.items()} for _ in range(999))
        return [next(filter(sketch.allowed, draws))]

    for kind in (kind for kind in KINDS if kind.name in ("winograd", "rounding")):
        monkeypatch.setattr(kind, "guesses", any_point)
    answer_with(monkeypatch, "int16", way)
    g = Builder()
    model = g.model(g.Conv(g.input(2, 32, "h", 11), g.weights(48, 32, 3, 3), pads=[1, 0, 2, 1]))
    compiled = tunebook.compile(model, dims={"h": height}, check=False, threads=2)

    assert count(compiled, "winograd")
    for h in (13,) if height == 13 else (3, 29):
        assert 2e-5 < errors(compiled, model, g.feeds(h=h))[0] < 2e-3


@pytest.mark.parametrize("row", [*table.INT8, *table.INT16])
def test_rounded_weights_keep_every_sum_in_range(row):
    rng = np.random.default_rng(0)
    for taps, depth in ((1, 2), (1, 65535), (9, 7000), (49, 3)):
        weights = rng.standard_t(2, (6, taps, depth)).astype("float32")
        weights[0], weights[1], weights[2, 1:] = 0.37, 0, 0
        whole, steps = rounding.rounded_weights(weights, row)
        wide = whole.astype(float)
        gaps = np.abs(wide[..., :depth] * steps[:, None, None] - weights).max((1, 2))
        assert (gaps <= 0.51 * steps).all()
        if row.data == "int16":
            largest = rounding.DATA_LENGTH * np.linalg.norm(wide, axis=2).sum(1)
        else:
            largest = 255 * np.abs(wide).sum((1, 2))
        assert largest.max() < 2**31
        assert not row.saturates or 255 * np.abs(wide[..., ::2] + wide[..., 1::2]).max() < 2**15


def on_another_processor(monkeypatch, format, runner, target, folder):
    """Return the error and the code of a convolution, one by Winograd's method and a matmul."""
    answer_with(monkeypatch, format, "winograd 2 in one kernel")
    g = Builder()
    x = g.Conv(g.input(1, 20, 6, 7), g.weights(32, 20, 2, 2), pads=[1, 0, 0, 1])
    x = g.Conv(g.Relu(x), g.weights(32, 32, 3, 3))
    model, feeds = (
        g.model(g.MatMul(g.Transpose(x, perm=[0, 2, 3, 1]), g.weights(32, 40))),
        g.feeds(),
    )
    got, assembly = run_model(runner, model, target, feeds["x0"], folder)
    (wanted,) = session(model).run(None, feeds)
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted), assembly


@pytest.mark.parametrize(
    ("name", "used"), [("int16", "vpdpwssds"), ("int8 weights", "vpdpwssds"), ("int8", "vpdpbusd")]
)
def test_vnni_is_used_and_is_right_in_an_emulator(name, used, monkeypatch, tmp_path):
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
    if not runs_here(target):
        pytest.skip("the emulator needs AVX2")
    runner, target = build_vnni_runner(tmp_path), f"{target} -mattr=+avxvnni"
    error, assembly = on_another_processor(monkeypatch, name, runner, target, tmp_path)
    assert used in assembly
    assert error < 2 * LIMITS[name]


@pytest.mark.parametrize(
    ("processor", "name", "used"),
    [
        ("cascadelake", "int16", "vpdpwssds"),
        ("cascadelake", "int8", "vpdpbusd"),
        ("skylake-avx512", "int16", "vpmaddwd"),
    ],
)
def test_avx512_takes_its_own_instructions(processor, name, used, monkeypatch, tmp_path):
    target = f"llvm -mtriple=x86_64-linux-gnu -mcpu={processor}"
    runner = build_vnni_runner(tmp_path) if runs_here(target) else None
    error, assembly = on_another_processor(monkeypatch, name, runner, target, tmp_path)
    assert re.search(rf"{used}\s.*%zmm", assembly)
    assert runner is None or error < 2 * LIMITS[name]


@needs_cross_tools
@pytest.mark.parametrize(
    ("processor", "name", "used"),
    [
        ("neoverse-n1", "int8", "sdot"),
        ("neoverse-v1", "int8", "usdot"),
        ("cortex-a72", "int16", "smlal"),
    ],
)
def test_arm_is_right_with_its_own_instructions(
    processor, name, used, arm_runner, monkeypatch, tmp_path
):
    target = f"llvm -mtriple=aarch64-linux-gnu -mcpu={processor}"
    error, assembly = on_another_processor(monkeypatch, name, arm_runner, target, tmp_path)
    assert f"\t{used}" in assembly
    assert error < 2 * LIMITS[name]
