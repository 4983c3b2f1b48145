"""The value that converters compute with."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import tvm
from tvm import relax

from tunebook._compiler.frontend.builder.sizes import RefusalError, ShapeError, Size, is_fixed
from tunebook._kernels.formats.quantized import QuantizedWeights

if TYPE_CHECKING:
    from tunebook._compiler.frontend.builder.graph import Graph

Array = npt.NDArray[Any]

#: Narrow types are computed in a wider one, so a float16 sum is made in float32.
WIDER = {"float16": "float32", "bfloat16": "float32", "int4": "int8", "uint4": "uint8"}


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
        #: The whole numbers behind constant weights, which the graph then holds in their place.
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
            # TVM cannot save an empty constant, so this is a view of none of a larger one.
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
        """Load one element, inside a kernel that ``kernels`` is building."""
        return self.graph.operands.load(self, index if isinstance(index, tuple) else (index,))

    def __iter__(self) -> Any:
        raise TypeError("a tensor cannot be iterated over")

    def __add__(self, other: Any) -> "Tensor":
        return self.graph.apply("add", self, other)

    def __radd__(self, other: Any) -> "Tensor":
        return self.graph.apply("add", other, self)

    def __sub__(self, other: Any) -> "Tensor":
        return self.graph.apply("subtract", self, other)

    def __rsub__(self, other: Any) -> "Tensor":
        return self.graph.apply("subtract", other, self)

    def __mul__(self, other: Any) -> "Tensor":
        return self.graph.apply("multiply", self, other)

    def __rmul__(self, other: Any) -> "Tensor":
        return self.graph.apply("multiply", other, self)

    def __truediv__(self, other: Any) -> "Tensor":
        return self.graph.apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> "Tensor":
        return self.graph.apply("divide", other, self)

    def __neg__(self) -> "Tensor":
        return self.graph.apply("negative", self)

    def __lt__(self, other: Any) -> "Tensor":
        return self.graph.apply("less", self, other)

    def __le__(self, other: Any) -> "Tensor":
        return self.graph.apply("less_equal", self, other)

    def __gt__(self, other: Any) -> "Tensor":
        return self.graph.apply("greater", self, other)

    def __ge__(self, other: Any) -> "Tensor":
        return self.graph.apply("greater_equal", self, other)

    def __and__(self, other: Any) -> "Tensor":
        return self.graph.apply("logical_and", self, other)

    def __or__(self, other: Any) -> "Tensor":
        return self.graph.apply("logical_or", self, other)

    def __invert__(self) -> "Tensor":
        return self.graph.apply("logical_not", self)

    def equals(self, other: Any) -> "Tensor":
        return self.graph.apply("equal", self, other)

    def apply(self, operation: str, *others: Any) -> "Tensor":
        """Apply one of Relax's element-wise operators, by its name."""
        return self.graph.apply(operation, self, *others)

    def clip(self, low: Any, high: Any) -> "Tensor":
        return self.apply("maximum", low).apply("minimum", high)

    def where(self, chosen: Any, otherwise: Any) -> "Tensor":
        return self.graph.apply("where", self, chosen, otherwise)

    def astype(self, dtype: str) -> "Tensor":
        return self.graph.cast(self, dtype)
