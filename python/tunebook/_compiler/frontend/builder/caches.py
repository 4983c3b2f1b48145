"""A language model's past, in a cache with room to spare, where new entries join it in place."""

from collections.abc import Sequence
from typing import Any

from tvm import relax, s_tir, tirx

from tunebook._compiler.frontend.builder.sizes import LARGEST, Size
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._ir.kernel_calls import handwritten
from tunebook._ir.statements import as_expr, loops, new_buffer, store, writing

#: A cache is by batch, head, position and entry.
POSITIONS = 2


class Past(Tensor):
    """The first positions of a cache. ``marker`` is any tensor with one element for each."""

    def __init__(self, cache: Tensor, marker: Tensor) -> None:
        first = _first(cache, marker.shape[0])
        super().__init__(cache.graph, first.shape, first.dtype, expr=first.expr)
        self._cache, self._marker = cache, marker
        #: The tensor that it became by ``appended``. The cache can hold only one.
        self.present: Tensor | None = None

    def appended(self, new: Tensor) -> Tensor:
        graph, cache = self.graph, self._cache
        count = new.shape[POSITIONS]
        new = graph.require_shape(new, [*cache.shape[:POSITIONS], count, cache.shape[-1]])
        total = graph.size(self.shape[POSITIONS] + count)
        graph.require_between(as_expr(cache.shape[POSITIONS] - total), 0, LARGEST)
        kernel = graph.builder.add_func(_append(cache.shape, new.dtype), "append")
        operands = cache.expr, new.expr, self._marker.expr
        longer = graph.emit(relax.call_tir_inplace(kernel, operands, [0], cache.expr.ty))
        self.present = _first(longer, total)
        return self.present


def _first(cache: Tensor, count: Size) -> Tensor:
    """Attention reads through this slice, so it costs nothing."""
    ends = [POSITIONS], [0], [as_expr(count)]
    return cache.graph.emit(relax.op.strided_slice(cache.expr, *ends, assume_inbound=True))


def _append(shape: Sequence[Any], dtype: str) -> tirx.PrimFunc:
    (batch, heads, _, size) = shape
    room, count, start = (tirx.Var(name, "int64") for name in ("room", "count", "start"))
    cache = new_buffer([batch, heads, room, size], dtype, "cache")
    new = new_buffer([batch, heads, count, size], dtype, "new")
    # The kernel may run before the sizes are compared, so it must not count on that.
    with writing() as builder, loops([batch, heads, tirx.min(count, room - start), size]) as at:
        store(cache, (*at[:POSITIONS], start + at[POSITIONS], at[-1]), new[at])
    params = cache, new, new_buffer([start], "uint8", "marker")
    return s_tir.renew_defs(handwritten(params, builder.get()))
