"""Writes the statements of a kernel by hand, inside ``writing()``."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from tunebook._tvm.lock import tvm_lock

Expr = Any

_VARIABLE = "variable"
# A thread of a GPU can allocate only local memory. On a CPU that is the stack.
_MOST_LOCAL = 1024


def scalar(value: Any, dtype: str) -> Expr:
    """Return a number or an expression as an expression of this type."""
    if isinstance(value, tvm.ir.Expr):
        return value.astype(dtype)
    return tirx.const(value.item() if isinstance(value, np.generic) else value, dtype)


def as_expr(size: Any) -> Expr:
    return tirx.const(size, "int64") if isinstance(size, int) else size


def is_equal(a: Any, b: Any) -> bool:
    """Tell whether two sizes are equal, whatever their variables hold."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return bool(tvm.sym.Analyzer().can_prove_equal(as_expr(a), as_expr(b)))


def new_buffer(shape: Sequence[Any], dtype: str, name: str) -> Any:
    return tirx.decl_buffer([as_expr(size) for size in shape], dtype, name, layout=None)


def substituted(root: Any, values: Mapping[Any, Expr]) -> Any:
    """No value may contain a variable that is replaced."""
    return tvm_ffi.structural_map(root, (tvm.ir.Var, lambda v: values.get(v, v)), order="pre")


@contextlib.contextmanager
def writing() -> Iterator[IRBuilder]:
    """Collect statements. Afterwards the builder's ``get()`` returns them as one."""
    with tvm_lock, IRBuilder() as builder, T.serial(1):
        yield builder


def loop(extent: Any, kind: str = "serial") -> Any:
    """Open a loop, which may be ``parallel``, ``unroll`` or ``vectorized``, in a ``with``."""
    extent = as_expr(extent)
    return getattr(T, kind)(tirx.const(0, str(extent.ty.dtype)), extent)


@contextlib.contextmanager
def loops(shape: Sequence[Any]) -> Iterator[tuple[Expr, ...]]:
    with contextlib.ExitStack() as stack:
        yield tuple(stack.enter_context(loop(size)) for size in shape)


@contextlib.contextmanager
def plain_nest(
    name: str, shape: Sequence[Any], step: tuple[Expr, Any] | None = None, depth: Any = None
) -> Iterator[list[Expr]]:
    """Open loops around a block, which a kind of kernel can read back as a formula. Yield its axes.

    ``step`` is the index and the extent of an outer loop, and gives a first axis. ``depth`` gives
    a last one, over which the block reduces.
    """
    with loops([*shape, *[depth] * (depth is not None)]) as indices, T.sblock(name):
        axes = [T.axis.opaque(as_expr(step[1]), step[0], "int64")] if step else []
        for size, index in zip(shape, indices, strict=False):
            axes.append(T.axis.spatial(as_expr(size), index, "int64"))
        yield (
            axes if depth is None else [*axes, T.axis.reduce(as_expr(depth), indices[-1], "int64")]
        )


def in_vectors(size: int, lanes: int, write: Callable[[Expr], None]) -> None:
    """Write a statement for each of ``size`` entries, in vectors of up to ``lanes``."""
    lanes = math.gcd(size, lanes)
    with loop(size // lanes) as step, loop(lanes, "vectorized") as lane:
        write(step * lanes + lane)


@contextlib.contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


@contextlib.contextmanager
def apart(name: str) -> Iterator[None]:
    """Open a function of its own, whose constants then take no registers from the code around."""
    with T.attr(0, "compute_scope", tvm.ir.StringImm(name)):
        yield
    Variable(0)  # TVM's debug information stays in that function until another statement comes


def repeat_while(condition: Expr) -> Any:
    return T.While(condition)


def store(buffer: Any, index: Any, value: Any) -> None:
    indices = index if isinstance(index, tuple) else (index,)
    T.buffer_store(buffer, scalar(value, str(buffer.dtype)), [as_expr(i) for i in indices])


def store_vector(buffer: Any, index: Sequence[Expr], value: Expr) -> None:
    """Store at an index whose last entry is a ramp."""
    T.buffer_store(buffer, value, list(index))


def prefetch(load: Expr) -> None:
    """Ask for the line of a load to be brought into the second cache. This never faults."""
    arguments = tirx.address_of(load), *(tirx.const(n, "int32") for n in (0, 2, 1))
    T.evaluate(tirx.call_intrin("void", "tirx.prefetch", *arguments))


def scratch(shape: Sequence[Any], dtype: str, *, is_shared: bool = False) -> Any:
    """Return a thread's own buffer. If its indices are constant, LLVM keeps it in registers.

    One that ``is_shared`` may also be used by the parallel loops that follow.
    """
    sizes = [as_expr(size) for size in shape]
    is_small = math.prod(getattr(size, "value", math.inf) for size in sizes) <= _MOST_LOCAL
    return T.alloc_buffer(
        sizes, dtype, scope="local" if is_small and not is_shared else "global", layout=None
    )


class Variable:
    """A scalar that a kernel can change. TVM's simplifier does not see through one."""

    def __init__(self, value: Any, dtype: str = "int64") -> None:
        self._buffer = IRBuilder.name(_VARIABLE, scratch([1], dtype))
        self.set(value)

    @property
    def value(self) -> Expr:
        return self._buffer[as_expr(0)]

    def set(self, value: Any) -> None:
        store(self._buffer, 0, value)


def held(index: Expr) -> Expr:
    """Work out an index once. TVM would otherwise analyse its formula at every use."""
    return index if isinstance(index, tirx.IntImm) else Variable(index, str(index.ty.dtype)).value


def is_variable(buffer: Any) -> bool:
    return bool(buffer.name == _VARIABLE)


def coordinates(place: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """Return the indices that a place in a flattened nest of under 2**32 steps stands for."""
    # Many processors take three times as long to divide 64-bit numbers.
    rest, found = place.astype("uint32"), []
    for extent in reversed(extents[1:]):
        divisor = scalar(tirx.max(extent, 1), "uint32")  # an empty nest must not divide by zero
        found.append(tirx.truncmod(rest, divisor))
        rest = tirx.truncdiv(rest, divisor)
    indices = [*found, rest][::-1] if len(extents) > 1 else [place][: len(extents)]
    return [index.astype(str(place.ty.dtype)) for index in indices]
