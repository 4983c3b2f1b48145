"""Graphs of every type, rank and size come through the passes and default schedules unharmed."""

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx
from tvm_support import HOST, relax_model, run_executable

import tunebook
from tunebook._compiler.kernels import kernels_of
from tunebook._ir.calls import array_of, calls

op = relax.op
RNG = np.random.default_rng(0)

#: In Relax, and in NumPy.
OPERATIONS = {
    "choose": (lambda x, y: op.where(op.less(x, y), x, y), np.minimum),
    "equal": (op.equal, np.equal),
    "widen": (lambda x, _: op.astype(x, "float32"), lambda x, _: x.astype("float32")),
    "join": (lambda x, y: op.concat([x, y], -1), lambda x, y: np.concatenate([x, y], -1)),
    "sum": (lambda x, _: op.sum(x, -1), lambda x, _: x.sum(-1, x.dtype)),
    "least": (lambda x, _: op.min(x), lambda x, _: x.min()),
    "product": (lambda x, y: op.matmul(x, op.permute_dims(y)), lambda x, y: x @ y.T),
}


def assert_outputs(executable, inputs, expected):
    for found, wanted in zip(run_executable(executable, *inputs), expected, strict=True):
        np.testing.assert_allclose(found, np.asarray(wanted), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("dtype", "shape", "names"),
    [
        ("bool", [5, 37], "choose equal widen join"),
        ("int8", [9, 20], "choose sum least product"),
        ("uint64", [33], "choose sum"),
        ("float16", [6, 20], "sum least"),
        ("float64", [5, 21], "sum product"),
        ("float32", [], "choose equal widen"),
        ("float32", [3, 0], "choose join"),
        ("float32", [2, 1, 2, 1, 3, 2, 2, 17], "join sum"),
        ("float32", ["n", "n"], "sum least product"),
    ],
)
def test_any_type_rank_and_size(dtype, shape, names):
    operations = [OPERATIONS[name] for name in names.split()]
    mod = relax_model(lambda b, *xs: [b.emit(f(*xs)) for f, _ in operations], *[(shape, dtype)] * 2)
    executable = tunebook.compile(mod, target=HOST)
    for n in (1, 37) if "n" in shape else (0,):
        sizes = [n if size == "n" else size for size in shape]
        inputs = [np.asarray(RNG.integers(int(dtype != "bool"), 3, sizes), dtype) for _ in range(2)]
        assert_outputs(executable, inputs, [f(*inputs) for _, f in operations])


def test_integers_inside_a_formula_keep_their_64_bits():
    def build(builder, x):
        def truncated(a):
            return te.compute(a.shape, lambda i: a[i].astype("int64").astype("float32"))

        def squares(a):
            return te.compute(a.shape, lambda i: a[i] * 0 + (i * i).astype("float32"))

        return [builder.emit_te(truncated, x), builder.emit_te(squares, x)]

    x = np.full(50_000, 2.0**40, "float32")
    executable = tunebook.compile(relax_model(build, ([len(x)], "float32")), target=HOST)
    assert_outputs(executable, [x], [x, (np.arange(len(x)) ** 2).astype("float32")])


def test_shared_weights_of_float16_are_widened_and_packed_once():
    halves = RNG.normal(size=(16, 16)).astype("float16")
    weights = relax.const(halves)

    def build(builder, x):
        for _ in range(3):
            x = builder.emit(op.tanh(op.matmul(x, op.astype(weights, "float32"))))
        return [x]

    mod = tunebook.prepare(relax_model(build, ([2, 16], "float32")), HOST)
    constants = {a for call in calls(mod) for a in call.args[1].fields if array_of(a) is not None}
    assert [array_of(constant).ndim for constant in constants] == [3]
    x = expected = RNG.normal(size=(2, 16)).astype("float32")
    for _ in range(3):
        expected = np.tanh(expected @ halves.astype("float32"))
    assert_outputs(tunebook.compile(mod, target=HOST), [x], [expected])


def test_a_convolution_is_used_rightly_in_a_later_block_and_in_a_branch():
    weights = RNG.normal(size=(4, 3, 1, 1)).astype("float32")
    x = relax.Var("x", relax.TensorType([1, 3, 2, 5], "float32"))
    flag = relax.Var("flag", relax.TensorType([], "bool"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, flag]):
        with builder.dataflow():
            y = builder.emit_output(op.nn.conv2d(op.negative(x), relax.const(weights)))
        scaled = op.multiply(y, relax.const(2.0))
        builder.emit_func_output(builder.emit(relax.If(flag, scaled, op.nn.relu(y))))
    executable = tunebook.compile(builder.get(), target=HOST)

    image = RNG.normal(size=(1, 3, 2, 5)).astype("float32")
    result = np.einsum("nchw,oc->nohw", -image, weights[:, :, 0, 0])
    assert_outputs(executable, [image, np.array(True)], [2 * result])
    assert_outputs(executable, [image, np.array(False)], [np.maximum(result, 0)])


def test_a_sequential_kernel_with_no_blocks_is_neither_fused_nor_scheduled():
    size = tirx.const(9, "int64")
    data, sums = (tirx.decl_buffer([size], "float32", name, layout=None) for name in "ab")
    i = tirx.Var("i", "int64")
    step = tirx.BufferStore(sums, tirx.if_then_else(i > 0, sums[i - 1], 0.0) + data[i], [i])
    loop = tirx.For(i, tirx.const(0, "int64"), size, tirx.ForKind.SERIAL, step)
    scan = tirx.PrimFunc([data, sums], loop).with_attrs({"op_pattern": 8, "s_tir": True})

    def build(builder, x):
        call = relax.call_tir(builder.add_func(scan, "scan"), [builder.emit(op.abs(x))], x.ty)
        return [builder.emit(op.negative(call))]

    x = RNG.normal(size=9).astype("float32")
    executable = tunebook.compile(relax_model(build, ([9], "float32")), target=HOST)
    assert_outputs(executable, [x], [-np.abs(x).cumsum()])


@pytest.mark.parametrize(("indices", "axis"), [([2, 3], 0), ([], -2), (["n"], 2)])
def test_take_is_the_kernel_of_stock_tvm_without_its_warning(indices, axis, capfd):
    def build(builder, table, places):
        return [builder.emit(op.take(table, places, axis))]

    mod = relax_model(build, ([5, 6, 7], "float32"), (indices, "int64"))
    (ours,) = kernels_of([tunebook.prepare(mod, HOST)], ["main"])
    assert capfd.readouterr().err == ""
    stock = relax.transform.AnnotateTIROpPattern()(relax.transform.LegalizeOps()(mod))
    tvm.ir.assert_structural_equal(ours.mod, kernels_of([stock], ["main"])[0].mod)
