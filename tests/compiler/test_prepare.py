"""Rewritten graphs compute what ONNX Runtime computes."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax
from tvm.s_tir import meta_schedule as ms
from tvm_support import HOST, Net, onnx_outputs, run_executable

import tunebook
from tunebook._compiler.kernels import kernels_of


def assert_matches(model, shape, **options):
    x = np.random.default_rng(1).normal(size=shape).astype("float32")
    found = run_executable(tunebook.compile(model, target=HOST, check=False, **options), x)
    for ours, theirs in zip(found, onnx_outputs(model, {"x": x}), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-5 * max(1, np.abs(theirs).max()))


def kernel_names(model):
    return [kernel.name for kernel in kernels_of([tunebook.prepare(model, HOST)], ["main"])]


@settings(max_examples=20)
@given(
    shape=st.tuples(*map(st.sampled_from, ([1, 2], [8, 16, 48], [5, 9, 14], [6, 7, 13]))),
    filters=st.sampled_from([8, 20, 32]),
    window=st.sampled_from([(1, 1), (3, 3), (1, 3)]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    pads=st.lists(st.integers(0, 1), min_size=4, max_size=4),
    grouping=st.sampled_from([1, 2, "depthwise"]),
)
def test_any_convolution(shape, filters, window, stride, dilation, pads, grouping):
    channels = shape[1]
    groups, filters = (channels, channels) if grouping == "depthwise" else (grouping, filters)
    net = Net(x=shape)
    weights = net.weights(filters, channels // groups, *window)
    attributes = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": pads}
    y = net.op("Conv", "x", weights, net.weights(filters), group=groups, **attributes)
    assert_matches(net.model(net.op("Relu", y)), shape)


@pytest.mark.parametrize(("shape", "pads"), [((1, 64, 15, 18), 1), ((2, 128, 8, 9), 0)])
def test_winograd_convolutions(shape, pads):
    net = Net(x=shape)
    y = net.op("Conv", "x", net.weights(128, shape[1], 3, 3), net.weights(128), pads=[pads] * 4)
    model = net.model(net.op("Relu", y))
    assert "conv2d_winograd" in kernel_names(model)
    assert_matches(model, shape)


def mobile_block():
    net = Net(x=[1, 8, 10, 10])
    y = net.batch_norm(net.op("Conv", "x", net.weights(16, 8, 1, 1)), 16)
    y = net.op("Clip", y, net.scalar(0), net.scalar(0.5))
    y = net.batch_norm(net.op("Conv", y, net.weights(16, 1, 3, 3), group=16, pads=[1] * 4), 16)
    y = net.op("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = net.op("AveragePool", y, kernel_shape=[2, 2])
    return net.model(net.op("Flatten", net.op("GlobalAveragePool", y)))


def test_batch_norms_fold_away_and_the_layout_passes_a_clip():
    names = kernel_names(mobile_block())
    assert names[:2] == ["transpose", "fused_conv2d_add_maximum_minimum"]
    assert names[2] == "fused_depthwise_conv2d_add"
    assert_matches(mobile_block(), (1, 8, 10, 10))


@pytest.mark.parametrize("rewrite", [True, False])
def test_clips_of_other_shapes_and_limits_are_told_apart(rewrite):
    net = Net(x=[3, 5])
    clipped = net.op("Clip", "x", net.scalar(-0.5), net.scalar(0.25))
    rows = net.op("ReduceMax", "x", axes=[1], keepdims=0)
    others = net.op("Clip", clipped, "", net.scalar(0)), net.op("Clip", rows, net.scalar(1))
    assert_matches(net.model(clipped, *others), (3, 5), rewrite=rewrite)


def test_a_result_with_two_users_is_not_folded_into():
    net = Net(x=[1, 8, 6, 6])
    y = net.op("Conv", "x", net.weights(8, 8, 1, 1))
    model = net.model(net.batch_norm(y, 8), y)
    assert sum(name.count("conv2d") for name in kernel_names(model)) == 1
    assert_matches(model, (1, 8, 6, 6))


@pytest.mark.parametrize("rewrite", [True, False])
def test_an_attention_block_of_awkward_sizes(rewrite):
    net = Net(x=[2, 19, 36])
    q, k = (net.op("MatMul", "x", net.weights(36, 21)) for _ in range(2))
    scores = net.op("MatMul", q, net.op("Transpose", k, perm=[0, 2, 1]))
    y = net.op("MatMul", net.op("Softmax", net.op("Div", scores, net.scalar(3))), "x")
    y = net.op("LayerNormalization", net.op("Add", y, "x"), net.weights(36), net.weights(36))
    y = net.op("Mul", net.op("MatMul", y, net.weights(36, 50)), net.weights(50))
    y = net.op("Mul", y, net.op("Erf", y))
    joined = net.op("Concat", net.op("Tanh", y), net.op("Sigmoid", "x"), axis=2)
    total = net.op("ReduceMax", net.op("ReduceMean", joined, axes=[1]), keepdims=0)
    assert_matches(net.model(joined, total), (2, 19, 36), rewrite=rewrite)


def test_preparing_is_repeatable_and_preparing_again_changes_nothing():
    once = tunebook.prepare(mobile_block())
    assert tvm_ffi.structural_equal(once, tunebook.prepare(mobile_block()))
    assert tvm_ffi.structural_equal(once, tunebook.prepare(once))


def test_without_rewriting_the_kernels_are_those_of_stocks_pipeline():
    from tvm.relax.frontend.onnx import from_onnx

    names = "DecomposeOpsForInference CanonicalizeBindings LegalizeOps AnnotateTIROpPattern"
    steps = [getattr(relax.transform, n)() for n in f"{names} FoldConstant FuseOps FuseTIR".split()]
    with HOST:
        theirs = tvm.transform.Sequential(steps)(from_onnx(mobile_block()))
    tasks = ms.relax_integration.extract_tasks(theirs, HOST)
    weights = {tvm_ffi.StructuralKey(task.dispatched[0]): task.weight for task in tasks}

    ours = kernels_of([tunebook.prepare(mobile_block(), rewrite=False)], ["main"])

    assert len(ours) >= 5
    assert all(weights[tvm_ffi.StructuralKey(kernel.mod)] == kernel.weight for kernel in ours)


def two_layers(last):
    x = relax.Var("x", relax.TensorType((16, 16), "float32"))
    weights = relax.const(np.random.default_rng(0).normal(size=(16, 16)).astype("float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit(relax.op.nn.relu(relax.op.matmul(x, weights)))
            y = builder.emit_output(last(builder, y))
        builder.emit_func_output(y)
    return builder.get()


def test_the_name_of_a_users_kernel_does_not_change_how_the_graph_is_prepared():
    def kernels(name):
        mod = two_layers(lambda b, y: b.emit_te(tvm.topi.nn.softmax, y, primfunc_name_hint=name))
        return [kernel.mod for kernel in kernels_of([tunebook.prepare(mod, HOST)], ["main"])]

    assert len(kernels("fused_mine")) == 2
    assert tvm_ffi.structural_equal(kernels("fused_mine"), kernels("mine"))


@pytest.mark.parametrize("last", [relax.op.nn.softmax, relax.op.tanh], ids=["apart", "fused"])
def test_a_graph_is_left_alone_only_once_stock_tvm_has_fused_it(last):
    mod = two_layers(lambda _, y: last(y))
    for step in ("LegalizeOps", "AnnotateTIROpPattern", "FuseOps"):
        mod = getattr(relax.transform, step)()(mod)
        assert kernel_names(mod)[0].startswith("fused_matmul_")
    mod = relax.transform.FuseTIR()(mod)
    assert tvm_ffi.structural_equal(tunebook.prepare(mod, HOST), mod)


def test_a_symbolic_dimension_compiles_for_every_size():
    weights = np.random.default_rng(0).normal(size=(16, 24)).astype("float32")
    x = relax.Var("x", relax.TensorType((tvm.tirx.Var("n", "int64"), 16), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(relax.op.nn.softmax(relax.op.matmul(x, relax.const(weights))))
    executable = tunebook.compile(builder.get())
    for rows in (1, 13):
        data = np.random.default_rng(rows).normal(size=(rows, 16)).astype("float32")
        scores = np.exp(data @ weights)
        expected = scores / scores.sum(1, keepdims=True)
        np.testing.assert_allclose(run_executable(executable, data)[0], expected, atol=1e-5)
    with pytest.raises(tunebook.TunebookError, match="give the shapes"):
        tunebook.tune(builder.get(), db="never-made")
    fixed = tunebook.prepare(builder.get(), shapes={"x": [5, 16]})
    assert all(kernel.is_tunable for kernel in kernels_of([fixed], ["main"]))
