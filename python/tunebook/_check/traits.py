"""What a check needs to know of an ONNX model: its valid inputs, and how exact it can be."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx

from tunebook._compiler.frontend.onnx.order import all_nodes

#: The allowed error, as a share of an output's largest value, by the model's coarsest numbers.
#: In a quantised model, a value that is rounded the other way moves all that come after it.
_FLOAT32, _FLOAT16, _QUANTIZED = 1e-3, 2e-2, 0.15

_ROUNDS_TO_STEPS = re.compile(r"(Dynamic)?Quantize|Q[A-Z]|MatMulNBits")
_KEEPS_VALUES = re.compile(
    r"(Cast|Concat|Expand|Flatten|Identity|Reshape|Slice|Squeeze|Tile|Transpose|Unsqueeze)$"
)
#: For each operator that looks values up, the places of its indices and of their table.
_LOOKUPS = {
    "EmbedLayerNormalization": ((0, 2), (1, 4), (8, 3)),
    "Gather": ((1, 0),),
    "GatherBlockQuantized": ((1, 0),),
}
_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


@dataclass(frozen=True)
class Traits:
    tolerance: float
    #: For each input that indexes a table of weights, the length of that table.
    index_limits: dict[str, int]
    #: Whether a mask may have zeros. Some operators leave the outputs of padding undefined.
    allows_padding: bool
    has_loop: bool

    @property
    def is_quantized(self) -> bool:
        return self.tolerance == _QUANTIZED


def traits_of(model: Any) -> Traits:
    graph = model.graph
    nodes = [*all_nodes(graph.node), *(n for f in model.functions for n in all_nodes(f.node))]
    operators = {node.op_type for node in nodes}
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    types |= {tensor.data_type for tensor in graph.initializer}
    types |= {a.i for node in nodes if node.op_type == "Cast" for a in node.attribute}
    if any(map(_ROUNDS_TO_STEPS.match, operators)) or onnx.TensorProto.BFLOAT16 in types:
        tolerance = _QUANTIZED
    else:
        tolerance = _FLOAT32 if types.isdisjoint(_HALVES) else _FLOAT16
    limits: dict[str, int] = {}
    for name, length in _tables_indexed(graph):
        limits[name] = min(length, limits.get(name, length))
    return Traits(tolerance, limits, "GroupQueryAttention" not in operators, "Loop" in operators)


def _tables_indexed(graph: Any) -> Iterator[tuple[str, int]]:
    sources = {value.name: {value.name} for value in graph.input}
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Cast", "DequantizeLinear", "Identity") and node.input[0] in tables:
            tables[node.output[0]] = tables[node.input[0]]
        elif _KEEPS_VALUES.match(node.op_type):
            given = node.input if node.op_type == "Concat" else node.input[:1]
            sources[node.output[0]] = set().union(*(sources.get(name, ()) for name in given))
        axis = next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0)
        for indices, table in _LOOKUPS.get(node.op_type, ()):
            if (
                indices < len(node.input)
                and table < len(node.input)
                and node.input[table] in tables
            ):
                for name in sources.get(node.input[indices], ()):
                    yield name, tables[node.input[table]][axis]
