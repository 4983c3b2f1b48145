"""Reads a kernel as pure functions of their indices, which may be computed anywhere and again."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunebook._ir.analysis import call_name, calls_outside, constant, find, item_bytes, position
from tunebook._ir.statements import Expr, substituted
from tunebook._kernels.kind import varies
from tunebook._tvm.processor import Cpu

#: An axis up to this long, such as that of three coordinates, is never cut into tiles.
SHORT = 8

_SURELY_PARALLEL = 2**20  # steps
_DTYPES = {"bool", "float16", "float32", "float64"}
_DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)


@dataclass(frozen=True, eq=False)
class Definition:
    """One stage. It has several buffers if it reduces a tuple, as an argmin does."""

    buffers: tuple[Any, ...]
    shape: tuple[int, ...]
    #: The variable of each dimension, and those of the reduction with their ranges.
    axes: tuple[Expr, ...]
    steps: dict[Expr, range]
    #: For each buffer, what a reduction starts from, and the value after a step.
    inits: tuple[Expr, ...]
    updates: tuple[Expr, ...]
    is_output: bool

    @property
    def ranges(self) -> dict[Expr, range]:
        return dict(zip(self.axes, map(range, self.shape), strict=True)) | self.steps

    @property
    def window(self) -> int:
        """The steps of its reduction."""
        return math.prod(map(len, self.steps.values()))

    @property
    def work(self) -> int:
        return math.prod(self.shape) * self.window

    @cached_property
    def loads(self) -> list[Expr]:
        """Its distinct loads from other stages and from inputs."""
        found = find([*self.inits, *self.updates], tvm.ir.TensorLoad)
        others = (load for load in found if not self.is_own(load))
        return list({tvm_ffi.StructuralKey(load): load for load in others}.values())

    def is_own(self, expr: Expr) -> bool:
        """Tell whether an expression is the reduction's result so far."""
        return isinstance(expr, tvm.ir.TensorLoad) and expr.source in set(self.buffers)

    def loads_of(self, producer: "Definition") -> list[Expr]:
        return [x for x in self.loads if position(producer.buffers, x.source) is not None]


def variables_in(root: Any, among: Collection[Expr]) -> set[Expr]:
    return {var for var in find(root, tvm.ir.Var) if var in among}


def analyzer_for(ranges: Mapping[Expr, range]) -> Any:
    analyzer = tvm.sym.Analyzer()
    for var, span in ranges.items():
        ends = (tirx.const(end, str(var.ty.dtype)) for end in (span.start, span.stop))
        analyzer.bind(var, tvm.ir.Range(*ends))
    return analyzer


def bounds(analyzer: Any, index: Expr) -> tuple[int, int]:
    found = analyzer.const_int_bound(analyzer.simplify(index))
    return int(found.min_value), int(found.max_value)


def index_dtype(definitions: Sequence[Definition]) -> str:
    return next((str(var.ty.dtype) for own in definitions for var in own.ranges), "int64")


def parallel_values(definitions: Sequence[Definition]) -> list[int]:
    """Only a small kernel can be faster on one thread. A large one seems so on a busy machine."""
    return [0, 1] if sum(own.work for own in definitions) < _SURELY_PARALLEL else [1]


def lanes_for(definitions: Sequence[Definition], cpu: Cpu) -> int:
    """Return the elements of a vector. Integers beside floats are usually only indices."""
    dtypes = [str(buffer.dtype) for own in definitions for buffer in own.buffers]
    return cpu.lanes(max(map(item_bytes, [d for d in dtypes if "float" in d] or dtypes)))


def definitions_of(func: tirx.PrimFunc) -> list[Definition]:
    """Return the stages of an unscheduled kernel of fixed sizes, or none if any is not pure."""
    if not isinstance(func.body, s_tir.SBlockRealize) or varies(func) or calls_outside(func):
        return []
    root = func.body.block
    nests = root.body if isinstance(root.body, tirx.SeqStmt) else [root.body]
    if root.match_buffers or not all(_is_plain(nest, []) for nest in nests):
        return []
    found = read_definitions(func)
    unwritten = {store.buffer for store in find(root.body, tirx.BufferStore)}
    if len(unwritten) != sum(len(own.buffers) for own in found):
        return []
    stages = iter(found)
    for nest in nests if found else ():
        together = [next(stages) for _ in find(nest, s_tir.SBlock)]
        if any(load.source in unwritten for own in together for load in own.loads):
            return []
        unwritten -= {buffer for own in together for buffer in own.buffers}
    return found if len({str(v.ty.dtype) for own in found for v in own.ranges}) == 1 else []


def read_definitions(func: tirx.PrimFunc) -> list[Definition]:
    """Read the blocks of a kernel that ``definitions_of`` took, whatever its loops are now."""
    found = [_read(block, func) for block in find(func.body.block.body, s_tir.SBlock)]
    return [] if None in found else [_unguarded(own) for own in found if own]


def _is_plain(nest: Any, loops: list[Any]) -> bool:
    """Tell whether loops run over all of each block's axes, and over nothing else."""
    if isinstance(nest, tirx.For):
        return nest.kind == tirx.ForKind.SERIAL and _is_plain(nest.body, [*loops, nest])
    if isinstance(nest, tirx.SeqStmt):
        return all(_is_plain(part, loops) for part in nest)
    if not isinstance(nest, s_tir.SBlockRealize) or constant(nest.predicate) != 1:
        return False
    axes = nest.block.iter_vars
    if not loops:
        return all(constant(axis.dom.extent) == 1 for axis in axes)
    return len(axes) == len(loops) and all(
        value.same_as(loop.loop_var)
        and constant(loop.min) == constant(axis.dom.min)
        and constant(loop.extent) == constant(axis.dom.extent)
        for loop, axis, value in zip(loops, axes, nest.iter_values, strict=True)
    )


def _stores(body: Any) -> Iterator[Any]:
    """Yield each statement, with the values that were given names put into the stores."""
    named: dict[Expr, Expr] = {}
    for statement in body if isinstance(body, tirx.SeqStmt) else [body]:
        if isinstance(statement, tirx.Bind):
            named[statement.var] = substituted(statement.value, named)
        else:
            yield substituted(statement, named) if named else statement


def _read(block: Any, func: tirx.PrimFunc) -> Definition | None:
    stores, inits = list(_stores(block.body)), list(_stores(block.init)) if block.init else []
    if block.match_buffers or block.alloc_buffers or find(block.body, tirx.Let) or not stores:
        return None
    if not all(isinstance(statement, tirx.BufferStore) for statement in (*stores, *inits)):
        return None
    spatial, steps = dict[Expr, range](), dict[Expr, range]()
    for axis in block.iter_vars:
        first, count = constant(axis.dom.min), constant(axis.dom.extent)
        kinds = {tirx.IterVar.DataPar: spatial, tirx.IterVar.CommReduce: steps}
        if first is None or not count or axis.iter_type not in kinds:
            return None
        kinds[axis.iter_type][axis.var] = range(first, first + count)
    buffers, axes = tuple(store.buffer for store in stores), tuple(stores[0].indices)
    shape = tuple(constant(size) or 0 for size in buffers[0].shape)
    own = [x for x in find(block.body, tvm.ir.TensorLoad) if x.source in set(buffers)]
    is_sound = (
        [spatial.get(axis) for axis in axes] == [range(size) for size in shape]
        and len(set(axes)) == len(axes)
        and all(len(span) == 1 for var, span in spatial.items() if var not in set(axes))
        and all(tvm_ffi.structural_equal(list(x.indices), axes) for x in (*stores, *inits, *own))
        and all(tvm_ffi.structural_equal(b.shape, buffers[0].shape) for b in buffers)
        and all(str(buffer.dtype) in _DTYPES for buffer in buffers)
        and [position(buffers, x.buffer) for x in inits] == [*range(len(buffers) * bool(steps))]
        and (bool(steps) or not own)
        # A tuple's new values must all be computed before the first is stored.
        and (len(stores) == 1 or not _reads_a_new_value(block.body))
    )
    if not is_sound:
        return None
    units = {v: tirx.const(s[0], str(v.ty.dtype)) for v, s in spatial.items() if v not in set(axes)}
    firsts, updates = (tuple(substituted(x.value, units) for x in xs) for xs in (inits, stores))
    is_output = any(position(func.params, buffer) is not None for buffer in buffers)
    return Definition(buffers, shape, axes, steps, firsts, updates, is_output)


def _reads_a_new_value(body: Any) -> bool:
    """Tell whether a statement reads a buffer that an earlier one has stored to."""
    stored = set()
    for statement in body:
        if any(load.source in stored for load in find(statement, tvm.ir.TensorLoad)):
            return True
        if isinstance(statement, tirx.BufferStore):
            stored.add(statement.buffer)
    return False


def _unguarded(definition: Definition) -> Definition:
    """Make both sides of each test safe to compute, by keeping their indices inside the buffers.

    A vector can then take both sides, and a producer can be computed ahead of the test.
    """
    analyzer = analyzer_for(definition.ranges)

    def inside(load: Expr) -> Expr:
        indices = []
        for index, size in zip(load.indices, load.source.shape, strict=True):
            (low, high), last = bounds(analyzer, index), int(size) - 1
            index = tirx.min(index, tirx.const(last, str(index.ty.dtype))) if high > last else index
            indices.append(tirx.max(index, 0) if low < 0 else index)
        return load.source[tuple(indices)]

    def both_sides(test: Expr) -> Expr:
        if isinstance(test, tirx.Select):
            condition, *sides = test.condition, test.true_value, test.false_value
        elif call_name(test) == "if_then_else":
            condition, *sides = test.args
        else:
            return test
        sides = [tvm_ffi.structural_map(side, (tvm.ir.TensorLoad, inside)) for side in sides]
        may_trap = any(
            "int" in str(division.ty.dtype) and constant(division.b) is None
            for division in find(sides, _DIVISIONS)
        )
        return (tirx.if_then_else if may_trap else tirx.Select)(condition, *sides)

    def changed(exprs: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(
            tvm_ffi.structural_map(x, ((tirx.Select, tvm.ir.Call), both_sides)) for x in exprs
        )

    return replace(definition, inits=changed(definition.inits), updates=changed(definition.updates))


def stored_together(
    shapes: Mapping[int, tuple[int, ...]], read: Collection[int]
) -> list[list[int]]:
    """Group the stages that go to memory, given by number, in an order to compute them in.

    Results of one shape that no stage reads share their loops, and so their producers.
    """
    results: dict[tuple[int, ...], list[int]] = {}
    for number, shape in shapes.items():
        if number not in read:
            results.setdefault(shape, []).append(number)
    return [*([number] for number in sorted(shapes) if number in read), *results.values()]
