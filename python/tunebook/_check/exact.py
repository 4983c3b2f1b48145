"""Changes to a model after which ONNX Runtime computes it as the standard says."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from tunebook._check.inputs import Inputs
from tunebook._compiler.frontend.onnx.editing import Replacement, replace_nodes
from tunebook._compiler.frontend.onnx.files import read_tensor
from tunebook._compiler.frontend.onnx.order import all_nodes, subgraphs

#: For each operator that multiplies 8-bit numbers, the places among its inputs of the activations
#: with their zero point, and of each weight with its zero point.
_INTEGER_PRODUCTS: dict[str, tuple[tuple[int, ...], list[tuple[int, int]]]] = {
    "DynamicQuantizeLSTM": ((), [(1, 9), (2, 11)]),
    "DynamicQuantizeMatMul": ((), [(1, 3)]),
    "MatMulInteger": ((0, 2), [(1, 3)]),
    "MatMulIntegerToFloat": ((0, 4), [(1, 5)]),
    "QAttention": ((0, 6), [(1, 7)]),
    "QGemm": ((0, 2), [(3, 5)]),
    "QLinearConv": ((0, 2), [(3, 5)]),
    "QLinearMatMul": ((0, 2), [(3, 5)]),
}


def make_exact(model: Any, path: Path) -> Inputs:
    """Return the weights that have become inputs, which each run must be given."""
    for owner in (model.graph, *model.functions):
        for node in all_nodes(owner.node):
            for attribute in node.attribute:
                if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                    attribute.i = 0  # a higher level lets it round the activations to 8 bits
    graph, numbers, fed = model.graph, itertools.count(), Inputs()
    signed, inputs = set(_signed_bytes(graph)), {value.name for value in graph.input}
    large = {t.name: t for t in graph.initializer if t.external_data and t.name not in inputs}

    def unsigned(new: Replacement, name: str) -> str:
        if name not in large:
            wide = new.add("Cast", name or new.constant(np.int8(0)), to=TensorProto.INT32)
            moved = new.add("Add", wide, new.constant(np.int32(128)))
            return new.add("Cast", moved, to=TensorProto.UINT8)
        # With its optimiser off, ONNX Runtime would convert them again in every run.
        if (own := f"tunebook_unsigned_{name}") not in fed:
            fed[own] = array = read_tensor(large[name], path).view("uint8") ^ np.uint8(128)
            graph.input.append(helper.make_tensor_value_info(own, TensorProto.UINT8, array.shape))
        return own

    def exact(node: Any) -> Replacement | None:
        if node.op_type not in _INTEGER_PRODUCTS:
            return None
        return _with_unsigned_weights(node, signed, f"tunebook_exact_{next(numbers)}", unsigned)

    replace_nodes(graph, exact)
    return fed


def _signed_bytes(graph: Any) -> Iterator[str]:
    yield from (t.name for t in graph.initializer if t.data_type == TensorProto.INT8)
    yield from (v.name for v in graph.input if v.type.tensor_type.elem_type == TensorProto.INT8)
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].t.data_type == TensorProto.INT8:
            yield node.output[0]
        for inner in subgraphs(node):
            yield from _signed_bytes(inner)


def _with_unsigned_weights(
    node: Any, signed: set[str], prefix: str, unsigned: Callable[[Replacement, str], str]
) -> Replacement | None:
    """Without VNNI, its products of unsigned by signed bytes saturate. So add 128 to the latter."""
    activations, weights = _INTEGER_PRODUCTS[node.op_type]
    inputs, new = dict(enumerate(node.input)), Replacement(prefix)
    if any(inputs.get(place) in signed for place in activations):
        return None
    for places in weights:
        if any(inputs.get(place) in signed for place in places):
            for place in places:
                inputs[place] = unsigned(new, inputs.get(place, ""))
    new.nodes.append(changed := onnx.NodeProto())
    changed.CopyFrom(node)
    changed.input[:] = [inputs.get(place, "") for place in range(max(inputs) + 1)]
    return new
