"""Operators that only rearrange elements."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.sizes import (
    LARGEST,
    RefusalError,
    ShapeError,
    Size,
    Sizes,
    has_value,
    is_fixed,
    spell,
)
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, choose, converts, integers
from tunebook._ir.statements import as_expr


@converts("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    graph = x.graph
    if shape.known is None:
        return arrays.reshape(x, graph.read_sizes(_resolved(x, shape, allowzero)))
    sizes = graph.read_sizes(shape)
    if not allowzero:
        sizes = [x.shape[axis] if has_value(n, 0) else n for axis, n in enumerate(sizes)]
    return arrays.reshape(x, sizes)


def _resolved(x: Tensor, shape: Tensor, allowzero: int) -> Tensor:
    """Work out the zeros and the -1 of a shape that comes from the data."""
    graph, rank = x.graph, shape.fixed(0, "the rank of its result")
    if not allowzero:
        shape = shape.equals(0).where(graph.known((x.shape + [0] * rank)[:rank]), shape)
    others = arrays.reduce("prod", shape.apply("abs"), [0]).apply("maximum", 1)
    return (shape < 0).where(graph.sizes.product(x.shape) / others, shape)


@converts("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return arrays.reshape(x, list(map(x.graph.sizes.product, (x.shape[:axis], x.shape[axis:]))))


@converts("Squeeze")
def squeeze(x: Tensor, given: Tensor | None, *, axes: Sequence[int] | None = None) -> Tensor:
    if listed := integers(given or axes):
        dropped = {x.axis(axis) for axis in listed}
    else:
        varying = [size for size in x.shape if not is_fixed(size)]
        if any(x.graph.sizes.bounds(size)[0] <= 1 for size in varying):
            raise RefusalError(f"its rank would depend on which sizes of {spell(x.shape)} are 1")
        dropped = {axis for axis, size in enumerate(x.shape) if has_value(size, 1)}
    x = x.graph.require_shape(x, [1 if axis in dropped else n for axis, n in enumerate(x.shape)])
    return arrays.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def unsqueeze(x: Tensor, given: Tensor | None, *, axes: Sequence[int] | None = None) -> Tensor:
    return arrays.unsqueeze(x, *integers(given or axes) or ())


@converts("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return arrays.transpose(x, perm or range(x.rank)[::-1])


@converts("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    graph = x.graph
    if shape.known is None:
        # Where the data says 1, the tensor keeps its own size.
        count = shape.fixed(0, "the rank of its result")
        own = graph.known(([1] * count + x.shape)[x.rank :])
        sizes = graph.read_sizes(shape.equals(1).where(own, shape))
        sizes = [*x.shape[: max(x.rank - count, 0)], *sizes]
        return arrays.broadcast_to(graph.conform(x, sizes), sizes)
    return arrays.broadcast_to(x, graph.read_sizes(shape))


@converts("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = x.graph.read_sizes(repeats)
    pairs = list(zip(counts, x.shape, strict=True))
    apart = arrays.reshape(x, [n for size in x.shape for n in (1, size)])
    spread = arrays.broadcast_to(apart, [n for pair in pairs for n in pair])
    return arrays.reshape(spread, [x.graph.sizes.product(pair) for pair in pairs])


@converts("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return arrays.concat(parts, axis)


@converts("Split")
def split(
    node: Node,
    x: Tensor,
    given: Tensor | None,
    *,
    axis: int = 0,
    split: Sequence[Size] | None = None,
    num_outputs: int = 0,
) -> tuple[Tensor, ...]:
    graph, length, count = x.graph, x.shape[x.axis(axis)], num_outputs or len(node.used)
    if lengths := graph.read_sizes(given) if given else split:
        total = graph.size(sum(lengths))
        x = graph.require_shape(x, arrays.replaced(x.shape, x.axis(axis), total))
    else:
        each = graph.size((length + count - 1) // count)
        ends = [graph.sizes.smaller(each * place, length) for place in range(count)]
        lengths = [b - a for a, b in zip(ends, [*ends[1:], length], strict=True)]
    return tuple(arrays.split(x, axis, lengths))


def _clamped(sizes: Sizes, place: Size, length: Size, low: Size, high: Size) -> Size:
    """Return one end of a slice, counted from the front and kept within limits."""
    if is_fixed(place) and abs(place) >= LARGEST:
        return high if place > 0 else low
    if sizes.proves(place < 0):
        place += length
    elif not sizes.proves(place >= 0):
        place = tirx.Select(place < 0, place + length, place)
    return sizes.smaller(sizes.larger(sizes.simplify(place), low), high)


def _open_ends(ends: Tensor, steps: Sequence[int] | None) -> Tensor:
    """ONNX Runtime reads the largest integer as "to the end" in either direction."""
    if not steps or min(steps) > 0:
        return ends
    ends = ends.astype("int64")
    is_open = ends.equals(2**31 - 1) | ends.equals(2**63 - 1)
    return (is_open & ends.graph.constant([step < 0 for step in steps])).where(-LARGEST, ends)


@converts("Slice")
def slice_of(node: Node, x: Tensor, *settings: Tensor | None) -> Tensor:
    graph, sizes = x.graph, x.graph.sizes
    if node.opset < 10:
        starts, ends, axes, steps = map(node.attribute, ("starts", "ends", "axes", "steps"))
    else:
        first, last, *others = *settings, None, None
        if first is None or last is None:
            raise RefusalError("it lacks its starts or its ends")
        axes, steps = map(integers, others[:2])
        starts, ends = graph.read_integers(first), graph.read_integers(_open_ends(last, steps))
    settled = zip(starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True)
    for start, end, axis, step in settled:
        length = x.shape[x.axis(axis)]
        if step == 0:
            raise RefusalError("its step is zero")
        if x.is_constant and is_fixed(end) and length < end < LARGEST:
            graph.short_tables.append((end, length))
        if step > 0:
            start, end = (_clamped(sizes, place, length, 0, length) for place in (start, end))
        else:
            start = _clamped(sizes, start, length, 0, length - 1)
            end = _clamped(sizes, end, length, -1, length - 1)
        stride = min(abs(step), LARGEST)
        span = sizes.larger(sizes.simplify(end - start if step > 0 else start - end), 0)
        count = span if stride == 1 else (span + stride - 1) // stride
        x = arrays.strided(x, axis, sizes.simplify(start), count, stride if step > 0 else -stride)
    return x


def _reflected(place: Any, length: Any, is_near: bool) -> Any:
    """Mirror an index at the first and the last entry, as often as it takes."""
    last = length - 1
    turn = tirx.max(place, -place) if is_near else tirx.floormod(place, tirx.max(2 * last, 1))
    return tirx.min(turn, 2 * last - turn)


def _wrapped(place: Any, length: Any, is_near: bool) -> Any:
    if not is_near:
        return tirx.floormod(place, length)
    return tirx.Select(
        place < 0, place + length, tirx.Select(place < length, place, place - length)
    )


#: Each is told whether the border is narrower than the tensor. It then takes no remainder, which is
#: slow, and on which TVM's simplifier overflows if the tensor is long.
_BORDERS: dict[str, Callable[[Any, Any, bool], Any]] = {
    "edge": lambda place, length, _: tirx.max(tirx.min(place, length - 1), as_expr(0)),
    "reflect": _reflected,
    "wrap": _wrapped,
}


@converts("Pad")
def pad(
    node: Node,
    x: Tensor,
    given: Tensor | None,
    filler: Tensor | None,
    axes: Tensor | None,
    *,
    mode: str = "constant",
    pads: Sequence[Size] = (),
    value: Any = 0,
) -> Tensor:
    graph = x.graph
    pads = graph.read_integers(given) if given else pads
    listed = [x.axis(axis) for axis in integers(axes) or range(x.rank)]
    by_axis = dict(zip(listed, zip(pads, pads[len(listed) :], strict=False), strict=True))
    widths = [by_axis.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode == "constant":
        if filler and graph.sizes.product(filler.shape):
            value = filler.array.item() if filler.is_constant else filler
        return arrays.pad(x, widths, value)
    border = choose("mode", mode, _BORDERS)
    # Entries are taken away first, and the border is made from those that remain.
    for axis, pair in enumerate(widths):
        front, back = (graph.sizes.larger(-width, 0) for width in pair)
        x = arrays.strided(x, axis, front, x.shape[axis] - front - back)
    widths = [(graph.sizes.larger(a, 0), graph.sizes.larger(b, 0)) for a, b in widths]
    padded = [axis for axis, pair in enumerate(widths) if not all(has_value(n, 0) for n in pair)]
    if any(has_value(x.shape[axis], 0) for axis in padded):
        raise ShapeError("it makes a border from an empty tensor")

    def element(*index: Any) -> Any:
        source = list(index)
        for axis in padded:
            is_near = all(graph.sizes.proves(width < x.shape[axis]) for width in widths[axis])
            source[axis] = border(index[axis] - widths[axis][0], as_expr(x.shape[axis]), is_near)
        return x[tuple(source)]

    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    return graph.compute(shape, element, "pad")


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, _, height, width = x.shape
    block, channels = [blocksize] * 2, x.shape[1] // blocksize**2
    apart, order = choose(
        "mode",
        mode,
        {
            "DCR": ([*block, channels], [0, 3, 4, 1, 5, 2]),
            "CRD": ([channels, *block], [0, 1, 4, 2, 5, 3]),
        },
    )
    moved = arrays.transpose(arrays.reshape(x, [batch, *apart, height, width]), order)
    return arrays.reshape(moved, [batch, channels, height * blocksize, width * blocksize])


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels = x.shape[:2]
    height, width = (size // blocksize for size in x.shape[2:])
    order = choose("mode", mode, {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]})
    apart = arrays.reshape(x, [batch, channels, height, blocksize, width, blocksize])
    shape = [batch, channels * blocksize**2, height, width]
    return arrays.reshape(arrays.transpose(apart, order), shape)
