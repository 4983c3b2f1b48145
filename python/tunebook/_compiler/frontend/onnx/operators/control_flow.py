"""If, Loop and Scan. What is known while compiling is decided or unrolled then."""

from collections.abc import Sequence
from typing import Any

from tunebook._compiler.frontend.builder import arrays, control
from tunebook._compiler.frontend.builder.checks import require
from tunebook._compiler.frontend.builder.sizes import RefusalError, Size, is_fixed
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import FailingGraphError, Node, Subgraph, converts

# Unrolled steps can be fused and folded, but the code grows with each.
_MOST_UNROLLED = 8
# A sequence cannot be carried through a real loop, so loops with one are unrolled further.
_MOST_UNROLLED_WITH_SEQUENCES = 1024


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise RefusalError("it passes on a sequence whose length depends on the data")
    return list(values)


@converts("If")
def branch(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    if condition.is_constant:
        return tuple(then_branch() if condition.array.item() else else_branch())
    then, otherwise = (lambda: _tensors(then_branch())), (lambda: _tensors(else_branch()))
    try:
        return tuple(control.branch(condition, then, otherwise))
    except FailingGraphError as failure:
        # A model may keep a branch for other sizes. That is an error only in a call that takes it.
        is_then = failure.subgraph is then_branch
        require(
            ~condition if is_then else condition,
            f"an If took a branch that cannot run at the sizes that were compiled: {failure}",
        )
    return tuple(else_branch() if is_then else then_branch())


def _unrolled(go: Tensor, state: list[Any], step: Any, steps: Size | None) -> list[Any] | None:
    """Return the state and the collected results, or None if this loop cannot be unrolled."""
    has_sequence = any(isinstance(value, list) for value in state)
    limit = _MOST_UNROLLED_WITH_SEQUENCES if has_sequence else _MOST_UNROLLED
    if steps is None or not is_fixed(steps) or not 0 < steps <= limit:
        return None
    collected = []
    for number in range(steps):
        if not go.is_constant:
            return None
        if not go.array.item():
            break
        go, state, elements = step(go.graph.constant(number, "int64"), state)
        collected.append(elements)
    columns = zip(*collected, strict=True)
    return [*state, *(arrays.stack(column) for column in columns)] if collected else None


@converts("Loop")
def loop(
    node: Node, limit: Tensor | None, condition: Tensor | None, *state: Any, body: Subgraph
) -> tuple[Any, ...]:
    graph, count = node.graph, len(state)
    true = graph.constant(True)
    limit = limit and arrays.reshape(limit, [])

    def step(number: Tensor, given: list[Any]) -> tuple[Tensor, list[Any], list[Tensor]]:
        again, *results = body(number, true, *given)
        # As in ONNX Runtime, the body can end the loop even where no condition was given.
        return arrays.reshape(again, []), results[:count], results[count:]

    def limited(number: Tensor, given: list[Any]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        again, after, elements = step(number, given)
        return again & (number + 1 < limit) if limit else again, _tensors(after), elements

    go = arrays.reshape(condition or true, [])
    steps = graph.read_sizes(limit)[0] if limit and limit.is_constant else None
    if (unrolled := _unrolled(go, list(state), step, steps)) is not None:
        return tuple(unrolled)
    final, stacked = control.loop(go & (limit > 0) if limit else go, _tensors(state), limited, None)
    return *final, *stacked


@converts("Scan")
def scan(
    node: Node,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    if node.opset < 9:
        raise RefusalError("its form before opset 9 is not supported")
    graph, count = node.graph, len(inputs) - num_scan_inputs
    state = list(inputs[:count])
    scanned: list[Tensor] = []
    for place, x in enumerate(inputs[count:]):
        x = arrays.move_axis(x, scan_input_axes[place] if scan_input_axes else 0, 0)
        x = graph.require_shape(x, arrays.replaced(x.shape, 0, (scanned or [x])[0].shape[0]))
        scanned.append(arrays.flip(x, 0) if scan_input_directions[place:][:1] == [1] else x)
    steps = scanned[0].shape[0]

    def step(number: Tensor, given: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        results = body(*given, *(arrays.take(x, number, 0) for x in scanned))
        return number + 1 < steps, results[:count], results[count:]

    go = graph.known(steps) > 0
    results = _unrolled(go, state, step, steps)
    if results is None:
        final, stacked = control.loop(go, state, step, steps)
        results = [*final, *stacked]
    for place, y in enumerate(results[count:]):
        y = arrays.flip(y, 0) if scan_output_directions[place:][:1] == [1] else y
        results[count + place] = arrays.move_axis(
            y, 0, scan_output_axes[place] if scan_output_axes else 0
        )
    return tuple(results)
