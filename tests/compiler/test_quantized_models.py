"""Quantised and half-precision models agree with ONNX Runtime, and their weights stay small."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from foreign_kernels import needs_cross_tools, only_kernel, run_kernel
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto
from onnx_support import Builder, assert_agrees, session
from tvm_support import LaterIsFaster, stock_database, tune_with

import tunebook
from tunebook._api.compile import Request, compile_model
from tunebook._dispatch.lookup import Dispatch
from tunebook._ir.calls import array_of, calls, dtype_of, op_name
from tunebook._tvm import targets


def launches(g, *outputs, **options):
    mod = tunebook.prepare(g.model(*outputs), targets.resolve(), **options)
    return [call for call in calls(mod) if op_name(call) == "call_tir"]


def stored_bytes(g, *outputs, **options):
    operands = {x for call in launches(g, *outputs, **options) for x in call.args[1].fields}
    return sum(array_of(x).nbytes for x in operands if array_of(x) is not None)


def model_bytes(g):
    return sum(len(tensor.raw_data) for tensor in g.constants)


class Quantised(Builder):
    """Writes operators between dequantising and quantising, as a quantiser does."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def steps(self, scale, zero):
        return np.float32(scale), np.array(zero + np.iinfo(self.dtype).min, self.dtype)

    def floats(self, *shape, scale=0.02, zero=117):
        return self.DequantizeLinear(self.input(*shape, dtype=self.dtype), *self.steps(scale, zero))

    def whole(self, x, scale, zero=131):
        return self.QuantizeLinear(x, *self.steps(scale, zero))

    def again(self, x, scale, zero=131):
        return self.DequantizeLinear(self.whole(x, scale, zero), *self.steps(scale, zero))

    def filters(self, *shape, axis=0):
        scales = self.rng.uniform(0.001, 0.003, shape[axis]).astype("float32")
        return self.DequantizeLinear(self.weights(*shape, dtype="int8"), scales, axis=axis)

    def bias(self, count):
        return self.DequantizeLinear(self.weights(count, dtype="int32"), np.float32(0.004))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_each_operator_between_quantisings_is_within_one_step_and_stays_in_bytes(dtype):
    g = Quantised(dtype)
    x, other = g.floats(1, 16, 9, 11), g.floats(1, 16, 9, 11, scale=0.031, zero=3)
    rows, window = g.floats(5, 37), {"kernel_shape": [3, 3], "pads": [1] * 4}
    floats = [
        g.Relu(g.Conv(x, g.filters(24, 16, 3, 3), g.bias(24), pads=[1] * 4)),
        g.Clip(g.Conv(x, g.filters(16, 1, 3, 3), group=16, strides=[2, 2], pads=[1] * 4), 0.0, 0.6),
        g.Gemm(rows, g.filters(19, 37), g.bias(19), transB=1, alpha=0.5),
        g.MatMul(rows, g.filters(37, 19, axis=1)),
        g.Sub(g.Add(x, other), 4.0),
        g.MaxPool(x, **window),
        g.AveragePool(x, **window, count_include_pad=1),
        g.GlobalAveragePool(x),
        g.Concat(x, other, axis=1),
        g.Mul(x, g.Sigmoid(x)),
    ]
    outputs = [g.whole(y, 0.0371) for y in floats]
    assert_agrees(g, outputs, steps=1)
    # The global pool's sums are the only wider values that are written out.
    assert [dtype_of(call) for call in launches(g, outputs) if dtype_of(call) != dtype] == ["int32"]


def test_a_residual_block_over_a_range_keeps_its_weights_in_bytes():
    g = Quantised("uint8")
    x = g.again(g.input("n", 32, 6, "w"), 1 / 127)
    y = g.again(g.Conv(x, g.filters(64, 32, 3, 3), g.bias(64), pads=[1] * 4), 0.02, 0)
    y = g.again(g.Conv(y, g.filters(32, 64, 1, 1), g.bias(32)), 0.02)
    y = g.whole(g.MaxPool(g.again(g.Add(x, y), 0.05), kernel_shape=[2, 2]), 0.05)
    dims = {"n": (1, 3), "w": (2, 30)}
    assert_agrees(g, y, dims=dims, at=[{"n": 1, "w": 2}, {"n": 3, "w": 17}], steps=1)
    assert stored_bytes(g, y, dims=dims) < 1.1 * model_bytes(g)


def block_matmul(g, x, depth, columns, bits, block, zeros):
    blocks = -(-depth // block)
    operands = [
        g.weights(columns, blocks, block * bits // 8, dtype="uint8"),
        g.weights(columns * blocks),
    ]
    if zeros == "packed":
        operands.append(g.weights(columns * -(-blocks * bits // 8), dtype="uint8"))
    elif zeros == "float":
        operands.append(g.weights(columns * blocks, scale=8))
    return g.ms("MatMulNBits", x, *operands, K=depth, N=columns, bits=bits, block_size=block)


@settings(max_examples=8)
@given(
    st.sampled_from([1, 5, 23, "n"]),
    st.tuples(st.sampled_from([32, 100, 1056]), st.sampled_from([7, 64, 150])),
    st.sampled_from(
        [(4, 32, ""), (4, 16, "packed"), (8, 64, "packed"), (4, 128, "float"), (2, 16, "")]
    ),
)
def test_weights_in_blocks_stay_packed(rows, sizes, form):
    g = Builder()
    y = block_matmul(g, g.input(2 if rows != 1 else 1, rows, sizes[0]), *sizes, *form)
    ranged = {"dims": {"n": (1, 40)}, "at": [{"n": 1}, {"n": 29}]} if rows == "n" else {}
    compiled = assert_agrees(g, y, tolerance=1e-5, **ranged)
    assert ["block_matmul" in kernel.name for kernel in compiled.signature.kernels] == [True]
    if sizes[1] == 64:
        assert stored_bytes(g, y, dims=ranged.get("dims")) < 1.1 * model_bytes(g)


def test_dequantised_weights_and_tables_stay_packed():
    g = Builder()
    ids, nibbles = g.indices(2, 5, below=50), g.rng.integers(-8, 8, (96, 64)).astype(ml_dtypes.int4)
    table = g.DequantizeLinear(
        g.weights(50, 96, dtype="uint8"), g.weights(50), g.weights(50, dtype="uint8"), axis=0
    )
    blocks = g.DequantizeLinear(nibbles, g.weights(3, 64), axis=0, block_size=32)
    by_channel = g.DequantizeLinear(g.weights(48, 64, dtype="int8"), g.weights(48), axis=0)
    y = g.Gemm(g.Reshape(g.MatMul(g.Gather(table, ids), blocks), [10, 64]), by_channel, transB=1)
    looked_up = g.ms("GatherBlockQuantized", nibbles, ids, g.weights(96, 4), block_size=16)
    assert_agrees(g, y, looked_up, tolerance=1e-5)
    assert_agrees(g, y, tolerance=1e-5, rewrite=False)
    assert stored_bytes(g, y, looked_up) < 1.1 * model_bytes(g)


@pytest.mark.parametrize("rows", [1, 20, "n"])
@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16])
def test_halves_stay_halves_and_tied_weights_are_stored_once(dtype, rows):
    g = Builder()
    # Some are too small for float16, so that bfloat16 cannot be stored as that.
    table = (g.random((150, 64)) * np.geomspace(1, 1e-9, 64)).astype(dtype)
    wide = g.Cast(table, to=TensorProto.FLOAT)
    x = g.Gather(wide, g.indices(rows, below=150))
    y = g.Mul(g.MatMul(x, g.Transpose(wide)), 0.3)
    ranged = {"dims": {"n": (1, 40)}, "at": [{"n": 1}, {"n": 29}]} if rows == "n" else {}
    assert_agrees(g, y, tolerance=1e-6, **ranged)
    assert stored_bytes(g, y, dims=ranged.get("dims")) < 1.2 * table.nbytes


def test_an_index_past_a_tied_table_is_refused():
    g = Builder()
    table = g.weights(20, 8)
    y = g.MatMul(g.Gather(table, g.indices(3, below=20)), g.Transpose(table))
    compiled = assert_agrees(g, y)
    assert stored_bytes(g, y) <= 32 * 8 * 4
    for index in (20, -21):
        with pytest.raises(tunebook.TunebookError, match="out of range"):
            compiled(np.array([0, index, 1]))


def test_convolutions_keep_halves_through_a_batch_norm():
    g = Builder()

    def halves(*shape):
        return g.Cast(g.weights(*shape, dtype="float16"), to=TensorProto.FLOAT)

    x = g.Conv(g.input(1, 64, 7, 7), halves(64, 32, 3, 3), group=2, pads=[1] * 4)
    x = g.BatchNormalization(x, *(g.weights(64) for _ in range(3)), np.full(64, 0.7))
    y = g.Conv(x, halves(80, 64, 3, 3), strides=[2, 2])
    assert_agrees(g, y, tolerance=1e-5)
    assert stored_bytes(g, y) < 1.1 * model_bytes(g)


@needs_cross_tools
def test_blocks_and_halves_are_right_on_arm(arm_runner, tmp_path):
    target = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76"
    for form in ("blocks", "halves"):
        g = Builder()
        x = g.input(3, 96)
        if form == "blocks":
            y = block_matmul(g, x, 96, 50, 4, 32, "packed")
        else:
            y = g.MatMul(x, g.Cast(g.weights(96, 50, dtype="float16"), to=TensorProto.FLOAT))
        feeds = g.feeds()
        kernel, arguments = only_kernel(g.model(y), target, feeds[x])
        found = run_kernel(arm_runner, kernel, target, arguments, tmp_path)[-1]
        np.testing.assert_allclose(found, session(g.model(y)).run(None, feeds)[0], atol=1e-4)


@pytest.mark.usefixtures("shared_forkserver")
def test_their_kernels_are_tuned_stored_replayed_by_stock_and_borrowed(tmp_path):
    def model(rows):
        g = Builder()
        values, scale, zero = g.DynamicQuantizeLinear(g.input(rows, 64), outputs=3)
        sums = g.MatMulInteger(values, g.weights(64, 64, dtype="int8"), zero)
        x = g.Mul(g.Cast(sums, to=TensorProto.FLOAT), scale)
        return g, block_matmul(g, x, 64, 48, 4, 32, "")

    g, y = model(24)
    tuned = tune_with(LaterIsFaster, g.model(y), db=tmp_path, trials=8, only=["*matmul*"])
    assert [kernel.best_s is not None for kernel in tuned.kernels] == [True, True]
    for record in stock_database(tmp_path).get_all_tuning_records():
        tvm.tirx.build(record.as_measure_candidate().sch.mod, record.target)
    for rows, source in ((24, "exact"), (36, "borrowed")):
        g, y = model(rows)
        assert_agrees(g, y, db=tmp_path)
        request = Request(Dispatch(tmp_path, (), True), targets.resolve(), None, None, True)
        kernels = compile_model(g.model(y), request).kernels
        assert {k.source for k in kernels if "matmul" in k.name} == {source}


def test_layers_that_differ_only_in_their_scales_share_kernels():
    g = Builder()
    x = g.input(4, 32)
    for layer in range(12):
        values, scale, zero = g.DynamicQuantizeLinear(x, outputs=3)
        sums = g.MatMulInteger(values, g.rng.integers(-60, 60, (32, 32), "int8"), zero)
        x = g.Mul(g.Cast(sums, to=TensorProto.FLOAT), g.Mul(scale, 1 / (200 + layer)))
    assert len(assert_agrees(g, x, tolerance=0.1).signature.kernels) <= 6
