"""Replaces nodes of an ONNX graph."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from tunebook._compiler.frontend.onnx.order import subgraphs


@dataclass
class Replacement:
    """The nodes that replace one node. Their names and their outputs begin with ``prefix``."""

    prefix: str
    nodes: list[Any] = field(default_factory=list)

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.prefix}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, value: Any) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.asarray(value)))


def replace_nodes(graph: Any, replacement: Callable[[Any], Replacement | None]) -> None:
    """Offer each node, in subgraphs too, to a function that returns None to keep it."""
    for place in reversed(range(len(graph.node))):
        for inner in subgraphs(graph.node[place]):
            replace_nodes(inner, replacement)
        if new := replacement(graph.node[place]):
            del graph.node[place]
            for node in reversed(new.nodes):
                graph.node.insert(place, node)
