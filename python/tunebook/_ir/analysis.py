"""Describes a kernel's loop nests as plain data, which is all that sketches look at."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

_CHEAP_CALLS = ("if_then_else", "likely", "fabs", "floor", "ceil", "reinterpret")
_NUMBERS = (int, tirx.IntImm)
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
}


@dataclass(frozen=True)
class Access:
    """One load or store. Axes are positions among the stage's loops."""

    buffer: int
    #: Its place among the buffers that the stage reads, as schedule primitives count them.
    slot: int
    dtype: str
    #: For each dimension, the axis that indexes it alone and unchanged, if there is one.
    plain: tuple[int | None, ...]
    #: Elements from one step of an axis to the next, or None if unknown. Unused axes are absent.
    strides: dict[int, int | None]

    @property
    def item_bytes(self) -> int:
        return item_bytes(self.dtype)


@dataclass(frozen=True)
class Stage:
    """One loop nest around one store."""

    #: Its place among the children of the root block.
    index: int
    #: None where an extent is symbolic.
    extents: tuple[int | None, ...]
    spatial: tuple[int, ...]
    reduced: tuple[int, ...]
    write: Access
    reads: tuple[Access, ...]
    is_output: bool
    #: Whether it chooses its value by position, as padding and concatenation do.
    is_guarded: bool
    #: Whether it calls a function such as exp, which should not be computed twice.
    is_costly: bool
    #: Short axes that select its formula, which unrolling them settles at compile time.
    selectors: tuple[int, ...]
    #: Whether a partial step can be peeled off its loops. Lowering narrows a 64-bit loop of known
    #: length to 32 bits, and loses the request to peel it in doing so.
    can_peel: bool
    #: Its block's annotations that are numbers.
    notes: dict[str, int]

    def size(self, axes: Sequence[int] | None = None) -> int:
        """Return the iterations of these axes or of all, taking a symbolic extent to be 64."""
        axes = range(len(self.extents)) if axes is None else axes
        return math.prod(self.extents[axis] or 64 for axis in axes)

    @property
    def is_contraction(self) -> bool:
        """Whether it sums over several tensors and reads each many times, as a matmul does."""
        reused = all(self.size(list(read.strides)) < self.size() for read in self.reads)
        return bool(self.reduced) and len({read.buffer for read in self.reads}) > 1 and reused

    @property
    def is_copy(self) -> bool:
        """Whether it cheaply makes each element from the one at the same place in one tensor."""
        is_cheap = not (self.is_guarded or self.is_costly)
        return is_cheap and len(self.reads) == 1 and self.is_aligned(self.reads[0])

    def is_aligned(self, access: Access) -> bool:
        """Tell whether each dimension is indexed by the stage's axis in the same place."""
        return len(access.plain) == len(self.extents) and all(
            index == axis or self.extents[axis] == 1 for axis, index in enumerate(access.plain)
        )

    def loads(self, buffer: int) -> list[Access]:
        return [read for read in self.reads if read.buffer == buffer]


def heaviest_reduction(stages: Sequence[Stage]) -> Stage | None:
    return max((stage for stage in stages if stage.reduced), key=Stage.size, default=None)


def find(root: Any, kind: Any) -> list[Any]:
    """Return the nodes of one type below ``root``, children first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def constant(expr: Any) -> int | None:
    return int(expr.value) if isinstance(expr, tirx.IntImm) else None


@functools.cache
def item_bytes(dtype: object) -> int:
    return max(1, int(tvm.DataType(str(dtype)).bits) // 8)


def call_name(call: Any) -> str:
    return str(getattr(call.op, "name", "")).rpartition(".")[2]


def calls_outside(func: tirx.PrimFunc) -> bool:
    """Tell whether a kernel could run anything but its own arithmetic."""
    names = [call_name(call) for call in find(func.body, tvm.ir.Call)]
    names += [str(key) for loop in find(func.body, tirx.For) for key in loop.annotations]
    names += [str(statement.attr_key) for statement in find(func.body, tirx.AttrStmt)]
    return any(word in name for name in names for word in ("call_", "pragma_import", "ptx"))


def position(items: Sequence[Any], wanted: Any) -> int | None:
    """Find an IR node by identity; ``==`` on expressions builds a comparison instead."""
    return next((i for i, item in enumerate(items) if item.same_as(wanted)), None)


def describe(func: tirx.PrimFunc) -> list[Stage] | None:
    """Return the stages of a kernel, or None if it is more than a sequence of plain nests.

    A nest with no iterations is not plain, since there is nothing to cut into tiles or vectors.
    """
    if not isinstance(func.body, s_tir.SBlockRealize):
        return None
    root = func.body.block
    buffers = [*func.params, *root.alloc_buffers]
    stages = []
    for index, nest in enumerate(root.body if isinstance(root.body, tirx.SeqStmt) else [root.body]):
        loops = []
        while isinstance(nest, tirx.For) and nest.kind == tirx.ForKind.SERIAL:
            loops.append(nest.loop_var)
            nest = nest.body
        if not _is_plain(nest, loops):
            return None
        stages.append(_stage(index, nest.block, buffers, len(func.params)))
    return None if any(0 in stage.extents for stage in stages) else stages


def describe_blocks(func: tirx.PrimFunc) -> list[tuple[Stage, Any]]:
    """Return each stage and its block, where plain nests have had only their loops rearranged."""
    root = func.body.block
    buffers, blocks = [*func.params, *root.alloc_buffers], find(root.body, s_tir.SBlock)
    return [(_stage(n, block, buffers, len(func.params)), block) for n, block in enumerate(blocks)]


def _is_plain(nest: Any, loops: list[Any]) -> bool:
    if not isinstance(nest, s_tir.SBlockRealize):
        return False
    block = nest.block
    kinds = (tirx.IterVar.DataPar, tirx.IterVar.CommReduce)
    # A block with a scalar result has no loop, and one axis that is bound to zero.
    bound = not loops or [position(loops, v) for v in nest.iter_values] == list(range(len(loops)))
    return (
        bound
        and isinstance(block.body, tirx.BufferStore)
        and not block.match_buffers
        and all(axis.iter_type in kinds for axis in block.iter_vars)
    )


def _stage(index: int, block: Any, buffers: list[Any], param_count: int) -> Stage:
    axes = [axis.var for axis in block.iter_vars]
    sources = [region.source for region in block.reads]

    def access(buffer: Any, indices: Sequence[Any]) -> Access:
        indices = list(indices)  # each look into TVM's own array is slow
        uses = [{position(axes, var) for var in find(expr, tirx.Var)} for expr in indices]
        dimensions = list(zip(buffer.shape, indices, uses, strict=True))
        used = set[int | None]().union(*uses)
        return Access(
            buffer=position(buffers, buffer) or 0,
            slot=position(sources, buffer) or 0,
            dtype=str(buffer.dtype),
            plain=tuple(position(axes, expr) for expr in indices),
            strides={a: _stride(dimensions, axes[a], a) for a in used if a is not None},
        )

    store = block.body
    write = access(store.buffer, store.indices)
    loads = find(store.value, tvm.ir.TensorLoad)
    calls = {call_name(call) for call in find(store.value, tvm.ir.Call)}
    reduces = [axis.iter_type == tirx.IterVar.CommReduce for axis in block.iter_vars]
    extents = tuple(constant(axis.dom.extent) for axis in block.iter_vars)
    tests = [select.condition for select in find(store.value, tirx.Select)]
    tested = {position(axes, test.a) for test in tests if isinstance(test, tirx.EQ)}
    return Stage(
        index=index,
        extents=extents,
        spatial=tuple(a for a, reduced in enumerate(reduces) if not reduced),
        reduced=tuple(a for a, reduced in enumerate(reduces) if reduced),
        write=write,
        reads=tuple(
            access(x.source, x.indices) for x in loads if not x.source.same_as(store.buffer)
        ),
        is_output=write.buffer < param_count,
        is_guarded="if_then_else" in calls,
        is_costly=any(name not in _CHEAP_CALLS for name in calls),
        selectors=tuple(a for a, size in enumerate(extents) if a in tested and (size or 9) <= 8),
        can_peel=all(str(axis.ty.dtype) == "int32" for axis in axes),
        notes={str(k): int(v) for k, v in block.annotations.items() if isinstance(v, _NUMBERS)},
    )


def _stride(dimensions: list[tuple[Any, Any, set[int | None]]], var: Any, axis: int) -> int | None:
    """Each dimension has its size, its index and the axes in that index."""
    stride, step = 0, 1
    for size, expr, axes in reversed(dimensions):
        if axis in axes:
            before, after = _evaluate(expr, var, 0), _evaluate(expr, var, 1)
            if before is None or after is None:
                return None
            stride += (after - before) * step
        step *= constant(size) or 64
    return stride


def _evaluate(expr: Any, var: Any, value: int) -> int | None:
    """Evaluate an index with ``var`` at ``value`` and every other variable at zero."""
    if isinstance(expr, tirx.Var):
        return value if expr.same_as(var) else 0
    if isinstance(expr, tirx.Cast):
        return _evaluate(expr.value, var, value)
    if type(expr) not in _ARITHMETIC:
        return constant(expr)
    a, b = _evaluate(expr.a, var, value), _evaluate(expr.b, var, value)
    if a is None or b is None or (b == 0 and isinstance(expr, tirx.FloorDiv | tirx.FloorMod)):
        return None
    return _ARITHMETIC[type(expr)](a, b)
