"""RNN, GRU and LSTM.

One matmul projects the inputs of all steps. One kernel then loops over the steps, so the code does
not grow with their number. Each of its tasks takes a block of hidden units through all their gates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.checks import require_within
from tunebook._compiler.frontend.builder.kernels import sequential
from tunebook._compiler.frontend.builder.sizes import RefusalError, Size, is_fixed
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, choose, converts
from tunebook._compiler.passes.check_indices import SAFE_INDICES
from tunebook._compiler.passes.vector_math import with_vector_math
from tunebook._ir.statements import as_expr, loop, loops, scalar, scratch, store

_LANES = 16
# A step with fewer multiplications than this is not worth waking other threads for.
_LEAST_PARALLEL_WORK = 2**16
# With more recurrent weights than this, the directions run one after the other, so that one's
# weights may stay in cache from step to step. With fewer they share each waking of the threads.
_MOST_WEIGHTS_TOGETHER = 2**17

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


@dataclass(frozen=True)
class _Step:
    """One step of as many directions as run together, and the first of those."""

    number: Any
    direction: Any


@dataclass(frozen=True)
class _Unit:
    """One hidden unit of one sequence, in the step that is being written."""

    direction: Any
    row: Any
    place: Any
    #: The step's place in the sequence, and whether the sequence is long enough to have it.
    time: Any
    is_live: Any
    #: The products of the recurrent weights with the state, by gate.
    sums: Sequence[Any]

    @property
    def at(self) -> tuple[Any, Any, Any]:
        return self.direction, self.row, self.place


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
        self.width = -(-self.hidden // _LANES) * _LANES
        self.state_shape = [self.directions, self.batch, self.width]
        weights = self.directions * r.fixed(1, "the size of the gates") * self.hidden
        self._together = self.directions if weights <= _MOST_WEIGHTS_TOGETHER else 1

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
        """Order the recurrent weights as a task reads them."""
        shape = [self.directions, r.shape[1], self.width // _LANES, _LANES, self.hidden]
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

    def phase(
        self,
        step: _Step,
        weights: Tensor,
        state: Callable[..., Any],
        *finishes: Callable[..., None],
    ) -> None:
        """Multiply a state by recurrent weights, and give each unit to each of ``finishes``.

        A finish also gets a buffer with a spare value for each unit, which the next one may read.
        """
        _, blocks, _, gates, _ = weights.shape
        rows = next(
            n for n in (4, 3, 2, 1) if n == 1 or (is_fixed(self.batch) and self.batch % n == 0)
        )
        work = self.graph.sizes.bounds(self.graph.sizes.product([self.batch, *weights.shape]))[1]
        kind = "parallel" if work >= _LEAST_PARALLEL_WORK else "serial"
        with loop(self._together * blocks, kind) as task, loop(self.batch // rows) as tile:
            direction, block = step.direction + task // blocks, task % blocks
            sums, spare = scratch([rows, gates, _LANES], self.dtype), scratch([_LANES], self.dtype)
            tile_places = [(row, gate) for row in range(rows) for gate in range(gates)]
            for place in tile_places:
                with loop(_LANES, "vectorized") as lane:
                    store(sums, (*place, lane), 0)
            with loop(self.hidden) as k:
                for row, gate in tile_places:
                    with loop(_LANES, "vectorized") as lane:
                        value = state(direction, tile * rows + row, k)
                        product = value * weights[direction, block, k, gate, lane]
                        store(
                            sums,
                            (row, gate, lane),
                            sums[as_expr(row), as_expr(gate), lane] + product,
                        )
            with loop(rows) as offset:
                row = tile * rows + offset
                time, is_live = self._time(step.number, direction, row)
                for finish in finishes:
                    with loop(_LANES, "vectorized") as lane:
                        own = [sums[offset, as_expr(gate), lane] for gate in range(gates)]
                        unit = _Unit(direction, row, block * _LANES + lane, time, is_live, own)
                        finish(unit, spare, lane)

    def _time(self, step: Any, direction: Any, row: Any) -> tuple[Any, Any]:
        length = as_expr(self.steps)
        if self._lengths:
            length = tirx.max(tirx.min(self._lengths[row], length), as_expr(0))
        is_live = step < length if self._lengths else tirx.const(True, "bool")
        is_backwards = (
            direction == 1 if self.directions == 2 else tirx.const(self._backwards[0], "bool")
        )
        return tirx.Select(tirx.all(is_live, is_backwards), length - 1 - step, step), is_live

    def run(
        self, name: str, first: Tensor, others: Sequence[Tensor], write_step: Callable[..., None]
    ) -> list[Tensor]:
        """Loop over the steps. Return all their outputs, the last one, and the other states.

        ``write_step`` takes the step, functions that read and set the hidden state, and the
        buffers of the other states.
        """

        def write(outputs: Any, hidden: Any, *states: Any) -> None:
            with loops(self.state_shape) as at:
                store(hidden, (0, *at), first[at])
                for buffer, state in zip(states, others, strict=True):
                    store(buffer, at, state[at])
            with loop(self.directions // self._together) as direction, loop(self.steps) as step:
                # Steps read and write the two halves of the hidden state in turn.
                def before(*at: Any) -> Any:
                    return hidden[step % 2, *at]

                def publish(unit: _Unit, value: Any) -> None:
                    after = ((step + 1) % 2, *unit.at)
                    store(hidden, after, tirx.Select(unit.is_live, value, before(*unit.at)))
                    kept = tirx.Select(unit.is_live, hidden[after], scalar(0, self.dtype))
                    store(outputs, (unit.time, *unit.at), kept)

                write_step(_Step(step, direction), before, publish, *states)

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
    return with_vector_math(kernel).with_attr(SAFE_INDICES, True)  # lengths are clamped


def _biases(layer: _Layer, bias: Tensor | None, gates: int) -> list[Tensor]:
    """Return the biases of the inputs' weights and of the recurrent ones."""
    return arrays.split(layer.by_gate(bias, 2 * gates), 1, [gates, gates])


def _gates(inputs: Tensor, unit: _Unit, first: int = 0) -> list[Any]:
    """Return each gate before its activation."""
    return [
        inputs[unit.time, unit.row, unit.direction, gate, unit.place] + total
        for gate, total in enumerate(unit.sums, first)
    ]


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

    def write_step(step: _Step, before: Any, publish: Any) -> None:
        def finish(unit: _Unit, *_: Any) -> None:
            publish(unit, layer.activate(0, unit, *_gates(inputs, unit)))

        layer.phase(step, weights, before, finish)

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

    def write_step(step: _Step, before: Any, publish: Any, cell: Any) -> None:
        def gate(unit: _Unit, number: int) -> Any:
            """The gates are in the order input, output, forget."""
            value = _gates(inputs, unit)[number]
            if peep:
                value += peep[unit.direction, number, unit.place] * cell[unit.at]
            return layer.activate(0, unit, value)

        def update(unit: _Unit, *_: Any) -> None:
            kept = 1 - gate(unit, 0) if is_coupled else gate(unit, 2)
            added = gate(unit, 0) * layer.activate(1, unit, _gates(inputs, unit)[3])
            new = kept * cell[unit.at] + added
            store(cell, unit.at, tirx.Select(unit.is_live, new, cell[unit.at]))

        def finish(unit: _Unit, *_: Any) -> None:
            publish(unit, gate(unit, 1) * layer.activate(2, unit, cell[unit.at], is_clipped=False))

        layer.phase(step, weights, before, update, finish)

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

    def blend(unit: _Unit, before: Any, update: Any, candidate: Any) -> Any:
        return update * before(*unit.at) + (1 - update) * layer.activate(1, unit, candidate)

    if linear_before_reset:
        # The candidate's recurrent bias is scaled by the reset gate, so it cannot be added early.
        early = arrays.pad(arrays.strided(recurrent, 1, 0, 2), [(0, 1), (0, 0)])
        inputs, weights = layer.projected(w, own + early), layer.packed(by_gate)

        def one_phase(step: _Step, before: Any, publish: Any) -> None:
            def reset(unit: _Unit, spare: Any, lane: Any) -> None:
                store(spare, lane, layer.activate(0, unit, _gates(inputs, unit)[1]))

            def finish(unit: _Unit, spare: Any, lane: Any) -> None:
                carried = spare[lane] * (unit.sums[2] + recurrent[unit.direction, 2, unit.place])
                candidate = inputs[unit.time, unit.row, unit.direction, 2, unit.place] + carried
                update = layer.activate(0, unit, _gates(inputs, unit)[0])
                publish(unit, blend(unit, before, update, candidate))

            layer.phase(step, weights, before, reset, finish)

        return tuple(layer.run("gru", first, [], one_phase))

    inputs = layer.projected(w, own + recurrent)
    for_gates, for_candidate = map(layer.packed, arrays.split(by_gate, 1, [2, 1]))

    def two_phases(step: _Step, before: Any, publish: Any, update: Any, forgotten: Any) -> None:
        def open_gates(unit: _Unit, *_: Any) -> None:
            gates = [layer.activate(0, unit, value) for value in _gates(inputs, unit)]
            store(update, unit.at, gates[0])
            store(forgotten, unit.at, gates[1] * before(*unit.at))

        def finish(unit: _Unit, *_: Any) -> None:
            publish(unit, blend(unit, before, update[unit.at], *_gates(inputs, unit, 2)))

        layer.phase(step, for_gates, before, open_gates)
        layer.phase(step, for_candidate, lambda *at: forgotten[at], finish)

    return tuple(layer.run("gru", first, [first, first], two_phases)[:2])
