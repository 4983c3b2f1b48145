"""A matmul that may round its data runs on integers, no further from exact than ONNX Runtime."""

import random
import re

import numpy as np
import pytest
from foreign_kernels import build_vnni_runner, needs_cross_tools, run_model, runs_here
from kernel_support import BY_NAME
from onnx_support import Builder, onnx_runtime_at, session
from tvm_support import HOST

import tunebook
from tunebook._compiler.weights import take_out
from tunebook._kernels.dense.blocks import block_format
from tunebook._tvm.processor import cpu_of

pytestmark = pytest.mark.skipif(not block_format(cpu_of(HOST)), reason="no such instruction")


def operands(g, depth, columns, bits=4, block=32, zeros=False):
    blocks = -(-depth // block)
    found = [g.weights(columns, blocks, block * bits // 8, dtype="uint8")]
    found.append(g.weights(columns, blocks, scale=2.0**-bits))
    return found + [g.weights(columns, -(-blocks * bits // 8), dtype="uint8")] * zeros


def matmul(g, x, depth, columns, bits=4, block=32, zeros=False, given=None):
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": 4}
    given = given or operands(g, depth, columns, bits, block, zeros)
    return g.ms("MatMulNBits", x, *given, **sizes)


def gated(g, x, depth, width, **form):
    gate, values = (matmul(g, x, depth, width, **form) for _ in range(2))
    return g.Mul(g.Mul(gate, g.Sigmoid(gate)), values)


def exact(model, feeds):
    changed = type(model).FromString(model.SerializeToString())
    for attribute in (a for node in changed.graph.node for a in node.attribute):
        attribute.i *= attribute.name != "accuracy_level"
    return session(changed).run(None, feeds)


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def kernels(compiled):
    return [kernel for kernel in compiled.signature.kernels if kernel.format == "int8 blocks"]


@pytest.mark.parametrize("rows", [1, 23, (0, 200)])
def test_any_bits_blocks_and_sizes_at_any_point(rows, monkeypatch):
    rng = random.Random(str(rows))

    def any_point(sketch):
        draws = ({knob: rng.choice(own) for knob, own in sketch.knobs.items()} for _ in range(999))
        return [next(filter(sketch.allowed, draws))]

    monkeypatch.setattr(BY_NAME["blocks"], "guesses", any_point)
    g = Builder()
    biased = [*operands(g, 100, 150, 4, 16, True), "", g.weights(150)]
    model = g.model(
        matmul(g, g.input("n", 100), 100, 150, 4, 16, given=biased),
        matmul(g, g.input(1, "n", 320), 320, 71, 8, 128, True),
        g.Add(g.Exp(g.input("n", 1)), matmul(g, g.input("n", 72), 72, 64, 2, 256)),
        gated(g, g.Neg(g.input("n", 1, 128)), 128, 48, bits=8),
    )
    compiled = tunebook.compile(model, dims={"n": rows}, check=False, threads=2)

    assert len(kernels(compiled)) == 4
    assert "sigmoid" in kernels(compiled)[-1].name
    for n in (1, 2, 7, 199) if rows == (0, 200) else (rows,):
        feeds = g.feeds(n=n)
        for got, wanted in zip(compiled(feeds).values(), exact(model, feeds), strict=True):
            assert 1e-5 < error(got, wanted) < 1e-2
    assert rows != (0, 200) or not any(y.size for y in compiled(g.feeds(n=0)).values())


def test_it_is_closer_than_onnx_runtime_and_right_at_the_extremes():
    g = Builder()
    given = operands(g, 256, 64)
    full = np.full((64, 8, 16), 255, "uint8")
    x = g.input("n", 256)
    model = g.model(
        matmul(g, x, 256, 64, given=given), matmul(g, x, 256, 64, given=[full, given[1]])
    )
    compiled = tunebook.compile(model, dims={"n": (1, 64)})
    assert compiled.check.status == "passed"

    rng = np.random.default_rng(0)
    for data in rng.normal(size=(64, 256)), rng.standard_t(2, (64, 256)):
        feeds = {x: data.astype("float32")}
        wanted, theirs = (onnx_runtime_at(model, level)(feeds) for level in (0, 4))
        assert error(next(iter(compiled(feeds).values())), wanted) < error(theirs, wanted)

    # Rows of one value give the largest sums.
    data = np.outer([0, 1, -1, 1e30, -1e-25, 1, 1], np.ones(256)).astype("float32")
    data[5, 9], data[6, -1] = np.nan, np.inf
    for got, wanted in zip(compiled(data).values(), exact(model, {x: data}), strict=True):
        assert not got[0].any()
        assert max(error(got[n].astype(float), wanted[n].astype(float)) for n in range(1, 5)) < 5e-3
        assert np.isnan(got[5:]).all()


def test_projections_into_heads_share_a_kernel():
    g = Builder()
    x = g.Neg(g.input(5, 64))
    model = g.model(*(g.Reshape(matmul(g, x, 64, n), [5, -1, 4]) for n in (36, 12, 12)))
    compiled = tunebook.compile(model)
    assert (compiled.check.status, len(kernels(compiled))) == ("passed", 1)


@pytest.mark.parametrize(("bits", "zeros"), [(4, False), (4, True), (8, True)])
def test_a_table_that_is_tied_to_the_last_layer_is_stored_once(bits, zeros):
    g = Builder()
    packed, *settings = given = operands(g, 512, 1100, bits, zeros=zeros)
    ids = g.indices(3, below=1100)
    table = g.Reshape(packed, [1100, -1])
    x = g.ms("GatherBlockQuantized", table, ids, *settings, bits=bits, block_size=32)
    model = g.model(x, matmul(g, x, 512, 1100, bits, given=given))
    compiled, feeds = tunebook.compile(model, check=False), {ids: np.array([0, 1099, -7])}

    (rows, logits), wanted = compiled(feeds).values(), exact(model, feeds)
    np.testing.assert_array_equal(rows, wanted[0])
    assert error(logits, wanted[1]) < 1e-2
    assert len(take_out([compiled.lowered])[1]) == len(given)
    with pytest.raises(tunebook.TunebookError, match="out of range"):
        compiled(np.array([0, 1100, 1]))


def test_the_levels_of_x86_64_share_the_weights():
    if not runs_here("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"):
        pytest.skip("it needs AVX2")
    g = Builder()
    model = g.model(matmul(g, g.input("n", 512), 512, 272))
    compiled = tunebook.compile(model, dims={"n": (1, 20)}, target="x86-64")
    assert (compiled.check.status, len(compiled.others)) == ("passed", 3)
    assert len(take_out([own.lowered for own in (compiled, *compiled.others)])[1]) == 2


def on_another_processor(runner, target, folder):
    """Return the error and the code of many rows in 4 bits, and then of one row in 8."""
    g = Builder()
    rows = g.Reshape(matmul(g, g.input(9, 64), 64, 32, zeros=True), [1, 288])
    model, feeds = g.model(matmul(g, rows, 288, 40, 8)), g.feeds()
    got, assembly = run_model(runner, model, target, feeds["x0"], folder)
    return error(got, exact(model, feeds)[0]), assembly


@pytest.mark.parametrize(
    ("processor", "used"),
    [
        ("haswell -mattr=+avxvnni", r"vpdpbusd\s.*%ymm"),
        ("cascadelake", r"vpdpbusd\s.*%zmm"),
        ("skylake-avx512", r"vpmaddubsw\s.*%zmm"),
    ],
)
def test_x86_takes_its_own_instructions(processor, used, tmp_path):
    target = f"llvm -mtriple=x86_64-linux-gnu -mcpu={processor}"
    runner = build_vnni_runner(tmp_path) if runs_here(target.partition(" -mattr")[0]) else None
    found, assembly = on_another_processor(runner, target, tmp_path)
    assert re.search(used, assembly)
    assert runner is None or found < 1e-2


@needs_cross_tools
@pytest.mark.parametrize(("processor", "used"), [("neoverse-n1", "sdot"), ("neoverse-v1", "usdot")])
def test_arm_is_right_with_its_own_instructions(processor, used, arm_runner, tmp_path):
    target = f"llvm -mtriple=aarch64-linux-gnu -mcpu={processor}"
    found, assembly = on_another_processor(arm_runner, target, tmp_path)
    assert f"\t{used}" in assembly
    assert found < 1e-2


@pytest.mark.usefixtures("shared_forkserver")
def test_it_is_tuned_and_its_record_serves_a_range(tmp_path):
    g = Builder()
    model, dims = g.model(gated(g, g.Neg(g.input("n", 64)), 64, 32)), {"n": (1, 40)}
    tuned = tunebook.tune(model, db=tmp_path, dims=dims, trials=4, only=["*matmul*"], threads=2)
    assert sum(k.failed for k in tuned.kernels) == 0 < sum(k.trials for k in tuned.kernels)
    compiled = tunebook.compile(model, db=tmp_path, dims=dims, threads=2)
    assert (compiled.check.status, kernels(compiled)[0].source != "default") == ("passed", True)
