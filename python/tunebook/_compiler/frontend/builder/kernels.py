"""Emits kernels for what Relax has no operator for."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tvm import relax, te

from tunebook._compiler.frontend.builder.sizes import Size, has_value
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._ir.kernel_calls import ALONE, call_kernel, handwritten
from tunebook._ir.statements import as_expr, new_buffer, scalar, writing

if TYPE_CHECKING:
    from tunebook._compiler.frontend.builder.graph import Graph


class Operands:
    """The tensors that one kernel reads, each with the parameter that stands for it."""

    def __init__(self, declare: Callable[[Sequence[Any], str, str], Any] | None) -> None:
        self._declare = declare
        self.params: dict[Tensor, Any] = {}

    def load(self, tensor: Tensor, index: Sequence[Any]) -> Any:
        if tensor.known is not None and tensor.known.size == 1:
            known = tensor.array if tensor.is_constant else tensor.known
            return scalar(known.flat[0], tensor.dtype)
        return self.param(tensor)[tuple(map(as_expr, index))]

    def param(self, tensor: Tensor) -> Any:
        assert self._declare is not None, "elements can be read only inside a kernel"
        if tensor not in self.params:
            shape = [as_expr(size) for size in tensor.shape]
            self.params[tensor] = self._declare(shape, tensor.dtype, f"in{len(self.params)}")
        return self.params[tensor]


@contextlib.contextmanager
def _reading(graph: "Graph", declare: Callable[..., Any]) -> Iterator[dict[Tensor, Any]]:
    graph.operands = Operands(declare)
    try:
        yield graph.operands.params
    finally:
        graph.operands = Operands(None)


def _call(graph: "Graph", func: Any, operands: Sequence[Tensor], name: str) -> list[Tensor]:
    """Call a kernel whose parameters are these operands and then its results."""
    sizes, count = graph.sizes.variables_in(func), len(func.params) - len(operands)
    result = graph.bind(call_kernel(graph.builder, func, [t.expr for t in operands], sizes, name))
    if count == 1:
        return [graph.wrap(result)]
    return [graph.emit(relax.TupleGetItem(result, place)) for place in range(count)]


def compute(
    graph: "Graph",
    shape: Sequence[Size],
    element: Callable[..., Any],
    name: str,
    annotations: dict[str, str] | None = None,
) -> Tensor:
    """Emit a kernel from the formula for one element. Inside it, ``tensor[i, j]`` is a load."""
    extents = [as_expr(graph.size(size)) for size in shape]
    with _reading(graph, te.placeholder) as params:
        result = te.compute(extents, lambda *index: element(*index), name, attrs=annotations)
    func = te.create_prim_func([*params.values(), result], "int64")
    if not params and "int" in str(result.dtype):
        # Fused, these would be taken for indices, and arithmetic on indices does not wrap around.
        func = func.with_attrs(ALONE)
    return _call(graph, func, list(params), name)[0]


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
    return compute(
        graph, shape, lambda *at: formula(*(broadcast_load(x, at) for x in fitted)), name
    )


def sequential(
    graph: "Graph",
    results: Sequence[tuple[Sequence[Size], str]],
    write: Callable[..., None],
    name: str,
    finish: Callable[[Any], Any] | None = None,
    unread: Sequence[Tensor] = (),
) -> list[Tensor]:
    """Emit a kernel whose steps depend on one another. It is not scheduled, fused or tuned.

    ``write`` is given a buffer for each shape and type in ``results``, and fills them with the
    functions of ``statements``. ``finish`` may rewrite the whole kernel. It also takes ``unread``.
    """
    outputs = [
        new_buffer([as_expr(graph.size(size)) for size in shape], dtype, f"out{place}")
        for place, (shape, dtype) in enumerate(results)
    ]
    with _reading(graph, new_buffer) as params, writing() as builder:
        for tensor in unread:
            graph.operands.param(tensor)
        write(*outputs)
    func = handwritten([*params.values(), *outputs], builder.get())
    return _call(graph, finish(func) if finish else func, list(params), name)
