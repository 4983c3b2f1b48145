"""What a check needs to know of an ONNX model: its valid inputs, and how exact it can be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunebook._check.joins import Join, joins_of
from tunebook._check.lineage import KEEPS_VALUES, Lineage, lineages
from tunebook._compiler.frontend.onnx.order import all_nodes, subgraphs

#: By the coarsest numbers that an output has gone through: its allowed error, and the share by
#: which inputs are moved to stand in for the roundings of every layer.
_PRECISIONS = {
    Lineage.BFLOAT16: (0.15, 8e-3),
    Lineage.STEPS | Lineage.FLOAT16: (0.15, 1e-3),
    # A value that is rounded to the other step moves all that come after it.
    Lineage.STEPS: (0.15, 4e-6),
    Lineage.FLOAT16: (2e-2, 1e-3),
    Lineage(0): (1e-3, 4e-6),
}
_HASHING = {"BitShift", "BitwiseAnd", "BitwiseXor", "Mod"}
#: For each operator that can make a tensor of any size, the first of its inputs that says which.
_SIZED_BY = {"ConstantOfShape": 0, "Range": 0}
_SIZED_BY |= dict.fromkeys(("Col2Im", "DFT", "Expand", "OneHot", "Pad", "Resize", "Tile"), 1)
#: For each operator that looks values up, the places of its indices and of their table.
_LOOKUPS = {
    "EmbedLayerNormalization": ((0, 2), (1, 4), (8, 3)),
    "Gather": ((1, 0),),
    "GatherBlockQuantized": ((1, 0),),
}


@dataclass(frozen=True)
class OutputTraits:
    lineage: Lineage
    tolerance: float
    rounding: float
    #: How it is joined from several tensors. Only looked for where a budget needs it.
    join: Join | None = None

    @property
    def flips(self) -> float:
        """The share of whole numbers that may differ. Those that no float has decided are exact."""
        return min(self.tolerance, 0.02) if Lineage.FLOATS in self.lineage else 0.0

    @property
    def varies(self) -> bool:
        return bool(self.lineage & (Lineage.VALUES | Lineage.NOISE))

    @property
    def has_noise(self) -> bool:
        return Lineage.NOISE in self.lineage

    @property
    def is_coarse(self) -> bool:
        return bool(self.lineage & (Lineage.STEPS | Lineage.FLOAT16 | Lineage.BFLOAT16))

    def has_steps(self, dtype: np.dtype[Any]) -> bool:
        """Tell whether whole numbers of this type stand for amounts, as quantised ones do."""
        is_narrow = dtype.kind in "iu" and dtype.itemsize <= 2
        return is_narrow and self.is_coarse and Lineage.PLACES not in self.lineage


@dataclass(frozen=True)
class Traits:
    outputs: list[OutputTraits]
    #: For each input that indexes a table of weights, the length of that table.
    index_limits: dict[str, int]
    #: Whether a mask may have zeros. Some operators leave the outputs of padding undefined.
    allows_padding: bool
    has_loop: bool
    #: Whether whole numbers may be large. They may not if they could be sizes or counts of steps.
    allows_large_numbers: bool
    #: Whether it seems to hash whole numbers, whose products then wrap.
    may_wrap: bool


def traits_of(model: Any, outputs: Sequence[str], finds_joins: bool = False) -> Traits:
    graph = model.graph
    operators = {n.op_type for owner in (graph, *model.functions) for n in all_nodes(owner.node)}
    limits: dict[str, int] = {}
    for name, length in _tables_indexed(graph):
        limits[name] = min(length, limits.get(name, length))
    joins = joins_of(model, outputs) if finds_joins else [None] * len(outputs)
    own = [
        OutputTraits(lineage, *_precision(lineage), join)
        for lineage, join in zip(lineages(model, outputs), joins, strict=True)
    ]
    sizes = [
        x for n in graph.node if n.op_type in _SIZED_BY for x in n.input[_SIZED_BY[n.op_type] :]
    ]
    is_flat = not model.functions and not any(map(subgraphs, graph.node))
    allows_large = is_flat and not any(Lineage.VALUES in size for size in lineages(model, sizes))
    return Traits(
        own,
        limits,
        allows_padding="GroupQueryAttention" not in operators,
        has_loop="Loop" in operators,
        allows_large_numbers=allows_large,
        may_wrap=allows_large and not operators.isdisjoint(_HASHING),
    )


def _precision(lineage: Lineage) -> tuple[float, float]:
    return next(precision for kind, precision in _PRECISIONS.items() if kind in lineage)


def _tables_indexed(graph: Any) -> Iterator[tuple[str, int]]:
    sources = {value.name: {value.name} for value in graph.input}
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Cast", "DequantizeLinear", "Identity") and node.input[0] in tables:
            tables[node.output[0]] = tables[node.input[0]]
        elif KEEPS_VALUES.match(node.op_type) or node.op_type == "Where":
            given = node.input if node.op_type in ("Concat", "Where") else node.input[:1]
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
