"""Emits kernels for what Relax has no operator for."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tvm import relax, s_tir, te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from tunebook._compiler.frontend.builder.sizes import Size, as_expr, has_value
from tunebook._compiler.frontend.builder.tensor import Tensor, scalar

if TYPE_CHECKING:
    from tunebook._compiler.frontend.builder.graph import Graph

_OPAQUE = 8  # TVM's pattern for a kernel that is never fused


def _buffer(shape: Sequence[Any], dtype: str, name: str) -> Any:
    return tirx.decl_buffer(shape, dtype, name, layout=None)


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
    params = list(func.params)
    inputs, outputs = params[: len(operands)], params[len(operands) :]
    # A size that is no dimension of a parameter has to be passed on its own.
    dimensions = {size for param in params for size in param.shape}
    sizes = [size for size in graph.sizes.variables_in(func) if size not in dimensions]
    func = tirx.PrimFunc([*inputs, *sizes, *outputs], func.body, func.ret_type, func.attrs)
    kernel = graph.builder.add_func(s_tir.renew_defs(func.without_attr("global_symbol")), name)
    types = [relax.TensorType(list(output.shape), str(output.dtype)) for output in outputs]
    result = graph.bind(relax.call_tir(kernel, [*(t.expr for t in operands), *sizes], types))
    if len(types) == 1:
        return [graph.wrap(result)]
    return [graph.emit(relax.TupleGetItem(result, place)) for place in range(len(types))]


def compute(
    graph: "Graph", shape: Sequence[Size], element: Callable[..., Any], name: str
) -> Tensor:
    """Emit a kernel from the formula for one element. Inside it, ``tensor[i, j]`` is a load."""
    extents = [as_expr(graph.size(size)) for size in shape]
    with _reading(graph, te.placeholder) as params:
        result = te.compute(extents, lambda *index: element(*index), name)
    func = te.create_prim_func([*params.values(), result], "int64")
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
    statements below. ``finish`` may rewrite the whole kernel. It also takes ``unread``.
    """
    outputs = [
        _buffer([as_expr(graph.size(size)) for size in shape], dtype, f"out{place}")
        for place, (shape, dtype) in enumerate(results)
    ]
    with _reading(graph, _buffer) as params, IRBuilder() as builder, T.serial(1):
        for tensor in unread:
            graph.operands.param(tensor)
        write(*outputs)
    attrs = {"op_pattern": _OPAQUE, "s_tir": True, "tirx.noalias": True}
    func = tirx.PrimFunc([*params.values(), *outputs], builder.get()).with_attrs(attrs)
    return _call(graph, finish(func) if finish else func, list(params), name)


def loop(extent: Size, kind: str = "serial") -> Any:
    """Open a loop, which may be ``parallel`` or ``vectorized``, in a ``with`` statement."""
    return getattr(T, kind)(as_expr(0), as_expr(extent))


@contextlib.contextmanager
def loops(shape: Sequence[Size]) -> Iterator[tuple[Any, ...]]:
    with contextlib.ExitStack() as stack:
        yield tuple(stack.enter_context(loop(size)) for size in shape)


@contextlib.contextmanager
def when(condition: Any) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def repeat_while(condition: Any) -> Any:
    return T.While(condition)


def store(buffer: Any, index: Any, value: Any) -> None:
    indices = index if isinstance(index, tuple) else (index,)
    T.buffer_store(buffer, scalar(value, str(buffer.dtype)), [as_expr(i) for i in indices])


def scratch(shape: Sequence[int], dtype: str) -> Any:
    return T.alloc_buffer([as_expr(size) for size in shape], dtype, scope="local", layout=None)


class Variable:
    """A scalar that a sequential kernel can change."""

    def __init__(self, value: Any, dtype: str = "int64") -> None:
        self._buffer = scratch([1], dtype)
        self.set(value)

    @property
    def value(self) -> Any:
        return self._buffer[as_expr(0)]

    def set(self, value: Any) -> None:
        store(self._buffer, 0, value)
