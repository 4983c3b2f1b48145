"""Replaces a matmul, a softmax and a matmul by one kernel, with the copies around them.

Any element-wise steps may lie between the first matmul and the softmax: scales, masks, biases and
caps. Heads are read from the tensors that they were split from, and written already merged.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.target import Target

from tunebook._compiler.passes.check_indices import SAFE_INDICES
from tunebook._compiler.passes.vector_math import with_vector_math
from tunebook._ir import views
from tunebook._ir.analysis import find
from tunebook._ir.calls import array_of, dtype_of, op_name, rewrite
from tunebook._ir.flow import Flow, number_of, sizes_of
from tunebook._ir.kernel_calls import FLOPS, call_kernel, handwritten
from tunebook._ir.statements import (
    Expr,
    Variable,
    as_expr,
    coordinates,
    is_equal,
    new_buffer,
    scalar,
    store,
    when,
    writing,
)
from tunebook._ir.views import View
from tunebook._kernels.attention.one_query import suits_step, write_step
from tunebook._kernels.attention.writer import Attention, Tile, tile_of, write_attention
from tunebook._kernels.choices import ask, numbers_at, site_at
from tunebook._tvm.processor import Cpu, cpu_of

_STEPS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "divide": operator.truediv,
    "maximum": tirx.max,
    "minimum": tirx.min,
    "multiply": operator.mul,
    "subtract": operator.sub,
    "tanh": tirx.tanh,
    "where": lambda test, yes, no: tirx.Select(test != 0, yes, no),
}
_RESHAPES = ("reshape", "expand_dims", "squeeze")
# A job keeps a head's queries and results on its stack.
_LARGEST_HEAD = 512
# What a score's share of the softmax costs, in multiply-adds.
_SOFTMAX = 32


@dataclass(frozen=True)
class _Match:
    #: The first matmul, and its variable.
    first: Any
    scores: Any
    #: The element-wise calls on the scores, in order, each with the place of the scores in it.
    steps: list[tuple[Any, int]]
    gives_zeros: bool
    second: Any
    #: The variable that the kernel makes, and for each of its axes, the axis of the heads' results.
    result: Any
    order: list[int]


def fuse_attention(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    flow, cpu = Flow(mod), cpu_of(target)
    matches, transposed = dict[Any, _Match](), dict[Any, Any]()

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        if op_name(call) == "nn.softmax" and (found := _match(flow, var, call)):
            matches[found.result] = found
        match = matches.get(var)
        tile = match and _chosen_tile(mod, flow, match, cpu)
        return match and tile and _Kernel(builder, flow, match, tile, cpu, transposed).call()

    return rewrite(mod, rule)


def _chosen_tile(mod: tvm.IRModule, flow: Flow, match: _Match, cpu: Cpu) -> Tile | None:
    """Return None if the steps are to stay apart."""
    queries = (sizes_of(match.first) or [])[-2]
    size, value_size = ((sizes_of(t) or [])[-1] for t in (match.first.args[0], match.second))
    form = ", ".join([f"heads of {size} and {value_size}", *(op_name(c) for c, _ in match.steps)])
    site = site_at(mod, "attention", form, match.first)
    if site is None:
        return tile_of(queries, cpu, lambda _name, _options, default: default)
    # With few queries, the time goes into reading the keys and values.
    scores = math.prod(site.sizes[:-2]) * max(site.sizes[-2], cpu.lanes(4)) * site.sizes[-1]
    cost, variables = scores * (size + value_size + _SOFTMAX), [match.scores, match.result]
    if ask(site, {"fused": cost, "apart": cost}, "fused", variables) == "apart":
        return None
    return tile_of(queries, cpu, numbers_at(site, cost, variables))


def _keeps_matrices(a: Any, b: Any) -> bool:
    """Tell whether two tensors have the same matrices, however their leading axes are merged."""
    ours, theirs = sizes_of(a) or [], sizes_of(b) or []
    if min(len(ours), len(theirs)) < 2:
        return False
    pairs = [
        *zip(ours[-2:], theirs[-2:], strict=True),
        (math.prod(ours[:-2]), math.prod(theirs[:-2])),
    ]
    return all(is_equal(*pair) for pair in pairs)


def _after_reshapes(flow: Flow, var: Any) -> Any:
    while (user := flow.sole_user(var, *_RESHAPES)) is not None and _keeps_matrices(var, user):
        var = user
    return var


def _steps_before(
    flow: Flow, scores: Any, depth: int = 0
) -> tuple[Any, list[tuple[Any, int]]] | None:
    """Return the variable of the matmul that the scores come from, and the steps since."""
    call = flow.maker(scores, "matmul", *_STEPS, *_RESHAPES)
    if call is None or len(flow.users(scores)) != 1 or depth > 12:
        return None
    if op_name(call) == "matmul":
        return scores, []
    for place, operand in enumerate(call.args):
        is_scores = dtype_of(operand) == "float32" and _keeps_matrices(operand, scores)
        is_once = sum(operand.same_as(other) for other in call.args) == 1
        if is_scores and is_once and (found := _steps_before(flow, operand, depth + 1)):
            return found[0], [*found[1], *[(call, place)] * (op_name(call) in _STEPS)]
    return None


def _without_nan(flow: Flow, weights: Any) -> Any:
    """Return the weights with zeros for their NaNs, if that is all that they are used for."""
    if len(users := flow.users(weights)) != 2 or flow.maker(users[0], "isnan") is None:
        return None
    call = flow.maker(users[1], "where")
    if call is None or len(flow.users(users[0])) != 1:
        return None
    test, yes, no = call.args
    return (
        users[1] if test.same_as(users[0]) and number_of(yes) == 0 and no.same_as(weights) else None
    )


def _match(flow: Flow, var: Any, softmax: Any) -> _Match | None:
    rank = var.ty.ndim
    if dtype_of(var) != "float32" or rank < 2 or int(softmax.attrs.axis) % rank != rank - 1:
        return None
    before, cleaned = _steps_before(flow, softmax.args[0]), _without_nan(flow, var)
    weights = _after_reshapes(flow, var if cleaned is None else cleaned)
    product = flow.sole_user(weights, "matmul")
    if before is None or product is None or not isinstance(var, relax.DataflowVar):
        return None
    scores, steps = before
    first, second = flow.value(scores), flow.value(product)
    operands = [*first.args, second.args[1]]
    shapes = [sizes_of(operand) or [] for operand in (*operands, product)]
    if min(map(len, shapes)) < 2 or second.args[1].same_as(weights):
        return None
    sizes = shapes[0][-1], shapes[2][-1]
    if not all(isinstance(size, int) and 0 < size <= _LARGEST_HEAD for size in sizes):
        return None
    if not is_equal(math.prod(shapes[3][:-2]), math.prod((sizes_of(var) or [])[:-2])):
        return None
    if any(dtype_of(operand) != "float32" for operand in operands):
        return None
    result = _after_reshapes(flow, product)
    order = list(range(result.ty.ndim))
    merged = flow.sole_user(result, "permute_dims")
    if merged is not None and flow.value(merged).attrs.axes is not None:
        result, order = merged, [int(axis) % len(order) for axis in flow.value(merged).attrs.axes]
    return _Match(first, scores, steps, cleaned is not None, second, result, order)


class _Kernel:
    """Builds the kernel of one match, and gathers its operands."""

    def __init__(
        self,
        builder: Any,
        flow: Flow,
        match: _Match,
        tile: Tile,
        cpu: Cpu,
        transposed: dict[Any, Any],
    ) -> None:
        self._builder, self._flow, self._match, self._cpu = builder, flow, match, cpu
        self._tile, self._transposed, self._params = tile, transposed, dict[Any, Any]()
        *self._heads, self._queries, self._keys = sizes_of(match.first) or []

    def call(self) -> Any:
        match = self._match
        query, key = (self._view(operand, match.first) for operand in match.first.args)
        value = self._view(match.second.args[1], match.second)
        steps = [self._step(call, place) for call, place in match.steps]
        size, value_size = ((sizes_of(t) or [])[-1] for t in (match.first.args[0], match.second))
        output = new_buffer(sizes_of(match.result) or [], "float32", "result")

        def adjust(head: Expr) -> Callable[..., Expr]:
            own = [step(head) for step in steps]
            return lambda score, *at: functools.reduce(lambda s, step: step(s, *at), own, score)

        def put(head: Expr) -> Callable[..., None]:
            shape = [output.shape[match.order.index(axis)] for axis in sorted(match.order)]
            leading = [Variable(index).value for index in coordinates(head, shape[:-2])]

            def write(row: Expr, entry: Expr, result: Expr) -> None:
                at = [*leading, row, entry]
                store(output, tuple(at[axis] for axis in match.order), _times(result, value.scale))

            return write

        heads = math.prod(self._heads)
        matrices = (
            self._matrices(query, query.scale * key.scale),
            self._matrices(key),
            self._matrices(value),
        )
        extents = heads, self._queries, self._keys, size, value_size
        with writing() as writer:
            self._write(Attention(*extents, *matrices, adjust, put, match.gives_zeros))
        func = with_vector_math(handwritten([*self._params.values(), output], writer.get()))
        func = func.with_attr(SAFE_INDICES, True)
        if all(isinstance(extent, int) for extent in extents):
            func = func.with_attr(FLOPS, float(2 * math.prod(extents[:3]) * (size + value_size)))
        shapes = [as_expr(n) for t in (*self._params, match.result) for n in sizes_of(t) or ()]
        return call_kernel(
            self._builder, func, list(self._params), find(shapes, tvm.ir.Var), "attention"
        )

    def _write(self, attention: Attention) -> None:
        """Where the number of queries varies, each call takes the form that suits it."""
        queries, cpu = attention.queries, self._cpu
        if suits_step(attention, cpu) and is_equal(queries, 1):
            write_step(attention, cpu)
        elif suits_step(attention, cpu) and not isinstance(queries, int):
            with when(queries == 1):
                write_step(attention, cpu)
            with when(queries != 1):
                write_attention(attention, self._tile, cpu)
        else:
            write_attention(attention, self._tile, cpu)

    def _view(self, operand: Any, result: Any) -> View:
        sizes = [*(sizes_of(result) or [])[:-2], *(sizes_of(operand) or [])[-2:]]
        return views.broadcast(views.view_of(self._flow, operand), sizes)

    def _matrices(self, view: View, scale: float = 1) -> Callable[[Expr], Callable[..., Expr]]:
        if view.base not in self._params:
            sizes = sizes_of(view.base) or []
            self._params[view.base] = new_buffer(sizes, "float32", f"in{len(self._params)}")
        buffer = self._params[view.base]

        def of_head(head: Expr) -> Callable[..., Expr]:
            start = Variable(view.start(head)).value

            def element(i: Expr, j: Expr) -> Expr:
                # Buffers are contiguous, so the last index alone reaches every element.
                place = start + view.step(-2, i) + view.step(-1, j)
                return _times(buffer[*[as_expr(0)] * (len(buffer.shape) - 1), place], scale)

            return element

        return of_head

    def _step(self, call: Any, place: int) -> Callable[[Expr], Callable[..., Expr]]:
        """Return, for a head, one step as a function of a score, its query and its key."""
        name, leading = op_name(call), (sizes_of(call) or [])[:-2]
        others = [self._side(arg, leading) for n, arg in enumerate(call.args) if n != place]
        divisor = number_of(call.args[1]) if name == "divide" else None

        def of_head(head: Expr) -> Callable[..., Expr]:
            sides = [other(head) for other in others]

            def step(score: Expr, query: Expr, key: Expr) -> Expr:
                operands = [side(key, query) for side in sides]
                operands.insert(place, score)
                return _times(score, 1 / divisor) if divisor else _STEPS[name](*operands)

            return step

        return of_head

    def _side(self, operand: Any, leading: list[Any]) -> Callable[[Expr], Callable[..., Expr]]:
        """Return a mask or a bias by key and query. One that all layers share is turned once."""
        if (number := number_of(operand)) is not None:
            return lambda _: lambda *_: scalar(number, "float32")
        # Any other variable may be read in a later block, which cannot see what this one makes.
        is_shared = isinstance(operand, tvm.ir.GenericConst | relax.DataflowVar)
        key = operand, self._tile[1]
        turned = self._transposed.get(key) if is_shared else None
        if turned is None:
            turned = self._transposed[key] = self._turned(operand)
        view = views.broadcast(views.whole(turned), [*leading, *(sizes_of(turned) or [])[-2:]])
        return self._matrices(view)

    def _turned(self, operand: Any) -> Any:
        """Return a tensor as float32, with its queries last and padded to whole tiles."""
        sizes = [1, 1, *(sizes_of(operand) or [])][-max(2, operand.ty.ndim) :]
        *leading, queries, keys = sizes
        width = self._tile[1] * self._cpu.lanes(4)
        padded = 1 if is_equal(queries, 1) else (queries + width - 1) // width * width
        if (array := array_of(operand)) is not None:
            result = np.zeros([*leading, keys, padded], "float32")
            result[..., :queries] = array.reshape(sizes).swapaxes(-1, -2)
            return relax.const(result)

        def turn(source: te.Tensor) -> te.Tensor:
            shape = [1, 1, *source.shape][-len(sizes) :]
            rows = 1 if is_equal(queries, 1) else (shape[-2] + width - 1) // width * width

            def element(*at: Any) -> Any:
                index = (*at[:-2], tirx.min(at[-1], shape[-2] - 1), at[-2])
                return source[index[len(index) - len(source.shape) :]].astype("float32")

            extents = [*shape[:-2], shape[-1], rows]
            return te.compute([as_expr(n) for n in extents], element, "by_key")

        return self._builder.emit_te(turn, operand, primfunc_name_hint="by_key")


def _times(value: Expr, factor: float) -> Expr:
    return value if factor == 1 else value * scalar(factor, "float32")
