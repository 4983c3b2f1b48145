"""Which nodes of a model each kernel computes."""

import re
from dataclasses import replace

import numpy as np
import pytest
from onnx_support import Builder
from tvm import relax
from tvm_support import HOST

import tunebook
from tunebook._compiler.prepared import prepare_all
from tunebook._compiler.signature import signature_of


def test_a_kernel_names_the_nodes_of_all_its_calls_after_packing_and_fusing():
    builder, rng = relax.BlockBuilder(), np.random.default_rng(0)
    x = relax.Var("x", relax.TensorType((8, 64), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            for layer in "ab":
                weights = relax.const(rng.random((64, 64), "float32"))
                x = builder.emit(relax.op.matmul(x, weights), f"dense_{layer}")
                x = builder.emit(relax.op.nn.relu(x), f"relu_{layer}")
            x = builder.emit(relax.op.nn.softmax(x), "last")
            x = builder.emit_output(relax.op.sum(x, 0), "last")
        builder.emit_func_output(x)
    nodes = {name: f"/{name}" for name in ("dense_a", "relu_a", "dense_b", "relu_b", "last")}
    prepared = prepare_all([builder.get()], HOST, None, True)
    model = replace(prepared.models[0], nodes=nodes)
    sources = {kernel.name: "default" for kernel in prepared.kernels}

    kernels = signature_of(model, HOST, prepared.kernels, sources).kernels

    assert [kernel.nodes for kernel in kernels] == [
        ["/dense_a", "/relu_a", "/dense_b", "/relu_b"],
        ["/last"],
        ["/last"],
    ]


def products_named(g, *outputs):
    """Return, for each kernel that computes some, the model's convolutions and matmuls."""
    kernels = tunebook.compile(g.model(*outputs)).signature.kernels
    products = (kernel for kernel in kernels if re.search("conv|matmul", kernel.name))
    named = ([node for node in k.nodes if re.match("Conv|MatMul", node)] for k in products)
    return sorted(sorted(nodes) for nodes in named if nodes)


@pytest.mark.parametrize(("channels", "size", "window"), [(8, 10, 1), (64, 28, 3)])
def test_a_convolution_keeps_its_node_through_a_new_layout_and_a_folded_norm(
    channels, size, window
):
    g = Builder()
    x = g.Conv(g.input(1, channels, size, size), g.weights(channels, channels, window, window))
    variance = g.constant(np.ones(channels))
    x = g.BatchNormalization(x, *(g.weights(channels) for _ in range(3)), variance)
    x = g.Conv(g.Relu(x), g.weights(channels, 1, 3, 3), group=channels)

    assert {node for nodes in products_named(g, x) for node in nodes} == {"Conv0", "Conv3"}


def test_a_quantised_convolution_keeps_its_node():
    g = Builder()
    x = g.DequantizeLinear(g.input(1, 8, 9, 9, dtype="uint8"), 0.02)
    x = g.Conv(x, g.DequantizeLinear(g.weights(16, 8, 3, 3, dtype="int8"), 0.01))

    assert products_named(g, g.QuantizeLinear(x, 0.5)) == [["Conv2"]]


def test_merged_projections_name_all_their_nodes():
    g = Builder()
    x = g.Tanh(g.input(1, 5, 24))
    projected = (g.Add(g.MatMul(x, g.weights(24, 32)), g.weights(32)) for _ in range(3))
    outputs = [g.Reshape(y, [1, 5, 4, 8]) for y in projected]

    assert products_named(g, *outputs) == [["MatMul1", "MatMul4", "MatMul7"]]
