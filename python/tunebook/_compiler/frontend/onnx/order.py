"""Which nodes of an ONNX graph are needed, and in what order."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from tunebook._errors import TunebookError


def subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """Yield these nodes and those of the graphs inside them."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def names_read(node: Any) -> set[str]:
    """Return the values that a node reads, itself or through the graphs inside it."""
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {value.name for value in graph.output}.union(*map(names_read, graph.node))
        own = [value.name for value in (*graph.input, *graph.initializer)]
        names |= inner.difference(own, *(inside.output for inside in graph.node))
    return names - {""}


def always_read(nodes: Sequence[Any], outputs: Iterable[str]) -> set[str]:
    """Return the values that these outputs need, whichever branch each If takes."""
    names = set(outputs)
    for node in needed_nodes(nodes, names):
        if node.op_type == "If" and (branches := subgraphs(node)):
            each = (always_read(b.node, [value.name for value in b.output]) for b in branches)
            names |= {*node.input} | (set.intersection(*each) & names_read(node))
        else:
            names |= names_read(node)
    return names


def needed_nodes(nodes: Sequence[Any], outputs: Iterable[str]) -> list[Any]:
    """Return the nodes that the outputs depend on, in the file's order as far as that is valid.

    The standard asks for sorted nodes, but some optimisers write them unsorted.
    """
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    needs: dict[int, set[int]] = {}
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (place := pending.pop()) not in needs:
            needs[place] = {makers[name] for name in names_read(nodes[place]) if name in makers}
            pending += needs[place]
    sorter, ready, ordered = TopologicalSorter(needs), list[int](), []
    try:
        sorter.prepare()
    except CycleError as error:
        node = nodes[error.args[1][0]]
        raise TunebookError(f"node {name_of(node)!r} depends on its own result") from error
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        sorter.done(place := heapq.heappop(ready))
        ordered.append(nodes[place])
    return ordered


def name_of(node: Any) -> str:
    """Return a node's name. One that has none goes by its first output."""
    return str(node.name or next(filter(None, node.output), node.op_type))
