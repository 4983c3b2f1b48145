"""Computes stages in registers, where their consumers need them.

A *value* is one stage at one place, such as ``distance[i, r]``. It is computed once, however many
formulas use it, and outside every loop that it does not depend on.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import find, position
from tunebook._ir.statements import Expr, loop, scalar, scratch, store, substituted
from tunebook._kernels.fused.definitions import Definition, variables_in


@dataclass(eq=False)
class Value:
    #: A variable that stands for each of the stage's buffers, in this value and in its users.
    results: list[Expr]
    steps: list[Expr]
    inits: list[Expr]
    updates: list[Expr]
    inputs: list["Value"]
    #: The axes and the outer reductions' steps that it depends on.
    needs: set[Expr]
    #: Its inputs, their inputs, and so on.
    below: set["Value"]


class Expansion:
    """The values behind some stored stages, as formulas of ``axes``.

    Loads of the ``fused`` stages become values. ``rewrite`` may simplify each formula.
    """

    def __init__(
        self,
        fused: Iterable[Definition],
        axes: Sequence[Expr],
        rewrite: Callable[[Expr, Mapping[Expr, range]], Expr] = lambda formula, _: formula,
    ) -> None:
        self._fused = {buffer: own for own in fused for buffer in own.buffers}
        self.axes, self._rewrite, self._analyzer = list(axes), rewrite, tvm.sym.Analyzer()
        #: The range of each reduction's variable, and how many reductions lie around it.
        self.ranges: dict[Expr, range] = {}
        self.depths: dict[Expr, int] = {}
        self._steps: dict[tuple[int, int, range], Expr] = {}
        self._values: dict[tuple[Definition, Any], Value] = {}

    @property
    def stages(self) -> set[Definition]:
        return {definition for definition, _ in self._values}

    @property
    def loads(self) -> list[Expr]:
        """The distinct loads from memory."""
        formulas = [x for value in self._values.values() for x in (*value.inits, *value.updates)]
        found = find(formulas, tvm.ir.TensorLoad)
        return list({tvm_ffi.StructuralKey(load): load for load in found}.values())

    def variables_in(self, root: Any) -> set[Expr]:
        return variables_in(root, {*self.axes, *self.ranges})

    def value(self, definition: Definition, indices: Sequence[Expr]) -> Value:
        pairs = zip(indices, definition.axes, strict=True)
        place = [self._analyzer.simplify(i.astype(str(axis.ty.dtype))) for i, axis in pairs]
        key = definition, tvm_ffi.StructuralKey(tvm_ffi.Array(place))
        if key not in self._values:
            self._values[key] = self._expand(definition, place)
        return self._values[key]

    def _expand(self, definition: Definition, place: list[Expr]) -> Value:
        depth = 1 + max((self.depths.get(v, -1) for v in self.variables_in(place)), default=-1)
        steps = [self._step(depth, n, *step) for n, step in enumerate(definition.steps.items())]
        results = [tirx.Var("value", str(buffer.dtype)) for buffer in definition.buffers]
        at = dict(zip([*definition.axes, *definition.steps], [*place, *steps], strict=True))
        inputs: dict[Value, None] = {}

        def resolve(load: Expr) -> Expr:
            if (own := position(definition.buffers, load.source)) is not None:
                return results[own]
            if (producer := self._fused.get(load.source)) is None:
                return load
            inputs[value := self.value(producer, list(load.indices))] = None
            return value.results[position(producer.buffers, load.source) or 0]

        def expanded(formula: Expr) -> Expr:
            placed = self._rewrite(substituted(formula, at), self.ranges)
            return tvm_ffi.structural_map(placed, (tvm.ir.TensorLoad, resolve))

        inits, updates = (list(map(expanded, xs)) for xs in (definition.inits, definition.updates))
        needs = self.variables_in([*inits, *updates]).union(*(value.needs for value in inputs))
        below = set(inputs).union(*(value.below for value in inputs))
        return Value(results, steps, inits, updates, list(inputs), needs - set(steps), below)

    def _step(self, depth: int, number: int, var: Expr, span: range) -> Expr:
        """Reductions side by side over one range share a variable, and so their producers."""
        if (depth, number, span) not in self._steps:
            step = self._steps[depth, number, span] = tirx.Var("step", str(var.ty.dtype))
            self.ranges[step], self.depths[step] = span, depth
        return self._steps[depth, number, span]


@dataclass(frozen=True)
class Tile:
    """The part of the iteration space that is computed at once."""

    #: The first index of each axis and step that has one so far.
    starts: Mapping[Expr, Expr]
    #: The axis that runs along the vectors, if any does.
    lane: Expr | None = None
    vectors: int = 1
    lanes: int = 1
    #: How many indices are unrolled, for each other variable that has several.
    counts: Mapping[Expr, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Element:
    """One element of a tile."""

    place: dict[Expr, Expr]
    #: For each variable that has several indices, the loops over them.
    loops: dict[Expr, tuple[Expr, ...]]


#: Returns what to read for a load, whose indices are still formulas of the expansion's variables.
Reader = Callable[[Expr, Element], Expr]
#: For each computed result, its registers and the variables that index them.
_Held = dict[Expr, tuple[Any, list[Expr]]]


@contextlib.contextmanager
def elements(tile: Tile, variables: Iterable[Expr]) -> Iterator[Element]:
    """Open the unrolled and vectorised loops over a tile, as far as some variables span it."""
    place, loops, wanted = dict(tile.starts), dict[Expr, tuple[Expr, ...]](), set(variables)
    with contextlib.ExitStack() as nest:

        def over(var: Expr, count: int, kind: str) -> Expr:
            return nest.enter_context(loop(scalar(count, str(var.ty.dtype)), kind))

        for var, count in reversed(list(tile.counts.items())):
            if var in wanted:
                loops[var] = (offset := over(var, count, "unroll"),)
                place[var] += offset
        if (var := tile.lane) is not None and var in wanted:
            vector = over(var, tile.vectors, "unroll")
            lane = over(var, tile.lanes, "vectorized" if tile.lanes > 1 else "serial")
            loops[var], place[var] = (vector, lane), place[var] + vector * tile.lanes + lane
        yield Element(place, loops)


class TileWriter:
    """Writes the statements that compute values for a tile.

    Reductions of up to ``unroll`` steps are unrolled. An outermost one takes ``steps`` at once, in
    their order, so its producers get a register tile and its result is that of the plain loop.
    """

    def __init__(self, expansion: Expansion, read: Reader, unroll: int, steps: int = 1) -> None:
        self._expansion, self._read, self._unroll, self._steps = expansion, read, unroll, steps

    def write(
        self, values: Sequence[Value], tile: Tile, put: Callable[[int, Element, Expr], None]
    ) -> None:
        """Compute values, and ``put`` each element of each of their results, which are numbered."""
        held = self._compute(values, tile, {})
        for number, result in enumerate(result for value in values for result in value.results):
            with elements(tile, self._expansion.axes) as element:
                put(number, element, self._at(result, element, held))

    def _compute(self, wanted: Iterable[Value], tile: Tile, outer: _Held) -> _Held:
        """Compute whatever is still missing for some values, as far as the open loops allow."""
        held, missing = dict(outer), dict[Value, None]()

        def visit(value: Value) -> None:
            if value not in missing and value.results[0] not in held:
                for producer in value.inputs:
                    visit(producer)
                missing[value] = None

        for value in wanted:
            visit(value)
        ready = [value for value in missing if value.needs <= tile.starts.keys()]
        while ready:
            free = [value for value in ready if value.below.isdisjoint(ready)]
            first = min(free, key=lambda value: bool(value.steps))
            alike = [value for value in free if set(value.steps) == set(first.steps)]
            group = alike if first.steps else [first]
            for value in group:
                held |= {result: self._registers(result, value, tile) for result in value.results}
                with elements(tile, value.needs) as element:
                    formulas = value.inits if value.steps else value.updates
                    for result, formula in zip(value.results, formulas, strict=True):
                        _set(held[result], element, self._at(formula, element, held))
            if first.steps:
                self._reduce(group, first.steps, tile, held)
            ready = [value for value in ready if value not in group]
        return held

    def _reduce(self, group: list[Value], steps: list[Expr], tile: Tile, held: _Held) -> None:
        if not steps:
            for value in group:
                self._update(value, tile, held)
            return
        step, *rest = steps
        span, is_outermost = self._expansion.ranges[step], not self._expansion.depths[step]
        size = min(self._steps, len(span)) if is_outermost and not rest else 1
        whole, left = divmod(len(span), size)
        kind = "unroll" if len(span) <= self._unroll else "serial"
        for first, trips, count in ((span.start, whole, size), (span.stop - left, 1, left)):
            if count:
                with loop(scalar(trips, str(step.ty.dtype)), kind) as trip:
                    starts = {**tile.starts, step: trip * count + first}
                    inner = replace(tile, starts=starts, counts={**tile.counts, step: count})
                    inputs = (producer for value in group for producer in value.inputs)
                    self._reduce(group, rest, inner, self._compute(inputs, inner, held))

    def _update(self, value: Value, tile: Tile, held: _Held) -> None:
        # Each part of a tuple is computed from the old values of all.
        is_tuple = len(value.results) > 1
        news = [self._registers(r, value, tile) if is_tuple else held[r] for r in value.results]
        with elements(tile, [*value.needs, *value.steps]) as element:
            for new, formula in zip(news, value.updates, strict=True):
                _set(new, element, self._at(formula, element, held))
            for new, result in zip(news, value.results, strict=True) if is_tuple else ():
                _set(held[result], element, _get(new, element))

    @staticmethod
    def _registers(result: Expr, value: Value, tile: Tile) -> tuple[Any, list[Expr]]:
        sizes = {var: [count] for var, count in tile.counts.items()}
        sizes |= {} if tile.lane is None else {tile.lane: [tile.vectors, tile.lanes]}
        variables = [var for var in sizes if var in value.needs]
        shape = [size for var in variables for size in sizes[var]]
        return scratch(shape or [1], str(result.ty.dtype)), variables

    def _at(self, formula: Expr, element: Element, held: _Held) -> Expr:
        read = tvm_ffi.structural_map(
            formula, (tvm.ir.TensorLoad, lambda load: self._read(load, element))
        )
        results = {result: _get(held[result], element) for result in variables_in(read, held)}
        return substituted(read, element.place | results)


def _indices(variables: list[Expr], element: Element) -> tuple[Expr, ...]:
    return tuple(index for var in variables for index in element.loops[var]) or (0,)


def _get(registers: tuple[Any, list[Expr]], element: Element) -> Expr:
    return registers[0][_indices(registers[1], element)]


def _set(registers: tuple[Any, list[Expr]], element: Element, value: Expr) -> None:
    store(registers[0], _indices(registers[1], element), value)
