"""Changes to a model after which ONNX Runtime computes it as the standard says."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from tunebook._compiler.frontend.onnx.editing import Replacement, replace_nodes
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


def make_exact(model: Any) -> None:
    for owner in (model.graph, *model.functions):
        for node in all_nodes(owner.node):
            for attribute in node.attribute:
                if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                    attribute.i = 0  # a higher level lets it round the activations to 8 bits
    signed, numbers = set(_signed_bytes(model.graph)), itertools.count()

    def exact(node: Any) -> Replacement | None:
        if node.op_type not in _INTEGER_PRODUCTS:
            return None
        return _with_unsigned_weights(node, signed, f"tunebook_unsigned_{next(numbers)}")

    replace_nodes(model.graph, exact)


def _signed_bytes(graph: Any) -> Iterator[str]:
    yield from (t.name for t in graph.initializer if t.data_type == TensorProto.INT8)
    yield from (v.name for v in graph.input if v.type.tensor_type.elem_type == TensorProto.INT8)
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].t.data_type == TensorProto.INT8:
            yield node.output[0]
        for inner in subgraphs(node):
            yield from _signed_bytes(inner)


def _with_unsigned_weights(node: Any, signed: set[str], prefix: str) -> Replacement | None:
    """Without VNNI, its products of unsigned by signed bytes saturate. So add 128 to the latter."""
    activations, weights = _INTEGER_PRODUCTS[node.op_type]
    inputs, new = dict(enumerate(node.input)), Replacement(prefix)
    if any(inputs.get(place) in signed for place in activations):
        return None
    for places in weights:
        if any(inputs.get(place) in signed for place in places):
            for place in places:
                given = inputs.get(place) or new.constant(np.int8(0))
                wide = new.add("Cast", given, to=TensorProto.INT32)
                moved = new.add("Add", wide, new.constant(np.int32(128)))
                inputs[place] = new.add("Cast", moved, to=TensorProto.UINT8)
    new.nodes.append(changed := onnx.NodeProto())
    changed.CopyFrom(node)
    changed.input[:] = [inputs.get(place, "") for place in range(max(inputs) + 1)]
    return new
