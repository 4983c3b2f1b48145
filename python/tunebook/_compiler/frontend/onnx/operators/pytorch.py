"""What a PyTorch program needs and ONNX has no operator for. Only ``aten`` writes these nodes."""

from tunebook._compiler.frontend.builder.checks import require
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import OURS, converts, one_of
from tunebook._compiler.frontend.onnx.operators import elementwise

#: The functions of the C library that a node may name, with their counts of operands.
_FUNCTIONS = dict.fromkeys(("atanh", "erfc", "expm1", "log10", "log1p", "log2"), 1)
_FUNCTIONS |= dict.fromkeys(("atan2", "copysign", "hypot"), 2)

converts("BitShift", domain=OURS)(elementwise.shift)  # of signed integers too


@converts("Assert", domain=OURS)
def assertion(condition: Tensor, *, message: str) -> Tensor:
    require(condition, message)
    return condition


@converts("After", domain=OURS)
def after(x: Tensor, *_assertions: Tensor) -> Tensor:
    return x


@converts("FloorDiv", domain=OURS)
def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return a.apply("floor_divide", b)


@converts("MathFunction", domain=OURS)
def math_function(*operands: Tensor, function: str) -> Tensor:
    one_of("function", function, *(n for n, count in _FUNCTIONS.items() if count == len(operands)))
    return elementwise.from_c_library(function, *operands)
