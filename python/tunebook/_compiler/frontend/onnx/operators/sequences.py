"""Sequences, as Python lists. Their lengths and the places used must be known while compiling."""

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.sizes import ShapeError
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, converts


def _place(position: Tensor | None, default: int, highest: int, length: int) -> int:
    place = default if position is None else int(position.array.item())
    if not -length <= place <= highest:
        raise ShapeError(f"a sequence of {length} tensors has no place {place}")
    return place + length if place < 0 else place


@converts("SequenceEmpty")
def empty(*, dtype: int = 0) -> list[Tensor]:
    return []


@converts("SequenceConstruct")
def construct(*items: Tensor) -> list[Tensor]:
    return list(items)


@converts("SequenceLength")
def length_of(node: Node, items: list[Tensor]) -> Tensor:
    return node.graph.constant(len(items), "int64")


@converts("SequenceAt")
def item_at(items: list[Tensor], position: Tensor) -> Tensor:
    return items[_place(position, 0, len(items) - 1, len(items))]


@converts("SequenceInsert")
def insert(items: list[Tensor], item: Tensor, position: Tensor | None) -> list[Tensor]:
    place = _place(position, len(items), len(items), len(items))
    return [*items[:place], item, *items[place:]]


@converts("SequenceErase")
def erase(items: list[Tensor], position: Tensor | None) -> list[Tensor]:
    return list(arrays.replaced(items, _place(position, -1, len(items) - 1, len(items))))


@converts("ConcatFromSequence")
def join(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return arrays.stack(items, axis) if new_axis else arrays.concat(items, axis)


@converts("SplitToSequence")
def split(x: Tensor, given: Tensor | None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    graph = x.graph
    if given and given.rank:
        lengths = graph.read_sizes(given)
        x = graph.require_shape(x, arrays.replaced(x.shape, x.axis(axis), graph.size(sum(lengths))))
    else:
        total, each = x.fixed(axis, "the axis that it splits"), int(given.array) if given else 1
        lengths = [min(each, total - start) for start in range(0, total, each)]
    parts = arrays.split(x, axis, lengths)
    return parts if given or keepdims else [arrays.pick(part, axis, 0) for part in parts]
