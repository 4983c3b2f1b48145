"""Non-maximum suppression: the best boxes of each class, without those that overlap a better."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tunebook._compiler.frontend.builder import arrays, heaps
from tunebook._compiler.frontend.builder.kernels import each_row, sequential
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, converts
from tunebook._compiler.frontend.onnx.operators.selection import coordinates_of, true_places
from tunebook._ir.statements import (
    Expr,
    Variable,
    as_expr,
    loop,
    repeat_while,
    scratch,
    store,
    when,
)

# A box is compared with so many of those that were kept, at a time.
_RUN = 16


def _corners(boxes: Tensor, is_centred: bool) -> tuple[Tensor, Tensor]:
    first, second = arrays.split(boxes, 2, [2, 2])
    if is_centred:
        return first - second / 2, first + second / 2
    return first.apply("minimum", second), first.apply("maximum", second)


def _area(*boxes: Sequence[Expr]) -> Expr:
    """Return the area that one or two boxes all cover. A box is its two starts and its two ends."""
    a, b = boxes[0], boxes[-1]
    height, width = (
        tirx.max(tirx.min(a[axis + 2], b[axis + 2]) - tirx.max(a[axis], b[axis]), 0.0)
        for axis in (0, 1)
    )
    return height * width


def _overlaps(box: Sequence[Expr], kept: Any, row: Sequence[Expr], count: Expr, most: Expr) -> Expr:
    """Tell whether a box shares more than ``most`` of its union with any that was kept."""
    area, is_found, run = Variable(_area(box), "float32"), Variable(0, "int32"), Variable(0)
    with repeat_while(tirx.And(is_found.value == 0, run.value * _RUN < count)):
        shared, marks = scratch([_RUN], "float32"), scratch([_RUN], "int32")
        with loop(_RUN, "vectorized") as lane:
            *other, other_area = (kept[*row, run.value, as_expr(n), lane] for n in range(5))
            store(shared, lane, _area(box, other))
            share = shared[lane] / (area.value + other_area - shared[lane])
            store(marks, lane, tirx.And(shared[lane] > 0, share > most))
        with loop(_RUN) as lane:
            is_found.set(is_found.value | marks[lane])
        run.set(run.value + 1)
    return is_found.value != 0


@converts("NonMaxSuppression")
def suppress(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None,
    overlap: Tensor | None,
    least_score: Tensor | None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    graph, (batch, classes, count) = node.graph, scores.shape
    corners = _corners(graph.require_shape(boxes, [batch, count, 4]), bool(center_point_box))
    limit = arrays.reshape(most or graph.constant(0), [])
    threshold = arrays.reshape(overlap or graph.constant(0, "float32"), [])
    floor = least_score and arrays.reshape(least_score, [])
    room = count
    if limit.is_constant:
        room = graph.sizes.smaller(count, min(max(int(limit.array), 1), 2**31 - 1))

    def write(order: Any, is_kept: Any, candidates: Any, kept: Any) -> None:
        with each_row(graph, [batch, classes], count) as row:
            # Most boxes are never reached, so they wait in a heap and are not sorted.
            heap, left, found = heaps.Heap(candidates, row, tirx.GT), Variable(0), Variable(0)
            with loop(count) as box:
                heap[left.value] = heaps.sort_key(scores[*row, box], box, largest=True)
                left.set(
                    left.value + ((scores[*row, box] > floor[()]).astype("int64") if floor else 1)
                )
            heap.arrange(left.value)
            with repeat_while(tirx.And(left.value > 0, found.value < limit[()])):
                best = Variable(heaps.place_of(heap.pop(left.value))).value
                left.set(left.value - 1)
                sides = [
                    Variable(corner[row[0], best, axis], "float32").value
                    for corner in corners
                    for axis in (0, 1)
                ]
                with when(tirx.Not(_overlaps(sides, kept, row, found.value, threshold[()]))):
                    run, lane = found.value // _RUN, found.value % _RUN
                    with when(lane == 0), loop(5) as n, loop(_RUN) as empty:
                        store(kept, (*row, run, n, empty), 0)
                    for n, value in enumerate([*sides, _area(sides)]):
                        store(kept, (*row, run, n, lane), value)
                    store(order, (*row, found.value), best)
                    found.set(found.value + 1)
            with loop(room) as rank:
                store(is_kept, (*row, rank), rank < found.value)

    shape, runs = [batch, classes, room], (room + _RUN - 1) // _RUN
    results = [(shape, "int64"), (shape, "bool"), (scores.shape, "int64")]
    results.append(([batch, classes, runs, 5, _RUN], "float32"))
    order, is_kept, *_ = sequential(graph, results, write, "suppress")
    image, kind, rank = coordinates_of(true_places(is_kept), shape)
    box = graph.compute(rank.shape, lambda i: order[image[i], kind[i], rank[i]], "boxes")
    return arrays.stack([image, kind, box], 1)
