"""What each value of an ONNX graph is made from, which says how exact it can be."""

import enum
import functools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnx import TensorProto

from tunebook._check.rounded_data import may_round_data
from tunebook._compiler.frontend.onnx.order import all_nodes, names_read, needed_nodes, subgraphs

RANDOM_OPERATORS = re.compile(r"(Bernoulli|Random(Normal|Uniform)(Like)?)$")
#: Operators that only move the values of their first input. Concat moves those of all.
KEEPS_VALUES = re.compile(
    r"(Cast|Concat|Expand|Flatten|Identity|Reshape|Slice|Squeeze|Tile|Transpose|Unsqueeze)$"
)
_ROUNDS_TO_STEPS = re.compile(r"(Dynamic)?Quantize|Q(?!MoE)[A-Z]")
_GIVES_PLACES = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK")


class Lineage(enum.Flag):
    #: It depends on an input's size, or on its values.
    SIZES, VALUES = enum.auto(), enum.auto()
    #: The numbers that it has gone through. Narrow weights do not count, as nothing rounds them.
    FLOATS, FLOAT16, BFLOAT16, STEPS = enum.auto(), enum.auto(), enum.auto(), enum.auto()
    #: It comes from places, such as ArgMax's, which are not near one another as amounts are.
    PLACES = enum.auto()
    NOISE = enum.auto()
    #: It comes from a matmul that may round its data to 8 bits, and need not.
    ROUNDED_DATA = enum.auto()


_NOTHING, _HALVES = Lineage(0), Lineage.FLOAT16 | Lineage.BFLOAT16
_TYPES = {
    TensorProto.FLOAT: Lineage.FLOATS,
    TensorProto.DOUBLE: Lineage.FLOATS,
    TensorProto.FLOAT16: Lineage.FLOATS | Lineage.FLOAT16,
    TensorProto.BFLOAT16: Lineage.FLOATS | Lineage.BFLOAT16,
}


def lineages(model: Any, values: Iterable[str]) -> list[Lineage]:
    graph, values = model.graph, list(values)
    functions = {(function.domain, function.name): function for function in model.functions}
    given = Lineage.SIZES | Lineage.VALUES
    known = {v.name: given | _of_type(v.type.tensor_type.elem_type) for v in graph.input}
    known |= {tensor.name: _of_type(tensor.data_type) for tensor in graph.initializer}
    stored = set(known)  # numbers as they came, which no arithmetic has rounded yet
    for node in needed_nodes(graph.node, values):
        lineage = _union(known.get(name, _NOTHING) for name in names_read(node))
        moved = node.input if node.op_type == "Concat" else node.input[:1]
        is_move = KEEPS_VALUES.match(node.op_type) or node.op_type in ("Constant", "Gather")
        is_stored = bool(is_move) and stored.issuperset(moved)
        if node.op_type in ("Shape", "Size"):
            lineage &= Lineage.SIZES
        elif node.op_type == "Cast" and is_stored:
            lineage &= ~_HALVES
        added = _union(_added_by([node], functions))
        if is_stored and not (node.op_type == "Cast" and added & _HALVES):
            stored.update(node.output)
        lineage |= added
        if not lineage & (given | Lineage.NOISE):
            lineage &= ~Lineage.STEPS  # weights are quantised alike in every run
        known |= dict.fromkeys(node.output, lineage)
    return [known.get(name, _NOTHING) for name in values]


def _added_by(nodes: Iterable[Any], functions: Mapping[tuple[str, str], Any]) -> Iterator[Lineage]:
    """Whatever happens inside a subgraph or a function counts for all of its results."""
    for node in all_nodes(nodes):
        if function := functions.get((node.domain, node.op_type)):
            others = {key: other for key, other in functions.items() if other is not function}
            yield from _added_by(function.node, others)
        for graph in subgraphs(node):
            yield from (_of_type(tensor.data_type) for tensor in graph.initializer)
        for attribute in node.attribute:
            is_type = attribute.name in ("dtype", "output_dtype", "to")
            yield _of_type(attribute.i if is_type else attribute.t.data_type)
        if _ROUNDS_TO_STEPS.match(node.op_type):
            yield Lineage.FLOATS | Lineage.STEPS
        elif RANDOM_OPERATORS.match(node.op_type):
            yield Lineage.FLOATS | Lineage.NOISE
        elif node.op_type in _GIVES_PLACES:
            yield Lineage.PLACES
        elif may_round_data(node):
            yield Lineage.FLOATS | Lineage.ROUNDED_DATA


@functools.cache
def _of_type(code: int) -> Lineage:
    if TensorProto.DataType.Name(code).startswith("FLOAT8"):
        return Lineage.FLOATS | Lineage.STEPS
    return _TYPES.get(code, _NOTHING)


def _union(lineages: Iterable[Lineage]) -> Lineage:
    return functools.reduce(operator.or_, lineages, _NOTHING)
