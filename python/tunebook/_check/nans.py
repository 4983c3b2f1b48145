"""Finds the outputs that a NaN makes uncertain, since engines differ in how they treat NaN."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from tunebook._check.inputs import Engine, Inputs
from tunebook._compiler.frontend.onnx.order import all_nodes, names_read, needed_nodes
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array

#: Operators that turn some numbers into NaN.
_PARTIAL = ("Acos", "Acosh", "Asin", "Atanh", "Div", "Log", "Log1p", "Pow", "ReduceLogSum", "Sqrt")
#: A library gives NaN wherever the reference does, and may give more.
_SPREADING = re.compile(r"((Reduce)?(Max|Min)|Clip|\w*Conv|Hard(Sigmoid|Swish)|\w*Relu|Resize)$")
#: No result is the right one.
_UNDEFINED = re.compile(
    r"(Arg\w+|Cast\w*|GridSample|Hardmax|\w*MaxPool|NonMaxSuppression|\w*Quantize\w+|Sign|TopK"
    r"|TreeEnsemble\w*|Unique)$"
)
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


@dataclass(frozen=True)
class Doubt:
    """Which kinds of operator a NaN has met on its way to an output."""

    spreading: bool
    undefined: bool

    def excuses(self, got: Array, wanted: Array) -> bool:
        if self.undefined or not self.spreading:
            return self.undefined
        return got.shape != wanted.shape or not (np.isnan(wanted) & ~np.isnan(got)).any()


def doubts(
    graph: Any, outputs: Sequence[str], engine_for: Callable[[list[str]], Engine], inputs: Inputs
) -> list[Doubt]:
    """Return each output's doubt. ``engine_for`` gives a reference for values inside the graph."""
    nodes = needed_nodes(graph.node, outputs)
    values, suspects = dict(inputs), [n.output[0] for n in nodes if n.op_type in _PARTIAL]
    try:
        values.update(zip(suspects, engine_for(suspects)(inputs) if suspects else (), strict=True))
    except TunebookError:
        values = inputs  # a PyTorch program's export may be beyond ONNX Runtime
    reached = {name for name, array in values.items() if np.isnan(array).any()}
    spreading, undefined = set[str](), set[str]()
    for node in nodes:
        read = names_read(node)
        if read.isdisjoint(reached) or node.op_type in ("Shape", "Size"):
            continue
        reached.update(node.output)
        operators = [inner.op_type for inner in all_nodes([node]) if not _is_cast_to_float(inner)]
        for kind, after in ((_SPREADING, spreading), (_UNDEFINED, undefined)):
            if any(map(kind.match, operators)) or not read.isdisjoint(after):
                after.update(node.output)
    return [Doubt(name in spreading, name in undefined) for name in outputs]


def _is_cast_to_float(node: Any) -> bool:
    return any(a.name == "to" and a.i in _FLOATS for a in node.attribute)
