"""Which nodes of a model each kernel computes."""

from dataclasses import replace

import numpy as np
from tvm import relax
from tvm_support import HOST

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
