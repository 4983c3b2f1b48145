"""RNN, GRU and LSTM.

One matmul projects the inputs of all steps. One kernel then loops over the steps. It is written
here as plain loop nests, which ``_kernels/recurrent`` or a GPU's back end makes fast.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import s_tir, tirx
from tvm.script.ir_builder import tirx as T

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.checks import require_within
from tunebook._compiler.frontend.builder.kernels import sequential
from tunebook._compiler.frontend.builder.sizes import RefusalError, Size
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, choose, converts
from tunebook._compiler.passes.check_indices import with_safe_indices
from tunebook._ir.analysis import find
from tunebook._ir.lowering import HANDWRITTEN
from tunebook._ir.statements import Expr, as_expr, loop, plain_nest, scalar, store
from tunebook._kernels.kind import reserved
from tunebook._kernels.recurrent.stages import BLOCK, KIND

#: Each activation as a function of x, alpha and beta, with the defaults of those that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "affine": (lambda x, a, b: a * x + b, (1, 0)),
    "elu": (lambda x, a: tirx.Select(x < 0, a * (tirx.exp(x) - 1), x), (1,)),
    "hardsigmoid": (lambda x, a, b: tirx.min(tirx.max(a * x + b, 0), 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, a: tirx.Select(x < 0, a * x, x), (0.01,)),
    "relu": (lambda x: tirx.max(x, 0), ()),
    "scaledtanh": (lambda x, a, b: a * tirx.tanh(b * x), (1, 1)),
    "sigmoid": (tirx.sigmoid, ()),
    "softplus": (lambda x: tirx.max(x, 0) + tirx.log(1 + tirx.exp(-tirx.abs(x))), ()),
    "softsign": (lambda x: x / (1 + tirx.abs(x)), ()),
    "tanh": (tirx.tanh, ()),
    "thresholdedrelu": (lambda x, a: tirx.Select(x > a, x, x * 0), (1,)),
}


def _activations(node: Node, defaults: Sequence[str], directions: int) -> list[list[Any]]:
    """Return, for each role, its activation in each direction as a name and its parameters."""
    names = node.attribute("activations") or [*defaults] * directions
    if len(names) < len(defaults) * directions:
        raise RefusalError("it has too few activations")
    given = [iter(node.attribute(f"activation_{name}") or ()) for name in ("alpha", "beta")]
    chosen = []
    for name in names:
        _, fallback = choose("activation", name.lower(), _ACTIVATIONS)
        chosen.append((name.lower(), [next(*pair) for pair in zip(given, fallback, strict=False)]))
    return [chosen[role :: len(defaults)][:directions] for role in range(len(defaults))]


class _Unit(NamedTuple):
    """One hidden unit of one sequence, in one step."""

    step: Expr
    direction: Expr
    row: Expr
    place: Expr

    @property
    def at(self) -> tuple[Expr, ...]:
        return self[1:]


class _Layer:
    """What the three operators share. The hidden units are padded to whole vectors."""

    def __init__(
        self, node: Node, x: Tensor, r: Tensor, lengths: Tensor | None, activations: Sequence[str]
    ) -> None:
        self.graph, self.dtype, self._is_batch_first = x.graph, x.dtype, node.attribute("layout", 0)
        ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
        self._backwards = choose("direction", node.attribute("direction", "forward"), ways)
        self._activations = _activations(node, activations, len(self._backwards))
        self._clip = node.attribute("clip")
        self._x = arrays.move_axis(x, 1, 0) if self._is_batch_first else x
        self.steps, self.batch, _ = self._x.shape
        self._lengths = lengths and self.graph.require_shape(lengths, [self.batch]).astype("int64")
        if self._lengths:
            require_within(
                self._lengths, 0, self.steps, "a length in sequence_lens is out of range"
            )
        self.directions, self.hidden = len(self._backwards), r.fixed(2, "the hidden size")
        node.only(hidden_size=self.hidden)
        self.width = -(-self.hidden // BLOCK) * BLOCK
        self.state_shape = [self.directions, self.batch, self.width]

    def by_gate(self, values: Tensor | None, gates: int) -> Tensor:
        """Return weights as directions x gates x padded units x anything else."""
        if values is None:
            return arrays.full(self.graph, [self.directions, gates, self.width], 0, self.dtype)
        rest = values.shape[2:]
        apart = arrays.reshape(values, [self.directions, gates, self.hidden, *rest])
        return arrays.pad(apart, [(0, self.width - self.hidden), *[(0, 0)] * len(rest)])

    def projected(self, w: Tensor, bias: Tensor) -> Tensor:
        """Return the inputs' share of each gate: steps x batch x directions x gates x units."""
        weights = arrays.reshape(self.by_gate(w, bias.shape[1]), [-1, w.shape[2]])
        flat = arrays.matmul(self._x, arrays.transpose(weights, [1, 0])) + arrays.reshape(
            bias, [-1]
        )
        return arrays.reshape(flat, [self.steps, self.batch, *bias.shape])

    def packed(self, r: Tensor) -> Tensor:
        """Order the recurrent weights by direction, block of units, input, gate and unit."""
        shape = [self.directions, r.shape[1], self.width // BLOCK, BLOCK, self.hidden]
        return arrays.transpose(arrays.reshape(r, shape), [0, 2, 4, 1, 3])

    def initial(self, state: Tensor | None) -> Tensor:
        if state is None:
            return arrays.full(self.graph, self.state_shape, 0, self.dtype)
        state = arrays.move_axis(state, 1, 0) if self._is_batch_first else state
        state = self.graph.require_shape(state, [self.directions, self.batch, self.hidden])
        return arrays.pad(state, [(0, self.width - self.hidden)])

    def activate(self, role: int, unit: _Unit, x: Any, is_clipped: bool = True) -> Any:
        if self._clip is not None and is_clipped:
            x = tirx.min(
                tirx.max(x, scalar(-self._clip, self.dtype)), scalar(self._clip, self.dtype)
            )
        first, *others = self._activations[role]

        def applied(name: str, parameters: Sequence[float]) -> Any:
            return _ACTIVATIONS[name][0](x, *(scalar(p, self.dtype) for p in parameters))

        if others in ([], [first]):
            return applied(*first)
        return tirx.Select(unit.direction == 0, applied(*first), applied(*others[0]))

    def gates(self, weights: Tensor, state: Callable[..., Expr]) -> Callable[[_Unit, int], Expr]:
        """Multiply ``state(step, direction, row, unit)`` by recurrent weights. Return the sums."""
        shape = [self.directions, self.batch, weights.shape[3], self.width]
        sums = T.sblock_alloc_buffer([as_expr(size) for size in shape], self.dtype, layout=None)
        with plain_nest("gates", shape, (self._step, self.steps), self.hidden) as (step, *at, k):
            direction, row, gate, place = at
            with T.init():
                store(sums, tuple(at), 0)
            weight = weights[direction, place // BLOCK, k, gate, place % BLOCK]
            store(sums, tuple(at), sums[tuple(at)] + state(step, direction, row, k) * weight)
        return lambda unit, gate: sums[unit.direction, unit.row, as_expr(gate), unit.place]

    @contextlib.contextmanager
    def units(self, name: str) -> Iterator[_Unit]:
        """Open a stage that stores one value for each unit."""
        with plain_nest(name, self.state_shape, (self._step, self.steps)) as axes:
            yield _Unit(*axes)

    def input(self, inputs: Tensor, unit: _Unit, gate: int) -> Expr:
        """Return the input's share of a gate, from the result of ``projected``."""
        return inputs[self._time(unit), unit.row, unit.direction, gate, unit.place]

    def before(self, step: Expr, *at: Expr) -> Expr:
        """Steps read and write the two halves of the hidden state in turn."""
        return self._hidden[step % 2, *at]

    def if_live(self, unit: _Unit, value: Expr, otherwise: Expr) -> Expr:
        """Choose by whether the unit's sequence is long enough to have this step."""
        return (
            tirx.Select(unit.step < self._length(unit), value, otherwise)
            if self._lengths
            else value
        )

    def publish(self, value: Callable[[_Unit], Expr]) -> None:
        """End a step, with this hidden state."""
        with self.units("hidden") as unit:
            new = self.if_live(unit, value(unit), self.before(*unit))
            store(self._hidden, ((unit.step + 1) % 2, *unit.at), new)
        with self.units("output") as unit:
            kept = self.if_live(unit, self.before(unit.step + 1, *unit.at), scalar(0, self.dtype))
            store(self._outputs, (self._time(unit), *unit.at), kept)

    def _length(self, unit: _Unit) -> Expr:
        steps = as_expr(self.steps)
        return tirx.max(tirx.min(self._lengths[unit.row], steps), 0) if self._lengths else steps

    def _time(self, unit: _Unit) -> Expr:
        """Return the step's place in the sequence."""
        backwards = self.if_live(unit, self._length(unit) - 1 - unit.step, unit.step)
        if self.directions == 2:
            return tirx.Select(unit.direction == 1, backwards, unit.step)
        return backwards if self._backwards[0] else unit.step

    def run(
        self, name: str, first: Tensor, others: Sequence[Tensor], write_step: Callable[..., None]
    ) -> list[Tensor]:
        """Loop over the steps. Return all their outputs, the last one, and the other states.

        ``write_step`` takes the buffers of the other states, and ends with ``publish``.
        """

        def write(outputs: Any, hidden: Any, *states: Any) -> None:
            self._outputs, self._hidden = outputs, hidden
            with T.sblock("root"):
                for number, (buffer, state) in enumerate(
                    zip([hidden, *states], [first, *others], strict=True)
                ):
                    with plain_nest(f"initial{number}", self.state_shape) as at:
                        store(buffer, (*[0] * (buffer is hidden), *at), state[tuple(at)])
                with loop(self.steps) as self._step:
                    write_step(*states)

        shapes: list[Sequence[Size]] = [[self.steps, *self.state_shape], [2, *self.state_shape]]
        results = [(shape, self.dtype) for shape in (*shapes, *[self.state_shape] * len(others))]
        outputs, hidden, *states = sequential(self.graph, results, write, name, _finished)
        tensors = [outputs, arrays.pick(hidden, 0, self.steps % 2), *states]
        tensors = [arrays.strided(tensor, -1, 0, self.hidden) for tensor in tensors]
        if self._lengths:
            # An empty sequence ends in zeros, and not in its initial state.
            has_steps = arrays.unsqueeze(self._lengths, 1) > 0
            tensors[1:] = [has_steps.where(state, 0) for state in tensors[1:]]
        return [arrays.move_axis(t, -2, 0) for t in tensors] if self._is_batch_first else tensors


def _finished(kernel: Any) -> Any:
    """Make an ordinary kernel of the statements. Its lengths are clamped, so it needs no checks."""
    root = find(kernel.body, s_tir.SBlockRealize)[-1]
    complete = tvm.get_global_func("script.Complete")(kernel.with_body(root), [], True)
    return with_safe_indices(reserved(complete.without_attr(HANDWRITTEN), KIND))


def _biases(layer: _Layer, bias: Tensor | None, gates: int) -> list[Tensor]:
    """Return the biases of the inputs' weights and of the recurrent ones."""
    return arrays.split(layer.by_gate(bias, 2 * gates), 1, [gates, gates])


@converts("RNN")
def rnn(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Tensor | None,
) -> tuple[Tensor, ...]:
    layer = _Layer(node, x, r, lengths, ["tanh"])
    own, recurrent = _biases(layer, bias, 1)
    inputs, weights = layer.projected(w, own + recurrent), layer.packed(layer.by_gate(r, 1))

    def write_step() -> None:
        sums = layer.gates(weights, layer.before)
        layer.publish(lambda u: layer.activate(0, u, layer.input(inputs, u, 0) + sums(u, 0)))

    return tuple(layer.run("rnn", layer.initial(initial), [], write_step))


@converts("LSTM")
def lstm(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Tensor | None,
    initial_cell: Tensor | None,
    peepholes: Tensor | None,
) -> tuple[Tensor, ...]:
    layer = _Layer(node, x, r, lengths, ["sigmoid", "tanh", "tanh"])
    own, recurrent = _biases(layer, bias, 4)
    inputs, weights = layer.projected(w, own + recurrent), layer.packed(layer.by_gate(r, 4))
    peep, is_coupled = peepholes and layer.by_gate(peepholes, 3), node.attribute("input_forget")

    def write_step(cell: Any) -> None:
        sums = layer.gates(weights, layer.before)

        def gate(unit: _Unit, number: int) -> Expr:
            """The gates are in the order input, output, forget, and then comes the candidate."""
            value = layer.input(inputs, unit, number) + sums(unit, number)
            if peep and number < 3:
                value += peep[unit.direction, number, unit.place] * cell[unit.at]
            return layer.activate(int(number == 3), unit, value)

        with layer.units("cell") as unit:
            kept = 1 - gate(unit, 0) if is_coupled else gate(unit, 2)
            new = kept * cell[unit.at] + gate(unit, 0) * gate(unit, 3)
            store(cell, unit.at, layer.if_live(unit, new, cell[unit.at]))
        layer.publish(lambda u: gate(u, 1) * layer.activate(2, u, cell[u.at], is_clipped=False))

    return tuple(
        layer.run("lstm", layer.initial(initial), [layer.initial(initial_cell)], write_step)
    )


@converts("GRU")
def gru(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Tensor | None,
    *,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    layer = _Layer(node, x, r, lengths, ["sigmoid", "tanh"])
    own, recurrent = _biases(layer, bias, 3)
    by_gate, first = layer.by_gate(r, 3), layer.initial(initial)

    # The candidate's recurrent bias is scaled by a late reset gate, so it cannot be added early.
    early = arrays.pad(arrays.strided(recurrent, 1, 0, 2), [(0, 1), (0, 0)])
    inputs = layer.projected(w, own + (early if linear_before_reset else recurrent))
    parts = [by_gate] if linear_before_reset else arrays.split(by_gate, 1, [2, 1])
    weights = [layer.packed(part) for part in parts]

    def write_step(update: Any, reset: Any) -> None:
        sums = layer.gates(weights[0], layer.before)
        for number, gate in enumerate((update, reset)):
            with layer.units(f"gate{number}") as u:
                value = layer.activate(0, u, layer.input(inputs, u, number) + sums(u, number))
                is_early = gate is reset and not linear_before_reset
                store(gate, u.at, value * layer.before(*u) if is_early else value)
        if not linear_before_reset:
            sums = layer.gates(weights[1], lambda _, *at: reset[at])

        def blend(u: _Unit) -> Expr:
            if linear_before_reset:
                carried = reset[u.at] * (sums(u, 2) + recurrent[u.direction, 2, u.place])
            else:
                carried = sums(u, 0)
            candidate = layer.activate(1, u, layer.input(inputs, u, 2) + carried)
            return update[u.at] * layer.before(*u) + (1 - update[u.at]) * candidate

        layer.publish(blend)

    return tuple(layer.run("gru", first, [first, first], write_step)[:2])
