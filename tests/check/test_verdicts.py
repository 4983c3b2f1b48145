"""Which libraries the check passes, fails and cannot judge.

A second ONNX Runtime session, of a sound or a damaged model, stands in for the library where
compiling would add nothing.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx_support import Builder, onnx_runtime_at

import tunebook
from tunebook._check import sizes
from tunebook._check.reference import doubts_of, onnx_runtime, outputs_of, rivals_of
from tunebook._check.traits import traits_of
from tunebook._check.trial import Pair
from tunebook._check.verdict import judge
from tunebook._runtime.signature import Signature, TensorInfo


@pytest.fixture
def verdict(tmp_path):
    def judged(make, is_damaged, given=None, change=lambda outputs: outputs):
        for name, damage in ("library", is_damaged), ("model", False):
            model = (g := Builder()).model(make(g, damage))
            onnx.save(model, path := str(tmp_path / name))
        inputs = [
            TensorInfo(name, shape, str(dtype)) for name, (shape, dtype, _) in g.inputs.items()
        ]
        outputs, library = outputs_of(model), onnx_runtime(str(tmp_path / "library"), 1)
        pair = Pair(
            lambda feeds: change(library(feeds)),
            onnx_runtime(path, 1),
            traits_of(model, outputs),
            partial(doubts_of, path, outputs),
            rivals=rivals_of(partial(onnx_runtime, path, 1)),
        )
        return judge(pair, Signature(tuple(inputs), (), None, {}), [given] if given else [])[0]

    return judged


def off(g, x, is_damaged, dtype="float32"):
    return g.Mul(x, g.constant(1.01 if is_damaged else 1, dtype))


def four_bits(g, x, is_damaged=False, **attributes):
    weights = g.weights(16, 2, 16, dtype="uint8")
    scales = np.full(32, 0.0101 if is_damaged else 0.01, "float32")
    return g.ms("MatMulNBits", x, weights, scales, K=64, N=16, bits=4, block_size=32, **attributes)


def stepped(g, x):
    return g.DequantizeLinear(g.QuantizeLinear(x, 0.01), 0.01)


def boxes_and_scores(g, is_damaged):
    scores = off(g, g.Sigmoid(g.input(50, 3)), is_damaged)
    return g.Transpose(g.Concat(g.Mul(g.input(50, 4), 1e5), scores, axis=1))


def four_bit_weights(g, is_damaged):
    return four_bits(g, g.input(4, 64), is_damaged)


def weights_that_the_graph_quantises(g, is_damaged):
    return off(g, g.MatMul(g.input(4, 8), stepped(g, g.weights(8, 8))), is_damaged)


def weights_that_are_stored_as_halves(g, is_damaged):
    rows = g.Gather(g.weights(30, 8, dtype="float16"), g.input(6, dtype="int64"))
    return off(g, g.Cast(rows, to=TensorProto.FLOAT), is_damaged)


def beside_a_quantised_output(g, is_damaged):
    return stepped(g, x := g.input(64)), off(g, x, is_damaged)


def labels_with_near_ties(g, is_damaged):
    weights = g.random((8, 5))
    weights[:, 1] = weights[:, 0] + 1e-4 * weights[:, 1]
    scores = g.MatMul(g.input(20000, 8), weights)
    return g.ArgMin(scores, axis=1) if is_damaged else g.ArgMax(scores, axis=1)


def such_labels_as_floats(g, is_damaged):
    return g.Cast(labels_with_near_ties(g, is_damaged), to=TensorProto.FLOAT)


def one_whole_number_in_thousands(g, is_damaged):
    return g.Add(
        g.input(5000, dtype="int64"), np.arange(5000) + is_damaged * np.eye(1, 5000, 0, int)
    )


def a_hash_that_wraps(g, is_damaged):
    x, dtype = g.input(3, dtype="int32"), "int64" if is_damaged else "int32"
    wide = g.Cast(x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    return g.Mod(g.Mul(wide, g.constant(1000003, dtype)), g.constant(10007, dtype))


def empty_below_a_threshold(g, is_damaged):
    return off(g, g.Compress(x := g.input(64), g.Greater(x, 1000.0)), is_damaged)


def only_a_bias_below_a_threshold(g, is_damaged):
    return g.Add(off(g, g.Relu(g.Sub(g.input(64), 100.0)), is_damaged), g.weights(64))


def nan_below_a_threshold(g, is_damaged):
    return off(g, g.Sqrt(g.Sub(g.input(64), 100.0)), is_damaged)


def nan_that_is_lost(g, is_damaged):
    x = g.input(64)
    return g.Relu(g.Log(g.Abs(x) if is_damaged else x))


def noise_that_is_added(g, is_damaged):
    return g.Add(x := g.input(64), g.RandomNormalLike(x, scale=1.1 if is_damaged else 1.0))


def beside_a_size(g, is_damaged):
    return g.Shape(x := g.input(3, 3)), off(g, x, is_damaged)


@pytest.mark.parametrize(
    "make",
    [
        *(boxes_and_scores, four_bit_weights, weights_that_the_graph_quantises),
        *(weights_that_are_stored_as_halves, beside_a_quantised_output, labels_with_near_ties),
        *(such_labels_as_floats, one_whole_number_in_thousands, empty_below_a_threshold),
        *(only_a_bias_below_a_threshold, nan_below_a_threshold, nan_that_is_lost),
        *(noise_that_is_added, beside_a_size, a_hash_that_wraps),
    ],
)
def test_a_damaged_library_fails_and_a_sound_one_passes(verdict, make):
    assert [verdict(make, damage).status for damage in (True, False)] == ["failed", "passed"]


def test_an_output_that_no_input_moves_is_skipped(verdict):
    def make(g, _):
        return g.Neg(x := g.input(64)), g.Add(g.Relu(g.Sub(x, 1e9)), g.weights(64))

    check = verdict(make, False)
    assert (check.status, "constant or NaN" in check.reason) == ("skipped", True)
    check = verdict(empty_below_a_threshold, True, {"x0": np.ones(64, "float32")})
    assert (check.status, "on these inputs" in check.reason) == ("skipped", True)


def test_noise_that_cannot_be_shared_excuses_only_its_own_output(verdict):
    def make(g, is_damaged):
        return g.RandomNormalLike(x := g.input(64)), off(g, x, is_damaged)

    def with_own_noise(place, outputs):
        outputs[place] = g.random(64)
        return outputs

    g = Builder()
    checks = (
        verdict(make, is_damaged, change=partial(with_own_noise, place))
        for is_damaged, place in ((False, 0), (True, 0), (False, 1))
    )
    assert [check.status for check in checks] == ["skipped", "failed", "failed"]


def test_where_data_may_be_rounded_a_library_may_be_as_far_off_as_onnx_runtime(verdict):
    def make(g, _):
        return four_bits(g, g.input(40, 64), accuracy_level=4)

    g = Builder()
    model, feeds = g.model(make(g, False)), g.feeds()
    exact = onnx_runtime_at(model, 0)(feeds)
    noise = onnx_runtime_at(model, 4)(feeds) - exact
    assert noise.any()
    spike = np.eye(1, exact.size, 7).reshape(exact.shape) * 5 * np.abs(noise).max()
    errors = [0 * noise, noise, -noise[::-1], 2 * noise, 0.02 * exact, spike.astype("float32")]
    checks = [verdict(make, False, feeds, lambda out, e=e: [out[0] + e]) for e in errors]
    assert [check.status for check in checks] == ["passed"] * 3 + ["failed"] * 3
    assert "8-bit data explains" in checks[3].reason


def test_right_libraries_pass_where_onnx_runtime_would_be_inexact_or_random():
    g = Builder(opset=17)
    x, rows = g.input(16, 16), g.input(4, 64)
    centred = g.Sub(x, g.ReduceMean(x, axes=[-1], keepdims=0))
    variance = g.ReduceMean(g.Pow(centred, 2.0), axes=[-1], keepdims=0)
    large = np.full((64, 16), 127, "int8")
    branch = Builder(prefix="branch_")
    noisy = branch.graph(branch.RandomUniformLike(x, high=3.0))
    outputs = [
        g.Mul(g.Div(centred, g.Sqrt(g.Add(variance, 1e-5))), g.weights(16)),
        g.MatMulInteger(g.input(4, 64, dtype="uint8"), large),
        g.Sub(g.RandomNormalLike(x, mean=2.0), g.RandomNormalLike(x, scale=3.0)),
        g.RandomUniform(shape=[300, 300], low=-1.0, seed=5.0),
        g.Bernoulli(g.Sigmoid(rows)),
        g.If(g.Greater(g.ReduceMax(x, keepdims=0), 0.0), then_branch=noisy, else_branch=noisy),
    ]
    check = tunebook.compile(g.model(*outputs)).check
    assert (check.status, check.error < 1e-4, check.widened_from) == ("passed", True, None)


def test_sizes_stop_growing_with_memory_but_each_range_is_tried_to_its_end():
    def probe(at):
        return at["batch"] * at["length"] ** 2 * 2**6

    bounds = {"batch": (1, 256), "length": (1, 512), "length + 1": (2, 513)}
    plan = sizes.plan(SimpleNamespace(bounds=bounds), probe)
    assert max(map(probe, plan.points)) <= 2**28
    assert plan.ends[1:] == [
        {"batch": 256, "length": 1, "length + 1": 2},
        {"batch": 1, "length": 512, "length + 1": 513},
    ]
    assert "batch=256, length=1; batch=1, length=512" in plan.note


def test_the_memory_inside_a_run_counts(monkeypatch):
    monkeypatch.setattr(sizes, "_MEMORY_BYTES", 2**25)

    def probe(at):
        assert at["n"] < 2**14
        square = np.ones((at["n"], at["n"]), "float32")
        return np.tanh(square, out=square).sum(0).nbytes

    assert (
        1024 < sizes.plan(SimpleNamespace(bounds={"n": (1, 10**6)}), probe).points[-1]["n"] < 2**14
    )


def test_a_lone_value_that_may_be_all_rounding_fails_no_library(verdict):
    def make(g, is_damaged):
        return g.Mul(g.Tanh(g.input(1)), -1.5e-8 if is_damaged else 1.5e-8)

    assert verdict(make, True).status == "skipped"
    assert verdict(lambda g, is_damaged: g.Mul(make(g, is_damaged), 1e3), True).status == "failed"
