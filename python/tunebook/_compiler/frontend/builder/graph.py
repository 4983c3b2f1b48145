"""Emits the bindings of a Relax function."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from tunebook._compiler.frontend.builder import folding
from tunebook._compiler.frontend.builder.broadcasts import Broadcasts, Dominance
from tunebook._compiler.frontend.builder.kernels import Operands, compute
from tunebook._compiler.frontend.builder.sizes import (
    LARGEST,
    RefusalError,
    ShapeError,
    Size,
    Sizes,
    as_size,
    has_value,
    is_fixed,
    is_identical,
    is_plain,
    is_same,
    spell,
)
from tunebook._compiler.frontend.builder.tensor import WIDER, Array, Tensor
from tunebook._ir.statements import as_expr, scalar

_COMPARISONS = ("equal", "less", "less_equal", "greater", "greater_equal")
# LLVM leaves a float that does not fit undefined. By way of these types it wraps, as in PyTorch.
_WRAPPED_FROM = dict.fromkeys(("int8", "int16", "uint8", "uint16"), "int32") | {"uint32": "int64"}


def tensor_type(shape: Sequence[Size], dtype: str) -> Any:
    return relax.TensorType([as_expr(size) for size in shape], dtype)


def _in_bfloat16(value: Any) -> Any:
    """Round a float32 to its upper 16 bits, ties to even. TVM drops a cast there and back."""
    bits, shift = tirx.reinterpret("uint32", value), scalar(16, "uint32")
    upper = (bits + scalar(0x7FFF, "uint32") + (bits >> shift & scalar(1, "uint32"))) >> shift
    return tirx.Select(tirx.isnan(value), value, tirx.reinterpret("float32", upper << shift))


class Graph:
    """The Relax module that is being built. Every tensor in it has a shape, if a symbolic one."""

    def __init__(self, dominance: Dominance | None = None) -> None:
        self.builder = relax.BlockBuilder()
        self.sizes = Sizes()
        self.broadcasts = Broadcasts(self, dominance or set())
        #: The pairs of sizes that each call compares.
        self.compared: list[tuple[Size, Size]] = []
        #: What to call the variables that are bound next.
        self.label = "value"
        #: The tensors that the kernel being built has read.
        self.operands = Operands(None)
        #: Expressions that have been given a variable of their own, and that variable.
        self.named_sizes: list[tuple[Size, Size]] = []
        self.inputs: list[Tensor] = []
        #: How many entries each slice that ran past a constant's end asked for, and got.
        self.short_tables: list[tuple[int, int]] = []

    def constant(self, value: Any, dtype: str | None = None) -> Tensor:
        array = np.asarray(value, dtype)
        return Tensor(self, array.shape, WIDER.get(array.dtype.name, array.dtype.name), array)

    def known(self, elements: Any, dtype: str = "int64") -> Tensor:
        """Return a tensor of numbers and expressions. It is a constant if they are all numbers."""
        if not isinstance(elements, np.ndarray):
            boxed = np.empty(len(elements) if isinstance(elements, list) else (), object)
            for index in np.ndindex(boxed.shape):
                boxed[index] = elements[index[0]] if index else elements
            elements = boxed
        if elements.dtype == object and not any(isinstance(e, tvm.ir.Expr) for e in elements.flat):
            elements = elements.astype(dtype)
        return Tensor(self, elements.shape, dtype, elements)

    def wrap(self, var: Any) -> Tensor:
        """Return the tensor for a Relax variable. An empty one is a constant."""
        if not isinstance(var.ty.shape, relax.ShapeExpr):
            raise RefusalError("TVM cannot tell the shape of its result")
        shape, dtype = [as_size(size) for size in var.ty.shape.values], str(var.ty.dtype.dtype)
        if is_fixed(*shape) and 0 in shape:
            return self.known(np.empty(shape, dtype), dtype)
        return Tensor(self, shape, dtype, expr=var)

    def bind(self, expr: Any) -> Any:
        # TVM merges a variable with its alias, and keeps the alias's name.
        is_alias = isinstance(expr, tvm.ir.Var)
        return self.builder.emit(expr, str(expr.name) if is_alias else self.label)

    def emit(self, expr: Any) -> Tensor:
        return self.wrap(self.bind(expr))

    def materialize(self, elements: Array, dtype: str) -> Tensor:
        """Compute expressions of sizes into a tensor."""

        def element(*index: Any) -> Any:
            value = scalar(elements.flat[0], dtype)
            for place in list(np.ndindex(elements.shape))[1:]:
                is_there = tirx.all(*(i == n for i, n in zip(index, place, strict=True)))
                value = tirx.Select(is_there, scalar(elements[place], dtype), value)
            return value

        return compute(self, elements.shape, element, "sizes")

    def size(self, size: Size) -> Size:
        """Return a size that is fit for a shape: an involved expression gets a variable."""
        size = size if is_plain(size) and isinstance(size, tirx.Mul) else self.sizes.simplify(size)
        if is_plain(size):
            return size
        for expression, variable in self.named_sizes:
            if is_identical(expression, size):
                return variable
        low, high = self.sizes.bounds(size)
        variable = self.sizes.inner(max(low, 0), min(high, LARGEST), size)
        self._match([size], [variable])
        self.named_sizes.append((size, variable))
        return variable

    def _match(self, sizes: Sequence[Size], pattern: Sequence[Size]) -> None:
        """Give values to the pattern's new variables, and compare the rest when the model runs."""
        # If TVM can see the sizes, it substitutes them for the pattern's and drops the comparison.
        shape = relax.ShapeExpr([as_expr(size) for size in sizes])
        kind = relax.ShapeType(ndim=len(sizes))
        hidden = self.bind(relax.op.call_pure_packed("vm.builtin.copy", shape, ty_args=kind))
        self.builder.match_cast(hidden, relax.ShapeType([as_expr(size) for size in pattern]))

    def read_sizes(self, tensor: Tensor, high: int = LARGEST) -> list[Size]:
        """Return the elements of an integer tensor, none of them negative, as sizes."""
        if tensor.known is not None:
            elements = tensor.astype("int64").known
            assert elements is not None
            return list(elements.reshape(-1).tolist())
        if not is_fixed(count := self.sizes.product(tensor.shape)):
            raise RefusalError("the rank of its result would depend on the data")
        variables = [self.sizes.inner(0, high) for _ in range(count)]
        # A negative size would be taken for an enormous one when memory is allocated.
        flat = relax.op.reshape(tensor.astype("int64").apply("maximum", 0).expr, [count])
        shape = relax.op.call_pure_packed(
            "vm.builtin.tensor_to_shape", self.bind(flat), ty_args=relax.ShapeType(ndim=count)
        )
        self.builder.match_cast(self.bind(shape), relax.ShapeType(variables))
        return variables

    def read_integers(self, tensor: Tensor) -> list[Size]:
        """Return the elements of an integer tensor, which may be negative, as expressions."""
        if tensor.known is not None:
            return self.read_sizes(tensor)
        # TVM takes every variable of a shape to be at least zero.
        bounded = tensor.astype("int64").clip(-LARGEST, LARGEST)
        above, below = self.read_sizes(bounded), self.read_sizes(-bounded)
        return [plus - minus for plus, minus in zip(above, below, strict=True)]

    def require_shape(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        """Return the tensor with this shape. What cannot be told now is checked when it runs."""
        pairs = list(zip(tensor.shape, shape, strict=False))
        if tensor.rank != len(shape) or any(self._differ(own, size) for own, size in pairs):
            raise ShapeError(f"it needs a tensor of {spell(shape)}, not {spell(tensor.shape)}")
        if all(is_same(own, size) for own, size in pairs):
            return tensor
        doubtful = [a for a, (own, size) in enumerate(pairs) if not self.sizes.equal(own, size)]
        self._compare([pairs[axis] for axis in doubtful])
        for own, size in pairs:
            self.broadcasts.note_equal([own], [size])

        def element(*at: Any) -> Any:
            # The kernel may run before the comparison, so it must not count on it.
            inside = tirx.all(True, *(at[axis] < tensor.shape[axis] for axis in doubtful))
            return tirx.if_then_else(inside, tensor[at], scalar(0, tensor.dtype))

        return compute(self, shape, element, "same")

    def _compare(self, pairs: Sequence[tuple[Size, Size]]) -> None:
        """Have each call check that these sizes are equal."""
        if pairs:
            self._match(*zip(*pairs, strict=True))
            self.compared += pairs

    def _differ(self, a: Size, b: Size) -> bool:
        return self.sizes.proves(a < b) or self.sizes.proves(a > b)

    def common_size(self, sizes: Sequence[Size]) -> Size:
        """Choose among sizes that must be equal: a number if there is one, else the first."""
        return next((size for size in sizes if is_fixed(size)), sizes[0])

    def broadcast_shape(self, *shapes: Sequence[Size]) -> list[Size]:
        """Return the shape that operands broadcast to."""
        result = []
        for axis in range(-max(map(len, shapes)), 0):
            sizes = [s[axis] for s in shapes if len(s) >= -axis and not has_value(s[axis], 1)]
            result.append(self.broadcasts.result(sizes or [1]))
            if any(self._differ(n, result[-1]) and not self.sizes.may_be_one(n) for n in sizes):
                raise ShapeError(f"{' and '.join(map(spell, shapes))} do not broadcast")
        return result

    def conform(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        """Require that a tensor broadcasts to this shape. Only its fixed sizes of 1 remain."""
        pairs = list(zip(tensor.shape, shape[len(shape) - tensor.rank :], strict=True))
        wanted = [1 if has_value(own, 1) else size for own, size in pairs]
        stretched = [
            axis
            for axis, (own, size) in enumerate(pairs)
            if not is_fixed(own) and self.sizes.may_be_one(own) and not self.sizes.equal(own, size)
        ]
        if stretched:
            tensor = self._stretched(tensor, {axis: wanted[axis] for axis in stretched})
        return self.require_shape(tensor, wanted)

    def _stretched(self, tensor: Tensor, sizes: Mapping[int, Size]) -> Tensor:
        """Give some axes these sizes. In each call, an axis must have that size already, or 1."""
        own = tensor.shape
        self._compare(
            [(tirx.Select(own[a] == 1, as_expr(size), own[a]), size) for a, size in sizes.items()]
        )

        def load(at: tuple[Any, ...], axes: Sequence[int]) -> Any:
            """Choose among loads, and not among indices, so that the kernel can be fused."""
            if not axes:
                return tensor[at]
            axis, *others = axes
            # The kernel may run before the comparison, so it reads the first entry of any misfit.
            first = load((*at[:axis], 0, *at[axis + 1 :]), others)
            return tirx.if_then_else(own[axis] == sizes[axis], load(at, others), first)

        def element(*at: Any) -> Any:
            value = load(at, list(sizes))
            filled = [own[axis] > 0 for axis in sizes if not self.sizes.proves(own[axis] > 0)]
            return tirx.if_then_else(tirx.all(True, *filled), value, scalar(0, tensor.dtype))

        return compute(self, [sizes.get(axis, n) for axis, n in enumerate(own)], element, "stretch")

    def apply(self, name: str, *operands: Any) -> Tensor:
        """Apply an element-wise operator of Relax. Numbers take the type of the tensors."""
        values = operands[1:] if name == "where" else operands
        dtypes = {value.dtype for value in values if isinstance(value, Tensor)} or {"float32"}
        if len(dtypes) > 1:
            raise RefusalError(f"its operands differ in type: {' and '.join(sorted(dtypes))}")
        (dtype,) = dtypes
        tensors = [o if isinstance(o, Tensor) else self.known(o, dtype) for o in operands]
        shape = self.broadcast_shape(*(tensor.shape for tensor in tensors))
        known = [tensor.known for tensor in tensors if tensor.known is not None]
        if len(known) == len(tensors):
            result = folding.fold(self.sizes, name, known, [tensor.dtype for tensor in tensors])
            if result is not None:
                return self.known(result, "bool" if name in _COMPARISONS else dtype)
        return self.emit(
            operator.attrgetter(name)(relax.op)(*(self.conform(t, shape).expr for t in tensors))
        )

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """Convert a tensor. One of a narrow type is rounded to it, and then widened again."""
        if dtype == tensor.dtype:
            return tensor
        wide = WIDER.get(dtype, dtype)
        if tensor.is_constant:
            with np.errstate(all="ignore"):
                return self.known(tensor.array.astype(dtype), wide)
        if tensor.known is not None and wide == dtype:
            convert = functools.partial(folding.cast_expression, dtype=dtype)
            cast = folding.map_expressions(self.sizes, convert, [tensor.known], [tensor.dtype])
            # TVM knows no bounds of a float, but a size that was scaled is a size again.
            is_size = tensor.is_float and dtype in ("int32", "int64")
            if is_size or folding.fits(self.sizes, cast, dtype):
                return self.known(cast, dtype)
        if dtype == "bool":
            return ~tensor.equals(0)
        if tensor.is_float and dtype in _WRAPPED_FROM:
            tensor = self.cast(tensor, _WRAPPED_FROM[dtype])
        if dtype == "bfloat16":
            single = self.cast(tensor, wide)
            return compute(self, single.shape, lambda *at: _in_bfloat16(single[at]), "bfloat16")
        result = self.emit(relax.op.astype(tensor.expr, dtype))
        return result if wide == dtype else self.emit(relax.op.astype(result.expr, wide))
