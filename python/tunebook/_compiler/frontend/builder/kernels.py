"""Emits element-wise and sequential kernels, for operations that Relax has no operator for."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import te

from tunebook._compiler.frontend.builder.sizes import Size, has_value
from tunebook._compiler.frontend.builder.tensor import Graph, Tensor
from tunebook._ir.kernel_calls import handwritten
from tunebook._ir.statements import as_expr, coordinates, held, loop, new_buffer, writing

# Fewer entries are not worth waking other threads for.
_LEAST_PARALLEL = 2**12


def reduction_axis(size: Size, name: str = "k") -> Any:
    return te.reduce_axis((as_expr(0), as_expr(size)), name)


def broadcast_load(tensor: Tensor, index: Sequence[Any]) -> Any:
    """Load from a tensor as if it had been broadcast to the shape that is being indexed."""
    own = zip(tensor.shape, index[len(index) - tensor.rank :], strict=True)
    return tensor[tuple(0 if has_value(size, 1) else i for size, i in own)]


def elementwise(formula: Callable[..., Any], name: str, *operands: Tensor) -> Tensor:
    """Apply a formula to the elements of tensors that broadcast together."""
    graph = operands[0].graph
    shape = graph.broadcast_shape(*(operand.shape for operand in operands))
    fitted = [graph.conform(operand, shape) for operand in operands]
    return graph.compute(shape, lambda *at: formula(*(broadcast_load(x, at) for x in fitted)), name)


@contextlib.contextmanager
def each_row(graph: Graph, rows: Sequence[Size], length: Size) -> Iterator[list[Any]]:
    """In a sequential kernel, go through rows that do not depend on one another."""
    count = graph.sizes.product(rows)
    most = graph.sizes.bounds(graph.sizes.product([count, length]))[1]
    is_small = has_value(count, 1) or most < _LEAST_PARALLEL
    with loop(count, "serial" if is_small else "parallel") as row:
        yield [held(index) for index in coordinates(row, [as_expr(size) for size in rows])]


def sequential(
    graph: Graph,
    results: Sequence[tuple[Sequence[Size], str]],
    write: Callable[..., None],
    name: str,
    finish: Callable[[Any], Any] | None = None,
    unread: Sequence[Tensor] = (),
) -> list[Tensor]:
    """Emit a kernel whose steps depend on one another. It is not scheduled, fused or tuned.

    ``write`` is given a buffer for each shape and type in ``results``, and fills them with the
    functions of ``statements``. ``finish`` may rewrite the whole kernel. The tensors in
    ``unread`` become parameters even if ``write`` never loads from them.
    """
    outputs = [
        new_buffer([as_expr(graph.size(size)) for size in shape], dtype, f"out{place}")
        for place, (shape, dtype) in enumerate(results)
    ]
    with graph.reading(new_buffer) as params, writing() as builder:
        for tensor in unread:
            graph.param(tensor)
        write(*outputs)
    func = handwritten([*params.values(), *outputs], builder.get())
    return graph.call(finish(func) if finish else func, list(params), name)
