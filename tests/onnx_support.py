"""Builds small ONNX graphs, and compares what tunebook makes of them with ONNX Runtime."""

import re

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import tunebook

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


class Builder:
    """``g.Relu(x)`` adds a node, and ``g.ms("Gelu", x)`` one of Microsoft's; ``g.ml`` is alike.

    An argument that is not a name becomes a constant: int64 for whole numbers, else float32.
    """

    def __init__(self, opset=21, prefix="", ml_opset=3):
        self.ml_opset = ml_opset
        self.opset, self.prefix, self.rng = opset, prefix, np.random.default_rng(0)
        self.nodes, self.constants, self.inputs, self.functions = [], [], {}, []

    def input(self, *shape, dtype="float32", values=None, name=None):
        """A size may be a name. ``values`` is the array, or makes one from the shape."""
        name = name or f"{self.prefix}x{len(self.inputs)}"
        self.inputs[name] = shape, np.dtype(dtype), values
        return name

    def indices(self, *shape, below, dtype="int64"):
        return self.input(*shape, dtype=dtype, values=lambda s: self.rng.integers(0, below, s))

    def random(self, shape, dtype="float32"):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.rng.uniform(-1, 1, shape), dtype)
        if np.dtype(dtype).kind == "b":
            return np.asarray(self.rng.random(shape) < 0.5)
        limits = np.iinfo(dtype)
        return self.rng.integers(max(limits.min, -128), min(limits.max, 255) + 1, shape, dtype)

    def weights(self, *shape, dtype="float32", scale=0.5):
        array = self.random(shape, dtype)
        return self.constant(array * scale if array.dtype.kind == "f" else array, dtype)

    def constant(self, value, dtype=None):
        array = np.asarray(value, dtype)
        array = array.astype("float32") if dtype is None and array.dtype == float else array
        name = f"{self.prefix}c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def node(self, operator, *inputs, outputs=1, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [f"{self.prefix}t{len(self.nodes)}_{n}" for n in range(outputs)]
        name = f"{self.prefix}{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def ms(self, operator, *inputs, **attributes):
        return self.node(operator, *inputs, domain=MICROSOFT, **attributes)

    def ml(self, operator, *inputs, **attributes):
        return self.node(operator, *inputs, domain=ML, **attributes)

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.node(operator, *inputs, **attributes)

    def graph(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (shape, dtype, _) in self.inputs.items()
        ]
        results = list(map(helper.make_empty_tensor_value_info, flat(outputs)))
        return helper.make_graph(self.nodes, f"{self.prefix}graph", inputs, results, self.constants)

    def model(self, *outputs):
        domains = {node.domain for node in self.nodes} - {""}
        opsets = [helper.make_opsetid(d, self.ml_opset if d == ML else 1) for d in domains] + [
            helper.make_opsetid("", self.opset)
        ]
        return helper.make_model(
            self.graph(*outputs), opset_imports=opsets, ir_version=10, functions=self.functions
        )

    def feeds(self, **sizes):
        arrays = {}
        for name, (shape, dtype, values) in self.inputs.items():
            shape = [eval(n, {}, sizes) if isinstance(n, str) else n for n in shape]
            given = values(shape) if callable(values) else values
            arrays[name] = self.random(shape, dtype) if given is None else np.asarray(given, dtype)
        return arrays


def flat(items):
    return [items] if isinstance(items, str) else [name for item in items for name in flat(item)]


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Its 8-bit products saturate without VNNI, unless an optimiser of its own prevents that.
    if not any(
        re.match("Q(Linear|Gemm|Att)|.*Integer|Dyn.*Mul", n.op_type) for n in model.graph.node
    ):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_agrees(g, *outputs, dims=None, at=({},), tolerance=1e-4, steps=0, **options):
    """Compile once, and compare at the sizes in ``at``. Integers may be off by ``steps``."""
    model = g.model(*outputs)
    reference = session(model)
    for value, described in zip(model.graph.output, reference.get_outputs(), strict=True):
        if described.type == "tensor(float16)":
            value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype("float16"))
    compiled = tunebook.compile(model, dims=dims, check=False, threads=2, **options)
    fixed = {name: size for name, size in (dims or {}).items() if isinstance(size, int)}
    for sizes in at:
        feeds = g.feeds(**fixed | sizes)
        pairs = zip(compiled(feeds).items(), reference.run(None, feeds), strict=True)
        for (name, got), wanted in pairs:
            where = f"{name} at {sizes}"
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), where
            finite = np.abs(wanted[np.isfinite(wanted)].astype(float))
            allowed = (
                tolerance * max(finite.max(initial=0), 0.1) if got.dtype.kind == "f" else steps
            )
            np.testing.assert_allclose(got.astype(float), wanted, 0, allowed, err_msg=where)
    return compiled


def onnx_runtime_at(model, level):
    """Return a function for a model's first output, with each MatMulNBits at an accuracy level."""
    changed = type(model).FromString(model.SerializeToString())
    for attribute in (a for node in changed.graph.node for a in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = level
    opened = session(changed)
    return lambda feeds: opened.run(None, feeds)[0]
