"""Attention and recurrent layers in fewer bits stay close to float32, whatever the data."""

import random

import numpy as np
import pytest
from kernel_support import BY_NAME, assert_gives_reference, attention, recurrent
from onnx_support import Builder, assert_agrees, session
from tvm.target import Target
from tvm_support import HOST

import tunebook
from tunebook._compiler.pipeline import finish_kernel
from tunebook._compiler.prepared import prepare_all
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._ir.lowering import build_kernels
from tunebook._kernels.own_rounding import pair_formats
from tunebook._tvm.processor import cpu_of

LOWEST = float(np.finfo("float32").min)

on_this_processor = pytest.mark.skipif(
    not pair_formats(["int16"], cpu_of(HOST)), reason="this processor cannot multiply pairs"
)


class Plan:
    """Gives attention and recurrent layers one format, where they offer it."""

    def __init__(self):
        self.format, self.costs = "int16", []

    def __call__(self, question):
        if not question.layer or not question.site.form.startswith(("attention", "recurrent")):
            return question.default
        self.costs.append(question.costs)
        return self.format if self.format in question.costs else question.default


@pytest.fixture(autouse=True)
def plan(monkeypatch):
    plan = Plan()
    monkeypatch.setattr(GraphChoices, "__call__", lambda _, question: plan(question))
    return plan


def narrow_kernels(compiled):
    return [kernel.name for kernel in compiled.signature.kernels if kernel.name.startswith("int")]


def comparison(g, y, **options):
    """Return a function from inputs to our first output and ONNX Runtime's."""
    model = g.model(y)
    compiled, theirs = tunebook.compile(model, check=False, threads=2, **options), session(model)
    assert narrow_kernels(compiled)

    def run(*arrays):
        feeds = {n: np.asarray(a, g.inputs[n][1]) for n, a in zip(g.inputs, arrays, strict=True)}
        return next(iter(compiled(feeds).values())), theirs.run(None, feeds)[0]

    return run


def assert_rows_close(got, wanted, error=1e-3):
    """Each row is judged by its own length, so a large one cannot hide the others."""
    is_finite = np.isfinite(wanted).all(-1)
    np.testing.assert_array_equal(np.isfinite(got).all(-1), is_finite)
    got, wanted = (a[is_finite].astype(float) for a in (got, wanted))
    assert (np.linalg.norm(got - wanted, axis=-1) <= error * np.linalg.norm(wanted, axis=-1)).all()


@on_this_processor
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("build", "format"), [(attention, "int16"), (recurrent, "int16"), (recurrent, "int8 weights")]
)
def test_any_point_agrees_with_onnx_runtime(build, format, seed, plan, monkeypatch):
    def any_point(sketch):
        draws = ({knob: rng.choice(own) for knob, own in sketch.knobs.items()} for _ in range(999))
        return [next(filter(sketch.allowed, draws))]

    g, rng, plan.format = Builder(), random.Random(seed), format
    monkeypatch.setattr(BY_NAME[build.__name__], "guesses", any_point)
    ranged = {"dims": {"n": (2, 199)}, "at": [{"n": n} for n in (2, 75, 129)]}
    sizes = ranged if seed == 2 else {"dims": {"n": 53}}
    tolerance = 5e-4 if format == "int16" else 1e-2
    assert narrow_kernels(assert_agrees(g, build(g), tolerance=tolerance, **sizes))


@on_this_processor
@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (13, 21)])
def test_attention_on_any_values(size, value_size):
    g = Builder()
    query, key, value = g.input("q", size), g.input("k", size), g.input("k", value_size)
    scores = g.Add(g.MatMul(query, g.Transpose(key, perm=[1, 0])), g.input("q", "k"))
    run = comparison(g, g.MatMul(g.Softmax(scores), value), dims={"q": (1, 40), "k": (0, 1500)})

    def drawn(queries=19, keys=201):
        shapes = (queries, size), (keys, size), (keys, value_size)
        q, k, v = (g.rng.standard_normal(shape) for shape in shapes)
        return q * size**-0.5, k, v, np.zeros((queries, keys))

    for sizes in (1, 50), (2, 1), (40, 96), (3, 0):
        assert_rows_close(*run(*drawn(*sizes)))
    q, k, v, mask = drawn(keys=1500)
    for sharpness in 0, 0.1, 1, 8:
        assert_rows_close(*run(q * sharpness, k, v, mask))
    # Some models' keys share a large bias, which leaves small differences between large scores.
    assert_rows_close(*run(q, k + 300 * k[0], v, mask))
    # Parallel vectors make the largest sums that there can be.
    assert_rows_close(*run(*(np.ones_like(a) for a in (q, k, v, mask))))
    assert_rows_close(*run(q * 0 + 0.1, np.sign(k[:, :1]) + k * 0, v * 0 - 3, mask))

    q, k, v, mask = drawn()
    for factor in 1e30, 1e-30, 0:
        assert_rows_close(*run(q, k, v * factor, mask))
        assert_rows_close(*run(q / (factor or 1), k * factor, v, mask))
    q[1], q[2], k[3], k[4], v[5], v[6] = 0, q[2] * 1e-30, 0, k[4] * 1e-30, 0, v[6] * 1e-30
    assert_rows_close(*run(q, k, v, mask))
    # Some queries see a huge value, and for the others it is masked.
    k[7], v[8], mask[:, 7], mask[9:, 8] = k[7] * 1e30, v[8] * 1e30, -np.inf, LOWEST
    assert_rows_close(*run(q, k, v, mask))

    for penalty in -np.inf, LOWEST:
        q, k, v, mask = drawn()
        mask[0], mask[1, :150], mask[2, 1:], mask[3:, ::3] = penalty, penalty, penalty, penalty
        assert_rows_close(*run(q, k, v, mask))

    for special, place in (np.nan, 0), (np.inf, 0), (np.nan, 1), (np.nan, 2), (-np.inf, 2):
        operands = drawn()
        operands[place][4, 5] = special
        got, wanted = run(*operands)
        assert not np.isfinite(wanted[4]).all()
        assert_rows_close(got, wanted)
    q, k, v, mask = drawn()
    k[100, 5] = np.inf  # for half of the queries, that only masks the key
    assert_rows_close(*run(q, k, v, mask))


@on_this_processor
def test_attention_with_grouped_heads_a_cache_a_cap_and_rows_that_see_nothing():
    g = Builder(23)
    new = g.input(2, 6, "n", 16), g.input(2, 2, "n", 16), g.input(2, 2, "n", 16)
    past = g.input(2, 2, "past", 16), g.input(2, 2, "past", 16)
    cached = g.Attention(*new, "", *past, is_causal=1, softcap=3.0, outputs=3)
    seen = np.tri(20, 170, 51, dtype=bool)
    seen[3], seen[5, :50] = False, False
    products = g.MatMul(g.input(2, 20, 8), g.input(2, 8, 170))
    weights = g.Softmax(g.Where(g.input(20, 170, dtype="bool", values=seen), products, -np.inf))
    guarded = g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), g.input(2, 170, 5))
    dims, sizes = {"n": (1, 40), "past": (0, 99)}, [{"n": 1, "past": 60}, {"n": 35, "past": 70}]
    compiled = assert_agrees(g, cached, guarded, dims=dims, at=sizes, tolerance=5e-4)
    assert len(narrow_kernels(compiled)) == 2


@on_this_processor
def test_each_recurrent_operator_with_an_odd_size_and_a_varying_batch():
    g = Builder()
    x, outputs = g.input("n", "b", 8), []
    for operator, gates, settings in [
        ("LSTM", 4, {"direction": "reverse"}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("RNN", 1, {"activations": ["Sigmoid"]}),
    ]:
        weights = (g.weights(1, gates * 37, size, scale=0.2) for size in (8, 37))
        outputs.append(g.node(operator, x, *weights, hidden_size=37, **settings))
    dims, sizes = {"n": (1, 300), "b": (1, 9)}, [{"n": 300, "b": 1}, {"n": 1, "b": 7}]
    compiled = assert_agrees(g, outputs, dims=dims, at=sizes, tolerance=2e-4)
    assert sorted(narrow_kernels(compiled)) == ["int16_gru", "int16_lstm", "int16_rnn"]


@on_this_processor
def test_a_recurrent_state_of_any_values():
    g, weights = Builder(), np.random.default_rng(1).uniform(-0.2, 0.2, (1, 50, 50))
    weights[0, 0], weights[0, 1] = 0.1, 0  # the first is parallel to a state of ones
    inputs = g.input(3, 8, 2), g.weights(1, 50, 2), weights, "", "", g.input(1, 8, 50)
    affine = {"activations": ["Affine"], "activation_alpha": [1.0], "activation_beta": [0.0]}
    run = comparison(g, g.RNN(*inputs, hidden_size=50, **affine))
    state = g.random((1, 8, 50)) * np.array([0, 1e30, 1e-30, 1, 1, 1, 1, 1])[:, None]
    state[0, 3], state[0, 4, 49], state[0, 5, 0] = 1, np.nan, np.inf
    got, wanted = run(np.zeros((3, 8, 2)), state)
    assert np.isfinite(wanted).all(-1).sum() == 3 * 6
    assert_rows_close(got, wanted, 3e-4)


@on_this_processor
@pytest.mark.parametrize("build", [attention, recurrent])
def test_a_tuner_finds_the_kernel_within_its_tolerance(build, plan):
    g = Builder()
    prepared = prepare_all([g.model(build(g))], HOST, None, True, {"n": 120}, plan)
    (mod,) = (kernel.mod for kernel in prepared.kernels if kernel.name.startswith("int16"))
    (sketch,) = BY_NAME[build.__name__].match(mod["main"], [], cpu_of(HOST))
    scheduled = sketch.apply(mod, HOST, sketch.guesses()[0]).mod
    scheduled["main"] = finish_kernel(scheduled["main"], HOST, True)
    assert_gives_reference(build_kernels(scheduled, HOST), mod)


@pytest.mark.parametrize("mcpu", ["icelake-server", "skylake-avx512", "alderlake", "neoverse-n1"])
def test_they_build_for_other_processors_and_are_offered_only_with_the_instruction(mcpu, plan):
    g, is_arm = Builder(), mcpu == "neoverse-n1"
    triple = "aarch64-linux-gnu" if is_arm else "x86_64-linux-gnu"
    target = {"kind": "llvm", "mtriple": triple, "mcpu": mcpu, "num-cores": 2}
    model = g.model(attention(g), recurrent(g))
    compiled = tunebook.compile(model, dims={"n": 70}, target=target, check=False)
    assert len(narrow_kernels(compiled)) == (0 if is_arm else 2)
    assert len(plan.costs) == 2


def test_int16_costs_less_only_where_there_is_enough_work(plan):
    g, outputs, plan.format = Builder(), [], "float32"
    for queries, keys in ("n", "n"), (500, 500), (8, 500), (1, 500):
        weights = g.Softmax(g.MatMul(g.input(4, queries, 64), g.input(4, 64, keys)))
        outputs.append(g.MatMul(weights, g.input(4, keys, 64)))
    x = g.input(9, 1, 4)
    for size, make in (256, g.weights), (16, g.weights), (256, g.input):
        weights = g.weights(1, 4 * size, 4), make(1, 4 * size, size)
        outputs.append(g.LSTM(x, *weights, hidden_size=size))
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver3", "num-cores": 2}
    prepare_all([g.model(outputs)], Target(target), None, True, {"n": (1, 512)}, plan)
    is_faster = [costs.get("int16", np.inf) < costs["float32"] for costs in plan.costs]
    assert is_faster == [True, True, False, False, True, False, False]
