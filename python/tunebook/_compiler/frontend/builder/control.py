"""Branches and loops that are decided while the model runs.

Each branch and each loop's body becomes a Relax function, because TVM fuses kernels only at the
top level of a function. Relax has no loops, so a loop is a function that calls itself.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.emitter import tensor_type
from tunebook._compiler.frontend.builder.sizes import RefusalError, Size, is_same
from tunebook._compiler.frontend.builder.tensor import Graph, Tensor
from tunebook._ir.statements import as_expr

#: A shape in which None stands for a size that is only known from the tensor itself.
Pattern = list[Size | None]
#: Takes the number of the step and the state. Returns whether to go on, the next state, and
#: what the step adds to each collected result.
Step = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor], list[Tensor]]]

_ENDLESS_DEPTH = 48  # a loop of this depth ends after 2**48 steps


def _loose(kind: Any) -> Any:
    """Return a type without its sizes, as tensors are passed between functions."""
    if isinstance(kind, relax.ShapeType):
        return relax.ShapeType(ndim=kind.ndim)
    return relax.TensorType(ndim=kind.ndim, dtype=kind.dtype)


def _block(graph: Graph, build: Callable[[], Any]) -> Any:
    """Collect what ``build`` emits, and the expression that it returns, in a block of their own."""
    named, unset, made, graph.made = list(graph.named_sizes), graph.unset, graph.made, {}
    graph.depth += 1
    graph.builder._begin_binding_block()
    try:
        result = graph.bind(build())
    finally:
        bindings = graph.builder._end_block()
        graph.named_sizes, graph.unset, graph.made = named, unset, made
        graph.depth -= 1
    return relax.SeqExpr([bindings], result)


def _typed(graph: Graph, expr: Any, pattern: Pattern, dtype: str) -> Tensor:
    shape = [graph.sizes.inner() if size is None else size for size in pattern]
    return graph.wrap(graph.builder.match_cast(expr, tensor_type(shape, dtype), graph.label))


def _shared(a: Pattern, b: Pattern) -> Pattern:
    if len(a) != len(b):
        raise RefusalError(f"one of its results has rank {len(a)} or {len(b)}, by the data")
    pairs = zip(a, b, strict=True)
    return [x if x is not None and y is not None and is_same(x, y) else None for x, y in pairs]


@dataclass(frozen=True)
class _Function:
    name: Any
    #: What it uses from the function around it, to be passed after its own arguments.
    captured: list[Any]
    shapes: list[Pattern]
    dtypes: list[str]

    def call(self, *arguments: Any) -> Any:
        return self.name(*arguments, *self.captured)


def _function(
    graph: Graph,
    takes: Sequence[tuple[Pattern, str]],
    build: Callable[..., Sequence[Tensor]],
    name: str,
) -> _Function:
    mark, results = graph.sizes.mark(), list[Tensor]()
    params = [relax.Var("state", relax.TensorType(ndim=len(s), dtype=t)) for s, t in takes]

    def body() -> Any:
        given = (_typed(graph, param, *kind) for param, kind in zip(params, takes, strict=True))
        results.extend(build(*given))
        return relax.Tuple([result.expr for result in results])

    sequence = _block(graph, body)
    outer = [
        var
        for var in relax.analysis.free_vars(sequence)
        if isinstance(var.ty, relax.TensorType) and var not in set(params)
    ]
    # The body already speaks of the outer variables, so casts at its top define them anew.
    sizes = graph.sizes.variables_in([sequence, *(var.ty for var in outer)], until=mark)
    sizes = [size for size in sizes if size not in graph.unset]
    shape = relax.ShapeExpr(sizes)
    inner = [relax.Var("sizes", relax.ShapeType(sizes)), *outer]
    outer_params = [relax.Var(var.name, _loose(var.ty)) for var in inner]
    casts = [relax.MatchCast(v, p, v.ty) for v, p in zip(inner, outer_params, strict=True)]
    sequence = relax.SeqExpr([relax.BindingBlock(casts), *sequence.blocks], sequence.body)
    returns = relax.TupleType([relax.TensorType(ndim=r.rank, dtype=r.dtype) for r in results])
    func = relax.utils.copy_with_new_vars(
        relax.Function([*params, *outer_params], sequence, returns)
    )
    shapes = [[None if _is_inner(graph, [n], mark) else n for n in r.shape] for r in results]
    function = graph.builder.add_func(func, name)
    return _Function(function, [shape, *outer], shapes, [result.dtype for result in results])


def _is_inner(graph: Graph, shape: Sequence[Size], mark: int) -> bool:
    """Tell whether a shape uses a variable that has a value only in the body begun at ``mark``."""
    sizes = [as_expr(size) for size in shape]
    is_unset = graph.unset and not graph.unset.isdisjoint(graph.sizes.variables_in(sizes))
    return bool(is_unset or graph.sizes.variables_in(sizes, since=mark))


def _if(graph: Graph, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    return relax.If(condition, _block(graph, then), _block(graph, otherwise))


def _fields(graph: Graph, expr: Any) -> list[Any]:
    whole = graph.bind(expr)
    return [graph.bind(relax.TupleGetItem(whole, i)) for i in range(len(whole.ty.fields))]


def branch(
    condition: Tensor,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
) -> list[Tensor]:
    graph, label = condition.graph, condition.graph.label
    test = arrays.reshape(condition, []).expr
    yes, no = _function(graph, [], then, "then"), _function(graph, [], otherwise, "otherwise")
    if yes.dtypes != no.dtypes:
        raise RefusalError("its branches give results of different types")
    shapes = [_shared(a, b) for a, b in zip(yes.shapes, no.shapes, strict=True)]
    graph.label = label
    results = _fields(graph, _if(graph, test, yes.call, no.call))
    return [_typed(graph, *result) for result in zip(results, shapes, yes.dtypes, strict=True)]


def loop(
    go: Tensor, state: Sequence[Tensor], step: Step, steps: Size | None
) -> tuple[list[Tensor], list[Tensor]]:
    """Run ``step`` for as long as it says so, if ``go``. Return the state, and the stacked results.

    ``steps`` is the number of steps, if it is known before the loop.
    """
    graph, label, mark = go.graph, go.graph.label, go.graph.sizes.mark()
    element_shapes: list[list[Size]] = []

    def is_inner(shape: Sequence[Size]) -> bool:
        return _is_inner(graph, shape, mark)

    def body(number: Tensor, *given: Tensor) -> list[Tensor]:
        again, after, elements = step(number, list(given))
        element_shapes[:] = [element.shape for element in elements]
        flat = [arrays.reshape(element, [-1]) for element in elements]
        # A shape that only the body knows is collected too.
        flat += [graph.known(shape) for shape in element_shapes if is_inner(shape)]
        return [arrays.reshape(again, []), number + 1, *after, *flat]

    # A size of the state that a step changes becomes symbolic, and the body is built again.
    shapes: list[Pattern] = [list(tensor.shape) for tensor in state]
    dtypes = [tensor.dtype for tensor in state]
    while True:
        takes = [([], "int64"), *zip(shapes, dtypes, strict=True)]
        function = _function(graph, takes, body, "step")
        wider = [_shared(a, b) for a, b in zip(shapes, function.shapes[2:], strict=False)]
        if [[n is None for n in s] for s in wider] == [[n is None for n in s] for s in shapes]:
            break
        shapes = wider

    graph.label = label
    depth = _ENDLESS_DEPTH if steps is None else graph.sizes.bounds(steps)[1].bit_length()
    start = [graph.constant(depth, "int64"), arrays.reshape(go, []), graph.constant(0, "int64")]
    driver = _driver(graph, function, len(state))
    _, count, *results = _fields(
        graph, driver(*(tensor.expr for tensor in (*start, *state)), *function.captured)
    )
    final = [_typed(graph, *result) for result in zip(results, shapes, dtypes, strict=False)]
    if steps is None and element_shapes:
        (steps,) = graph.read_sizes(_typed(graph, count, [], "int64"))
    kinds = zip(results[len(state) :], function.dtypes[2 + len(state) :], strict=True)
    collected, stacked = [_typed(graph, flat, [None], dtype) for flat, dtype in kinds], []
    shapes_seen = iter(collected[len(element_shapes) :])
    for flat, shape in zip(collected, element_shapes, strict=False):
        if is_inner(shape):
            seen = arrays.pad(next(shapes_seen), [(0, len(shape))])  # there may have been no step
            first = graph.read_sizes(arrays.strided(seen, 0, 0, len(shape)))
            shape = [
                size if is_inner([own]) else own for own, size in zip(shape, first, strict=True)
            ]
        stacked.append(arrays.reshape(flat, [steps, *shape]))
    return final, stacked


def _driver(graph: Graph, step: _Function, state_count: int) -> Any:
    """Add a function that takes up to ``2**depth`` steps, by calling itself for each half.

    Its stack grows with the logarithm of the steps, and so does the copying of what is collected.
    """
    types = [
        relax.TensorType(ndim=len(s), dtype=t)
        for s, t in zip(step.shapes, step.dtypes, strict=True)
    ]
    returns, kept = relax.TupleType(types), 2 + state_count
    depth = relax.Var("depth", tensor_type([], "int64"))
    carried = [relax.Var("state", kind) for kind in types[:kept]]
    captured = [relax.Var("outer", _loose(value.ty)) for value in step.captured]
    params = [depth, *carried, *captured]
    # The function must have a name and a type before its body can call it. The constant keeps
    # the builder from taking this outline for that of an earlier loop.
    unique = relax.const(np.array(len(graph.builder.get().functions)))
    outline = relax.Function(params, relax.Tuple([unique]), returns)
    name = graph.builder.add_func(outline, "loop")

    def nothing() -> Any:
        empty = [graph.constant([], dtype).expr for dtype in step.dtypes[kept:]]
        return relax.Tuple([*carried, *empty])

    def halves() -> Any:
        deeper = (graph.wrap(depth) - 1).expr
        first = _fields(graph, name(deeper, *carried, *captured))
        second = _fields(graph, name(deeper, *first[:kept], *captured))
        joined = [
            arrays.concat([_typed(graph, half, [None], dtype) for half in pair], 0).expr
            for *pair, dtype in zip(first[kept:], second[kept:], step.dtypes[kept:], strict=True)
        ]
        return relax.Tuple([*second[:kept], *joined])

    def some() -> Any:
        one = functools.partial(step.name, *carried[1:], *captured)
        return _if(graph, (graph.wrap(depth) > 0).expr, halves, one)

    body = _block(graph, lambda: _if(graph, carried[0], some, nothing))
    graph.builder.update_func(name, relax.Function(params, body, returns))
    return name


def finished(graph: Graph, params: Sequence[Any], build: Callable[[], Any]) -> tvm.IRModule:
    """Return the module whose ``main`` takes these parameters and returns what ``build`` does."""
    graph.builder.begin_scope(list(params))
    try:
        body = graph.builder.normalize(_block(graph, build))
    finally:
        graph.builder.end_scope()
    main = relax.Function(params, body).with_attrs(
        {"global_symbol": "main", "num_input": len(params)}
    )
    graph.builder.add_func(main, "main")
    mod = relax.transform.ConvertToDataflow(1)(graph.builder.get())
    return relax.transform.DeadCodeElimination()(mod)
