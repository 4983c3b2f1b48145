"""Operators that sort, or that keep a number of entries which depends on the data."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.kernels import elementwise, sequential
from tunebook._compiler.frontend.builder.sizes import ShapeError, Size
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, converts
from tunebook._compiler.frontend.onnx.operators.indexing import gather_elements
from tunebook._compiler.frontend.onnx.operators.reductions import running
from tunebook._ir.statements import Variable, as_expr, loop, loops, repeat_while, store, when

#: Tells, within one row, whether the entry at one place ranks after that at another.
Comparison = Callable[[tuple[Any, ...], Any, Any], Any]


def _ranking(
    x: Tensor, rows: Sequence[Size], length: Size, count: Size, after: Comparison
) -> Tensor:
    """Return the places of each row's ``count`` best entries, best first, found with a heap."""

    def write(heap: Any) -> None:
        with loops(rows) as row:

            def at(place: Any) -> Any:
                return heap[*row, as_expr(place)]

            def swap(a: Any, b: Any) -> None:
                held = Variable(at(a))
                store(heap, (*row, a), at(b))
                store(heap, (*row, b), held.value)

            def sink(start: Any, size: Any) -> None:
                """Restore the order of the heap, which keeps its worst entry on top."""
                parent = Variable(start)
                with repeat_while(2 * parent.value + 1 < size):
                    child = Variable(2 * parent.value + 1)
                    with when(child.value + 1 < size):  # noqa: SIM117 (the test emits statements)
                        with when(after(row, at(child.value + 1), at(child.value))):
                            child.set(child.value + 1)
                    moves = Variable(after(row, at(child.value), at(parent.value)), "bool")
                    with when(moves.value):
                        swap(parent.value, child.value)
                    parent.set(tirx.Select(moves.value, child.value, as_expr(size)))

            with loop(count) as place:
                store(heap, (*row, place), place)
            with loop(count) as step:
                sink(count - 1 - step, count)
            with when(as_expr(count) > 0), loop(length - count) as step:  # noqa: SIM117
                with when(after(row, at(0), step + count)):
                    store(heap, (*row, 0), step + count)
                    sink(0, count)
            with loop(count) as step:
                swap(0, count - 1 - step)
                sink(0, count - 1 - step)

    return sequential(x.graph, [([*rows, count], "int64")], write, "ranking")[0]


def _is_below(a: Any, b: Any) -> Any:
    """Order any two values. NaN is above all others, as in ONNX Runtime, NumPy and PyTorch."""
    return tirx.any(a < b, tirx.all(tirx.isnan(b), tirx.Not(tirx.isnan(a))))


def _is_tie(a: Any, b: Any) -> Any:
    return tirx.any(a == b, tirx.all(tirx.isnan(a), tirx.isnan(b)))


def best_places(x: Tensor, count: Size, largest: bool) -> Tensor:
    """Rank along the last axis. Of equal entries the earlier comes first."""

    def after(row: tuple[Any, ...], a: Any, b: Any) -> Any:
        first, second = x[*row, a], x[*row, b]
        is_worse = _is_below(first, second) if largest else _is_below(second, first)
        return tirx.any(is_worse, tirx.all(_is_tie(first, second), a > b))

    return _ranking(x, x.shape[:-1], x.shape[-1], count, after)


@converts("TopK")
def top(
    x: Tensor,
    given: Tensor | None,
    *,
    axis: int = -1,
    k: Size = 0,
    largest: int = 1,
    sorted: int = 1,  # a sorted result serves either way
) -> tuple[Tensor, Tensor]:
    graph, length = x.graph, x.shape[x.axis(axis)]
    (count,) = graph.read_sizes(given, graph.sizes.bounds(length)[1]) if given else (k,)
    if graph.sizes.proves(count > length):
        raise ShapeError(f"it takes {count} entries of an axis that has {length}")
    rows = arrays.move_axis(x, axis, -1)
    places = best_places(rows, graph.size(graph.sizes.smaller(count, length)), bool(largest))
    places = arrays.move_axis(graph.require_shape(places, [*rows.shape[:-1], count]), -1, axis)
    return gather_elements(x, places, axis=axis), places


def true_places(mask: Tensor) -> Tensor:
    """Return the places of the true entries of a tensor, as if it were flat."""
    graph, flat = mask.graph, arrays.reshape(mask.astype("bool"), [-1])
    total = arrays.reduce("sum", flat.astype("int64"), [0])
    (count,) = graph.read_sizes(total, graph.sizes.bounds(flat.shape[0])[1])

    def write(places: Any) -> None:
        found = Variable(0)
        with loop(flat.shape[0]) as place, when(flat[place]):
            store(places, found.value, place)
            found.set(found.value + 1)

    return sequential(graph, [([count], "int64")], write, "true_places")[0]


def _coordinates(places: Tensor, shape: Sequence[Size]) -> list[Tensor]:
    sizes = places.graph.sizes
    strides = [sizes.larger(sizes.product(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    return [
        places.apply("floor_divide", stride).apply("floor_mod", sizes.larger(size, 1))
        for size, stride in zip(shape, strides, strict=True)
    ]


@converts("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return arrays.stack(_coordinates(true_places(x), x.shape or [1]))


@converts("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.is_constant:
        places = x.graph.constant(condition.array.nonzero()[0])
    else:
        places = true_places(condition)
    return arrays.take(arrays.reshape(x, [-1]) if axis is None else x, places, axis or 0)


def _sorted_rows(rows: Tensor) -> Tensor:
    """Return the order that sorts the rows of a matrix as words are sorted."""
    count, width = rows.shape

    def after(_: tuple[Any, ...], a: Any, b: Any) -> Any:
        verdict = Variable(a > b, "bool")
        with loop(width) as step:
            first, second = rows[a, width - 1 - step], rows[b, width - 1 - step]
            verdict.set(
                tirx.Select(_is_tie(first, second), verdict.value, _is_below(second, first))
            )
        return verdict.value

    return _ranking(rows, [], count, count, after)


@converts("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    graph, x, axis = x.graph, arrays.reshape(x, [-1]) if axis is None else x, axis or 0
    length = x.shape[x.axis(axis)]
    width = graph.sizes.product(arrays.replaced(x.shape, x.axis(axis)))
    rows = arrays.reshape(arrays.move_axis(x, axis, 0), [length, width])
    order, steps = _sorted_rows(rows), arrays.arange(graph, length)
    ordered = arrays.take(rows, order, 0)
    previous = arrays.take(ordered, (steps - 1).apply("maximum", 0), 0)
    is_same = elementwise(_is_tie, "is_same", ordered, previous)
    is_new = arrays.reduce("max", ~is_same, [1], keep=False) | steps.equals(0)

    starts = true_places(is_new)
    (count,) = starts.shape
    first = arrays.take(order, starts, 0)
    ends = arrays.strided(arrays.concat([starts, graph.known([length])], 0), 0, 1, count)
    counts = ends - starts
    groups = running(is_new.astype("int64"), 0) - 1
    inverse = arrays.take(groups, best_places(order, length, largest=False), 0)
    if not sorted:
        by_first = best_places(first, count, largest=False)
        first, counts = arrays.take(first, by_first, 0), arrays.take(counts, by_first, 0)
        inverse = arrays.take(best_places(by_first, count, largest=False), inverse, 0)
    return arrays.take(x, first, axis), first, inverse, counts


def _corners(boxes: Tensor, is_centred: bool) -> tuple[Tensor, Tensor]:
    first, second = arrays.split(boxes, 2, [2, 2])
    if is_centred:
        return first - second / 2, first + second / 2
    return first.apply("minimum", second), first.apply("maximum", second)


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
    low, high = _corners(graph.require_shape(boxes, [batch, count, 4]), bool(center_point_box))
    limit = arrays.reshape(most or graph.constant(0), [])
    threshold = arrays.reshape(overlap or graph.constant(0, "float32"), [])
    floor = least_score and arrays.reshape(least_score, [])
    order = best_places(scores, count, largest=True)

    def overlaps(image: Any, a: Any, b: Any) -> Any:
        def area(*chosen: Any) -> Any:
            ends = [[high[image, box, axis] for box in chosen] for axis in (0, 1)]
            starts = [[low[image, box, axis] for box in chosen] for axis in (0, 1)]
            sides = [
                tirx.max(tirx.min(end[0], end[-1]) - tirx.max(start[0], start[-1]), 0.0)
                for start, end in zip(starts, ends, strict=True)
            ]
            return sides[0] * sides[1]

        shared = area(a, b)
        return tirx.all(shared > 0, shared / (area(a) + area(b) - shared) > threshold[()])

    def write(is_kept: Any, kept: Any) -> None:
        with loops([batch, classes]) as row:
            found = Variable(0)
            with loop(count) as rank:
                box = order[*row, rank]
                stays = Variable(found.value < limit[()], "bool")
                if floor:
                    stays.set(tirx.all(stays.value, scores[*row, box] > floor[()]))
                other = Variable(0)
                with repeat_while(tirx.all(stays.value, other.value < found.value)):
                    stays.set(tirx.Not(overlaps(row[0], box, kept[other.value])))
                    other.set(other.value + 1)
                store(is_kept, (*row, rank), stays.value)
                with when(stays.value):
                    store(kept, found.value, box)
                    found.set(found.value + 1)

    is_kept, _ = sequential(graph, [(scores.shape, "bool"), ([count], "int64")], write, "suppress")
    image, kind, rank = _coordinates(true_places(is_kept), scores.shape)
    box = graph.compute(rank.shape, lambda i: order[image[i], kind[i], rank[i]], "boxes")
    return arrays.stack([image, kind, box], 1)
