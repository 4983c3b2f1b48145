"""The value that converters compute with, and the graph that emits its operations."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tvm
from tvm import relax, te, tirx

from tunebook._compiler.frontend.builder import folding
from tunebook._compiler.frontend.builder.broadcasts import Dominance
from tunebook._compiler.frontend.builder.emitter import Emitter, tensor_type
from tunebook._compiler.frontend.builder.sizes import (
    LARGEST,
    RefusalError,
    ShapeError,
    Size,
    as_size,
    has_value,
    is_fixed,
    is_same,
    spell,
)
from tunebook._ir.kernel_calls import ALONE, call_kernel
from tunebook._ir.statements import as_expr, scalar
from tunebook._kernels.formats.quantized import QuantizedWeights

Array = npt.NDArray[Any]

#: Narrow types are computed in a wider one, so a float16 sum is made in float32.
WIDER = {"float16": "float32", "bfloat16": "float32", "int4": "int8", "uint4": "uint8"}
_COMPARISONS = ("equal", "less", "less_equal", "greater", "greater_equal")
# In LLVM, an out-of-range cast of a float is undefined. Via these it wraps, as in PyTorch.
_WRAPPED_FROM = dict.fromkeys(("int8", "int16", "uint8", "uint16"), "int32") | {"uint32": "int64"}

_Binary = Callable[["Tensor", Any], "Tensor"]


def _binary(name: str) -> _Binary:
    return lambda x, other: x.graph.apply(name, x, other)


def _reflected(name: str) -> _Binary:
    return lambda x, other: x.graph.apply(name, other, x)


class Tensor:
    """A tensor of known rank and type, whose elements may be known too.

    ``known`` is None for data. For a constant it is the array. For a tensor that was computed from
    shapes, it is an array of objects: numbers, and expressions of the symbolic sizes. Operations on
    known tensors give known tensors and emit nothing, which is how shape arithmetic is followed.
    """

    def __init__(
        self,
        graph: "Graph",
        shape: Sequence[Size],
        dtype: str,
        known: Array | None = None,
        expr: Any = None,
    ) -> None:
        self.graph, self.shape, self.dtype, self.known = graph, list(shape), dtype, known
        self._expr = expr
        self._stored: Any = None
        #: For dequantised weights, the integers and scales that the graph stores in their place.
        self.quantized: QuantizedWeights | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_constant(self) -> bool:
        return self.known is not None and self.known.dtype != object

    @property
    def stored_dtype(self) -> str:
        """The type that the model gave a constant, which may be narrower than ``dtype``."""
        return self.known.dtype.name if self.known is not None and self.is_constant else self.dtype

    @property
    def array(self) -> Array:
        """The constant's elements, in the type that it is computed in."""
        if self.known is None or not self.is_constant:
            raise RefusalError("it needs a constant where the model has a computed value")
        return self.known.astype(self.dtype, copy=False)

    @property
    def expr(self) -> Any:
        """The tensor as a Relax expression. A known one enters the graph only when this is read."""
        if self.known is None:
            return self._expr
        if not self.is_constant:
            return self.graph.materialize(self.known, self.dtype).expr
        if self.quantized is not None:
            return self.graph.bind(self.quantized.call(self.graph.builder))
        if not self.known.size:
            # TVM cannot save an empty constant, so this is an empty view of a larger one.
            one = relax.const(np.zeros(1, self.dtype), self.dtype)
            return self.graph.bind(relax.op.memory.view(one, self.shape))
        if self._stored is None:
            is_half = self.known.dtype == np.float16 and self.known.ndim > 1
            elements = np.asarray(self.known if is_half else self.array, order="C")
            self._stored = relax.const(tvm.runtime.tensor(elements), str(elements.dtype))
        if str(self._stored.ty.dtype.dtype) == self.dtype:
            return self._stored
        # Weights in float16 are widened in the graph, so that importing needs half the memory.
        return self.graph.emit(relax.op.astype(self._stored, self.dtype)).expr

    def axis(self, axis: int) -> int:
        """Return an axis counted from the front."""
        if not -self.rank <= axis < self.rank:
            raise ShapeError(f"a tensor of rank {self.rank} has no axis {axis}")
        return axis % self.rank

    def fixed(self, axis: int, meaning: str) -> int:
        if not is_fixed(size := self.shape[axis]):
            raise RefusalError(f"{meaning} must be fixed, and is {size}")
        return int(size)

    def __getitem__(self, index: Any) -> Any:
        """Load one element, inside a kernel that is being written."""
        if self.known is not None and self.known.size == 1:
            return scalar((self.array if self.is_constant else self.known).flat[0], self.dtype)
        index = index if isinstance(index, tuple) else (index,)
        return self.graph.param(self)[tuple(map(as_expr, index))]

    def __iter__(self) -> Any:
        raise TypeError("a tensor cannot be iterated over")

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __and__, __or__ = _binary("logical_and"), _binary("logical_or")
    equals = _binary("equal")

    def __neg__(self) -> "Tensor":
        return self.graph.apply("negative", self)

    def __invert__(self) -> "Tensor":
        return self.graph.apply("logical_not", self)

    def apply(self, operation: str, *others: Any) -> "Tensor":
        """Apply one of Relax's element-wise operators, by its name."""
        return self.graph.apply(operation, self, *others)

    def clip(self, low: Any, high: Any) -> "Tensor":
        return self.apply("maximum", low).apply("minimum", high)

    def where(self, chosen: Any, otherwise: Any) -> "Tensor":
        return self.graph.apply("where", self, chosen, otherwise)

    def astype(self, dtype: str) -> "Tensor":
        """Convert to a type. For a narrow type, values are rounded to it and then widened again."""
        if dtype == self.dtype:
            return self
        graph, wide = self.graph, WIDER.get(dtype, dtype)
        if self.is_constant:
            with np.errstate(all="ignore"):
                return graph.known(self.array.astype(dtype), wide)
        if self.known is not None and wide == dtype:
            convert = functools.partial(folding.cast_expression, dtype=dtype)
            cast = folding.map_expressions(graph.sizes, convert, [self.known], [self.dtype])
            # TVM knows no bounds of a float, but a size that was scaled is a size again.
            is_size = self.is_float and dtype in ("int32", "int64")
            if is_size or folding.fits(graph.sizes, cast, dtype):
                return graph.known(cast, dtype)
        if dtype == "bool":
            return ~self.equals(0)
        if self.is_float and dtype in _WRAPPED_FROM:
            return self.astype(_WRAPPED_FROM[dtype]).astype(dtype)
        if dtype == "bfloat16":
            single = self.astype(wide)
            return graph.compute(single.shape, lambda *at: _in_bfloat16(single[at]), "bfloat16")
        result = graph.emit(relax.op.astype(self.expr, dtype))
        return result if wide == dtype else graph.emit(relax.op.astype(result.expr, wide))


class Graph(Emitter):
    """The Relax module that is being built. Every tensor in it has a shape, perhaps symbolic."""

    def __init__(self, dominance: Dominance) -> None:
        super().__init__(dominance)
        self.inputs: list[Tensor] = []
        #: For each slice that ran past a constant's end: the entries asked for, and those present.
        self.short_tables: list[tuple[int, int]] = []
        # While a kernel is being written: how to declare a parameter, and those declared so far.
        self._declare: Callable[..., Any] | None = None
        self._params: dict[Tensor, Any] = {}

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
        if elements.dtype == object and dtype == "int32":
            for element in elements.flat:
                self.require_between(element, -LARGEST - 1, LARGEST)
        return Tensor(self, elements.shape, dtype, elements)

    def wrap(self, var: Any) -> Tensor:
        """Return the tensor for a Relax variable. An empty one is a constant."""
        if not isinstance(var.ty.shape, relax.ShapeExpr):
            raise RefusalError("TVM cannot tell the shape of its result")
        shape, dtype = [as_size(size) for size in var.ty.shape.values], str(var.ty.dtype.dtype)
        if is_fixed(*shape) and 0 in shape:
            return self.known(np.empty(shape, dtype), dtype)
        return Tensor(self, shape, dtype, expr=var)

    def shaped(self, param: Any, shape: Sequence[Size]) -> Tensor:
        """Give a shape to an input that has none. Only a call that comes here checks it."""
        kind = tensor_type(shape, str(param.ty.dtype.dtype))
        tensor = self.wrap(self.builder.match_cast(param, kind, str(param.name)))
        for size in dict.fromkeys(size for size in shape if size in self.unset):
            self.unset = self.unset - {size}
            low, high = self.sizes.bounds(size)
            if (low, high) != (0, LARGEST):
                self._match([_clipped(size, low, high)], [size])
        return tensor

    def require_between(self, size: Size, low: int, high: int) -> None:
        if isinstance(size, tvm.ir.Expr) and str(size.ty.dtype) == "int64":
            least, most = self.sizes.bounds(size)
            if least < low or most > high:
                self._match([tirx.abs(size - _clipped(size, low, high))], [0])

    def emit(self, expr: Any) -> Tensor:
        return self.wrap(self.bind(expr))

    @contextlib.contextmanager
    def reading(self, declare: Callable[..., Any]) -> Iterator[dict[Tensor, Any]]:
        """Collect the tensors that a kernel loads from, each with its parameter."""
        self._declare, self._params = declare, {}
        try:
            yield self._params
        finally:
            self._declare, self._params = None, {}

    def param(self, tensor: Tensor) -> Any:
        assert self._declare is not None, "elements can be read only inside a kernel"
        if tensor not in self._params:
            shape = [as_expr(size) for size in tensor.shape]
            self._params[tensor] = self._declare(shape, tensor.dtype, f"in{len(self._params)}")
        return self._params[tensor]

    def call(self, func: Any, operands: Sequence[Tensor], name: str) -> list[Tensor]:
        """Call a kernel whose parameters are these operands and then its results."""
        sizes, count = self.sizes.variables_in(func), len(func.params) - len(operands)
        result = self.bind(call_kernel(self.builder, func, [t.expr for t in operands], sizes, name))
        if count == 1:
            return [self.wrap(result)]
        return [self.emit(relax.TupleGetItem(result, place)) for place in range(count)]

    def compute(
        self, shape: Sequence[Size], element: Callable[..., Any], name: str, **annotations: str
    ) -> Tensor:
        """Emit a kernel from the formula for one element. Inside it, ``tensor[i, j]`` is a load."""
        extents = [as_expr(self.size(size)) for size in shape]
        with self.reading(te.placeholder) as params:
            result = te.compute(extents, lambda *index: element(*index), name, attrs=annotations)
        func = te.create_prim_func([*params.values(), result], "int64")
        if not params and "int" in str(result.dtype):
            # Fusion would make these integers part of an index, where arithmetic does not wrap.
            func = func.with_attrs(ALONE)
        return self.call(func, list(params), name)[0]

    def materialize(self, elements: Array, dtype: str) -> Tensor:
        """Compute expressions of sizes into a tensor."""

        def element(*index: Any) -> Any:
            value = scalar(elements.flat[0], dtype)
            for place in list(np.ndindex(elements.shape))[1:]:
                is_there = tirx.all(*(i == n for i, n in zip(index, place, strict=True)))
                value = tirx.Select(is_there, scalar(elements[place], dtype), value)
            return value

        return self.compute(elements.shape, element, "sizes")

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
        """Return the tensor with this shape. Sizes not provably equal are checked in each call."""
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

        return self.compute(shape, element, "same")

    def conform(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        """Require that a tensor broadcasts to this shape. Stretch all but its fixed 1s."""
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
            # The kernel may run before the comparison, so a wrong size reads entry 0 only.
            first = load((*at[:axis], 0, *at[axis + 1 :]), others)
            return tirx.if_then_else(own[axis] == sizes[axis], load(at, others), first)

        def element(*at: Any) -> Any:
            value = load(at, list(sizes))
            filled = [own[axis] > 0 for axis in sizes if not self.sizes.proves(own[axis] > 0)]
            return tirx.if_then_else(tirx.all(True, *filled), value, scalar(0, tensor.dtype))

        return self.compute([sizes.get(axis, n) for axis, n in enumerate(own)], element, "stretch")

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


def _clipped(size: Size, low: int, high: int) -> Size:
    return tirx.max(tirx.min(size, as_expr(high)), as_expr(low))


def _in_bfloat16(value: Any) -> Any:
    """Round a float32 to its upper 16 bits, ties to even. TVM drops a cast there and back."""
    bits, shift = tirx.reinterpret("uint32", value), scalar(16, "uint32")
    upper = (bits + scalar(0x7FFF, "uint32") + (bits >> shift & scalar(1, "uint32"))) >> shift
    return tirx.Select(tirx.isnan(value), value, tirx.reinterpret("float32", upper << shift))
