"""Operators that sort, or that keep a number of entries which depends on the data."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tunebook._compiler.frontend.builder import arrays, heaps
from tunebook._compiler.frontend.builder.kernels import each_row, elementwise, sequential
from tunebook._compiler.frontend.builder.sizes import ShapeError, Size
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import converts
from tunebook._compiler.frontend.onnx.operators.indexing import gather_elements
from tunebook._compiler.frontend.onnx.operators.reductions import running
from tunebook._ir.statements import Variable, as_expr, loop, store, when

#: Tells, within one row, whether one entry ranks after another.
Comparison = Callable[[Sequence[Any], Any, Any], Any]


def _ranking(
    x: Tensor,
    shape: Sequence[Size],
    count: Size,
    after: Comparison,
    entry: Callable[[Any, Any], Any] = lambda _, place: place,
    place_of: Callable[[Any], Any] = lambda place: place,
) -> Tensor:
    """Return the places of the ``count`` best along the last axis of ``shape``, best first.

    A heap keeps the best so far, with the worst of them on top. It holds an ``entry`` for each.
    """
    *rows, length = shape

    def write(places: Any) -> None:
        with when(as_expr(count) > 0), each_row(x.graph, rows, length) as row:
            heap = heaps.Heap(places, row, lambda a, b: after(row, a, b))
            with loop(count) as place:
                heap[place] = entry(row, place)
            heap.arrange(count)
            with loop(length - count) as step:
                new = Variable(entry(row, step + count)).value
                with when(after(row, heap[0], new)):
                    heap.sink(new, 0, count)
            with loop(count) as step:
                heap[count - 1 - step] = place_of(heap.pop(count - step))

    return sequential(x.graph, [([*rows, count], "int64")], write, "ranking")[0]


def _is_below(a: Any, b: Any) -> Any:
    """Order any two values. NaN is above all others, as in ONNX Runtime, NumPy and PyTorch."""
    return tirx.any(a < b, tirx.all(tirx.isnan(b), tirx.Not(tirx.isnan(a))))


def _is_tie(a: Any, b: Any) -> Any:
    return tirx.any(a == b, tirx.all(tirx.isnan(a), tirx.isnan(b)))


def best_places(x: Tensor, count: Size, largest: bool) -> Tensor:
    """Rank along the last axis. Of equal entries the earlier comes first."""
    if heaps.has_keys(x.dtype):

        def key(row: Sequence[Any], place: Any) -> Any:
            return heaps.sort_key(x[*row, place], place, largest)

        return _ranking(x, x.shape, count, lambda _, a, b: a < b, key, heaps.place_of)

    def after(row: Sequence[Any], a: Any, b: Any) -> Any:
        first, second = x[*row, a], x[*row, b]
        is_worse = _is_below(first, second) if largest else _is_below(second, first)
        return tirx.any(is_worse, tirx.all(_is_tie(first, second), a > b))

    return _ranking(x, x.shape, count, after)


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


def coordinates_of(places: Tensor, shape: Sequence[Size]) -> list[Tensor]:
    sizes = places.graph.sizes
    strides = [sizes.larger(sizes.product(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    return [
        places.apply("floor_divide", stride).apply("floor_mod", sizes.larger(size, 1))
        for size, stride in zip(shape, strides, strict=True)
    ]


@converts("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return arrays.stack(coordinates_of(true_places(x), x.shape or [1]))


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

    def after(_: Sequence[Any], a: Any, b: Any) -> Any:
        verdict = Variable(a > b, "bool")
        with loop(width) as step:
            first, second = rows[a, width - 1 - step], rows[b, width - 1 - step]
            verdict.set(
                tirx.Select(_is_tie(first, second), verdict.value, _is_below(second, first))
            )
        return verdict.value

    return _ranking(rows, [count], count, after)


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
