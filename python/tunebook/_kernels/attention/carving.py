"""Replaces a matmul, a softmax and a matmul by one kernel, with the copies around them.

Any element-wise steps may lie between the first matmul and the softmax: scales, masks, biases and
caps. Heads are read from the tensors that they were split from, and written already merged.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx
from tvm.target import Target

from tunebook._ir import views
from tunebook._ir.analysis import find
from tunebook._ir.calls import array_of, dtype_of, op_name, rewrite
from tunebook._ir.flow import Flow, number_of, sizes_of
from tunebook._ir.kernel_calls import call_kernel
from tunebook._ir.statements import (
    Expr,
    as_expr,
    is_equal,
    scalar,
)
from tunebook._ir.views import View
from tunebook._kernels.attention.stages import KIND, Element, plain_attention
from tunebook._kernels.choices import ask, site_at, stored_number
from tunebook._kernels.kind import reserved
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
SOFTMAX = 32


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

    @property
    def sizes(self) -> list[Any]:
        """The entries of a key and of a value."""
        return [(sizes_of(tensor) or [])[-1] for tensor in (self.first.args[0], self.second)]


def fuse_attention(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    flow, cpu = Flow(mod), cpu_of(target)
    matches, transposed = dict[Any, _Match](), dict[Any, Any]()

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        if op_name(call) == "nn.softmax" and (found := _match(flow, var, call)):
            matches[found.result] = found
        match = matches.get(var)
        settings = match and _settings(mod, match, cpu)
        return match and settings and _Kernel(builder, flow, match, cpu, transposed).call(settings)

    return rewrite(mod, rule)


def _settings(mod: tvm.IRModule, match: _Match, cpu: Cpu) -> dict[str, Any] | None:
    """Return what the kernel must know beyond its formulas, or None to leave the steps apart."""
    settings = {"order": match.order, "gives_zeros": match.gives_zeros}
    size, value_size = match.sizes
    form = ", ".join([f"heads of {size} and {value_size}", *(op_name(c) for c, _ in match.steps)])
    if (site := site_at(mod, "attention", form, match.first)) is None:
        return settings
    # With few queries, the time goes into reading the keys and values.
    scores = math.prod(site.sizes[:-2]) * max(site.sizes[-2], cpu.lanes(4)) * site.sizes[-1]
    costs = dict.fromkeys(("fused", "apart"), scores * (size + value_size + SOFTMAX))
    if ask(site, costs, "fused", [match.scores, match.result]) == "apart":
        return None
    return settings | stored_number(site, "vectors")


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
        self, builder: Any, flow: Flow, match: _Match, cpu: Cpu, transposed: dict[Any, Any]
    ) -> None:
        self._builder, self._flow, self._match, self._lanes = builder, flow, match, cpu.lanes(4)
        self._transposed, self._params = transposed, dict[Any, te.Tensor]()

    def call(self, settings: dict[str, Any]) -> Any:
        match = self._match
        query, key = (self._view(operand, match.first) for operand in match.first.args)
        value = self._view(match.second.args[1], match.second)
        if (group := math.gcd(key.repeats, value.repeats)) > 1:
            settings = settings | {"group": group}
        steps = [self._step(call, place) for call, place in match.steps]
        operands = [
            self._element(query, query.scale * key.scale),
            *map(self._element, (key, value)),
        ]
        *heads, queries, keys = sizes_of(match.first) or []
        by_head = plain_attention(
            [math.prod(heads), queries, keys, *match.sizes],
            operands,
            lambda score, *at: functools.reduce(lambda s, step: step(s, *at), steps, score),
            match.gives_zeros,
        )
        shape = [as_expr(size) for size in sizes_of(match.result) or ()]

        def merged(*at: Expr) -> Expr:
            *leading, row, entry = (match.order.index(axis) for axis in range(len(at)))
            head = functools.reduce(lambda h, a: h * shape[a] + at[a], leading, as_expr(0))
            return _times(by_head[head, at[row], at[entry]], value.scale)

        tensors = [*self._params.values(), te.compute(shape, merged, "result")]
        func = reserved(te.create_prim_func(tensors, "int64"), KIND, **settings)
        variables = find([tensor.shape for tensor in tensors], tvm.ir.Var)
        return call_kernel(self._builder, func, list(self._params), variables, KIND)

    def _view(self, operand: Any, result: Any) -> View:
        sizes = [*(sizes_of(result) or [])[:-2], *(sizes_of(operand) or [])[-2:]]
        return views.broadcast(views.view_of(self._flow, operand), sizes)

    def _element(self, view: View, scale: float = 1) -> Element:
        if view.base not in self._params:
            sizes = [as_expr(size) for size in sizes_of(view.base) or ()]
            self._params[view.base] = te.placeholder(sizes, "float32", f"in{len(self._params)}")
        tensor = self._params[view.base]

        def element(head: Expr, i: Expr, j: Expr) -> Expr:
            # Tensors are contiguous, so the last index alone reaches every element.
            place = view.start(head) + view.step(-2, i) + view.step(-1, j)
            return _times(tensor(*[as_expr(0)] * (len(tensor.shape) - 1), place), scale)

        return element

    def _step(self, call: Any, place: int) -> Callable[..., Expr]:
        """Return one step as a function of a score, its head, its query and its key."""
        name, leading = op_name(call), (sizes_of(call) or [])[:-2]
        sides = [self._side(arg, leading) for n, arg in enumerate(call.args) if n != place]
        divisor = number_of(call.args[1]) if name == "divide" else None

        def step(score: Expr, head: Expr, query: Expr, key: Expr) -> Expr:
            operands = [side(head, key, query) for side in sides]
            operands.insert(place, score.astype("float32"))
            return _times(score, 1 / divisor) if divisor else _STEPS[name](*operands)

        return step

    def _side(self, operand: Any, leading: list[Any]) -> Element:
        """Return a mask or a bias by key and query. One that layers share is transposed once."""
        if (number := number_of(operand)) is not None:
            return lambda *_: scalar(number, "float32")
        # Any other variable may be read in a later block, which cannot see what this one makes.
        is_shared = isinstance(operand, tvm.ir.GenericConst | relax.DataflowVar)
        if not is_shared or operand not in self._transposed:
            self._transposed[operand] = self._by_key(operand)
        by_key = self._transposed[operand]
        *_, keys, width = matrices = (sizes_of(by_key) or [])[-3:]
        view = views.broadcast(views.whole(by_key), [*leading, *matrices])
        element = self._element(replace(view, axes=(*view.axes[:-3], *view.axes[-2:])))
        return lambda head, key, q: element(head, key, q // width * (keys * width) + q % width)

    def _by_key(self, operand: Any) -> Any:
        """Return a tensor as float32, by vector of queries, key and lane, as a job reads it."""
        sizes = [1, 1, *(sizes_of(operand) or [])][-max(2, operand.ty.ndim) :]
        *leading, queries, keys = sizes
        width = 1 if is_equal(queries, 1) else self._lanes
        if (array := array_of(operand)) is not None:
            vectors = -(-queries // width)
            rows = array.reshape(sizes).take(range(vectors * width), -2, mode="clip")
            blocks = rows.reshape(*leading, vectors, width, keys).swapaxes(-1, -2)
            return relax.const(np.ascontiguousarray(blocks, "float32"))

        def by_key(source: te.Tensor) -> te.Tensor:
            shape = [1, 1, *source.shape][-len(sizes) :]

            def element(*at: Any) -> Any:
                *outer, vector, key, lane = at
                index = (*outer, tirx.min(vector * width + lane, shape[-2] - 1), key)
                return source[index[len(index) - len(source.shape) :]].astype("float32")

            extents = [*shape[:-2], (shape[-2] + width - 1) // width, shape[-1], width]
            return te.compute([as_expr(n) for n in extents], element, "by_key")

        return self._builder.emit_te(by_key, operand)


def _times(value: Expr, factor: float) -> Expr:
    return value if factor == 1 else value * scalar(factor, "float32")
