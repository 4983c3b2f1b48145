"""Arithmetic, comparisons, activations and casts."""

import functools
import math
from typing import Any

import numpy as np
from tvm import relax, tirx, topi

from tunebook._compiler.frontend.builder import kernels
from tunebook._compiler.frontend.builder.sizes import RefusalError, is_fixed
from tunebook._compiler.frontend.builder.tensor import WIDER, Tensor
from tunebook._compiler.frontend.onnx.files import dtype_of
from tunebook._compiler.frontend.onnx.node import MICROSOFT, Node, choose, converts

#: Operators that are one of Relax's own.
_UNARY = {
    name: name.lower()
    for name in (
        *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Erf", "Exp"),
        *("IsNaN", "Log", "Sigmoid", "Sin", "Sqrt", "Tan", "Tanh"),
    )
} | {"BitwiseNot": "bitwise_not", "Neg": "negative", "Not": "logical_not", "Relu": "nn.relu"}
_BINARY = {
    "Add": "add",
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Or": "logical_or",
    "Sub": "subtract",
    "Xor": "logical_xor",
}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add", "Mean": "add"}
_LARGEST_MULTIPLIED_POWER = 8

converts("Where")(Tensor.where)


@converts(*_UNARY)
def unary(node: Node, x: Tensor) -> Tensor:
    return x.apply(_UNARY[node.operator])


@converts(*_BINARY)
def binary(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return a.apply(_BINARY[node.operator], b)


@converts(*_VARIADIC)
def variadic(node: Node, first: Tensor, *others: Tensor) -> Tensor:
    result = functools.reduce(lambda a, b: a.apply(_VARIADIC[node.operator], b), others, first)
    return result / (1 + len(others)) if node.operator == "Mean" else result


@converts("Ceil", "Floor", "Round")
def rounding(node: Node, x: Tensor) -> Tensor:
    return x.apply(node.operator.lower()) if x.is_float else x


@converts("Sign")
def sign(x: Tensor) -> Tensor:
    signs = x.apply("sign")
    return x.apply("isnan").where(x, signs) if x.is_float else signs


@converts("Identity")
def identity(x: Any) -> Any:
    return x


@converts("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


def _safe_divisor(b: Tensor) -> Tensor:
    """Return an integer divisor without -1, by which the lowest integer cannot be divided."""
    return b if b.dtype.startswith("uint") else b.equals(-1).where(1, b)


@converts("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if b.is_constant and not b.is_float and not b.array.all():
        raise RefusalError("it divides a whole number by zero")
    if a.is_float or (b.known is not None and not (b.is_constant and (b.array < 0).any())):
        return a / b
    quotient = a / _safe_divisor(b)
    return quotient if b.dtype.startswith("uint") else b.equals(-1).where(-quotient, quotient)


@converts("Mod")
def remainder(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not a.is_float:
        if b.is_constant and not b.array.all():
            raise RefusalError("it divides a whole number by zero")
        is_safe = b.known is not None and not (b.is_constant and (b.array <= 0).any())
        return a.apply("mod" if fmod else "floor_mod", b if is_safe else _safe_divisor(b))
    truncated = from_c_library("fmod", a, b)
    if fmod:
        return truncated
    is_opposite = ((truncated < 0) & (b > 0)) | ((truncated > 0) & (b < 0))
    return is_opposite.where(truncated + b, truncated)


@converts("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    is_single = exponent.is_constant and exponent.array.size == 1 and exponent.rank <= base.rank
    count = exponent.array.item() if is_single else 0
    # LLVM turns a float's square into a product by itself.
    if count in range(3 if base.is_float else 1, _LARGEST_MULTIPLIED_POWER + 1):
        return math.prod([base] * (int(count) - 1), start=base)
    if base.is_float:
        return base.apply("power", exponent.astype(base.dtype))
    return base.astype("float64").apply("power", exponent.astype("float64")).astype(base.dtype)


@converts("BitShift")
def shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    name = choose("direction", direction, {"LEFT": "left_shift", "RIGHT": "right_shift"})
    bits = np.iinfo(x.dtype).bits
    # A shift by the type's width or more is undefined in LLVM. It shifts every bit out.
    is_valid = (count >= 0) & (count < bits)
    beyond = x.apply(name, bits - 1).apply(name, 1)
    return is_valid.where(x.apply(name, is_valid.where(count, 0)), beyond)


@converts("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    negative = x.equals(-math.inf) & bool(detect_negative)
    return negative | (x.equals(math.inf) & bool(detect_positive))


# saturate and round_mode act only on the 8-bit float types, which are refused.
@converts("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(dtype_of(to))


@converts("CastLike")
def cast_like(x: Tensor, model: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(model.stored_dtype)


@converts("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if np.dtype(dtype).itemsize != np.dtype(x.dtype).itemsize or dtype.endswith("int4"):
        raise RefusalError("it would read the bits of a type that is computed in a wider one")
    source = x.astype("uint8") if x.dtype == "bool" else x
    stored = "uint8" if dtype == "bool" else dtype
    result = kernels.elementwise(lambda value: tirx.reinterpret(stored, value), "bit_cast", source)
    return result.astype(WIDER.get(dtype, dtype))


@converts("Clip")
def clip(node: Node, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    limits = (node.attribute("min"), node.attribute("max")) if node.opset < 11 else (low, high)
    for name, limit in zip(("maximum", "minimum"), limits, strict=True):
        x = x if limit is None else _limited(x, name, limit)
    return x


def _limited(x: Tensor, name: str, limit: Any) -> Tensor:
    """Apply ``maximum`` or ``minimum``, with the very kernel that stock TVM's importer makes.

    Stock's records of a model with ReLU6 then fit under --no-rewrite. With rewrites, the pass
    ``restore_clips`` makes an operator of it again.
    """
    is_scalar = isinstance(limit, Tensor) and limit.is_constant and limit.rank == 0
    is_common = x.is_float and x.known is None and x.rank > 0 and is_fixed(*x.shape)
    if not (is_scalar and is_common and limit.dtype == x.dtype):
        return x.apply(name, limit)
    return x.graph.emit(x.graph.builder.call_te(getattr(topi, name), x.expr, limit.expr))


@converts("Dropout")
def dropout(
    x: Tensor,
    _ratio: Tensor | None,
    training: Tensor | None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    if training is not None and not (training.is_constant and not training.array):
        raise RefusalError("it may be in training mode; export the model for inference")
    return x, x.graph.compute(x.shape, lambda *_: tirx.const(True, "bool"), "keep")


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    if not alpha:  # TVM's operator would drop the product, and with it a NaN
        return parametric_relu(x, x.graph.constant(0, x.dtype))
    return x.graph.emit(relax.op.nn.leakyrelu(x.expr, alpha))


@converts("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return (x < 0).where(x * slope, x)


@converts("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (x > alpha).where(x, 0)


@converts("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (x < 0).where((x.apply("exp") - 1) * alpha, x)


@converts("Selu")
def selu(x: Tensor, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@converts("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.apply("maximum", 0) + (((x / alpha).apply("exp") - 1) * alpha).apply("minimum", 0)


@converts("Gelu")
@converts("Gelu", domain=MICROSOFT)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return x.apply(choose("approximate", approximate, {"none": "nn.gelu", "tanh": "nn.gelu_tanh"}))


def _between(x: Tensor, low: float, high: float) -> Tensor:
    return x.graph.emit(relax.op.clip(x.expr, low, high))


@converts("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return _between(alpha * x + beta, 0, 1)


@converts("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * (_between(x + 3, 0, 6) * (1 / 6))


@converts("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * (x if alpha == 1 else x * alpha).apply("sigmoid")


@converts("Softplus")
def softplus(x: Tensor) -> Tensor:
    # Written so that the exponential cannot overflow.
    small = (-x.apply("abs")).apply("exp")
    total = 1 + small
    # The last term is what rounding took from the sum. Far below zero, it is the whole result.
    return x.apply("maximum", 0) + (total.apply("log") + (small - (total - 1)))


@converts("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (x.apply("abs") + 1)


@converts("Mish")
def mish(x: Tensor) -> Tensor:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), and is 1 in float64 beyond 20.
    grown = x.apply("minimum", 20).apply("exp")
    product = grown * (grown + 2)
    return x * (product / (product + 2))


@converts("Cosh", "Expm1", "Log1p", "Sinh")
def library_function(node: Node, x: Tensor) -> Tensor:
    return from_c_library(node.operator.lower(), x)


def from_c_library(function: str, x: Tensor, *others: Tensor) -> Tensor:
    symbol = function + "f" * (x.dtype == "float32")
    call = functools.partial(tirx.call_pure_extern, x.dtype, symbol)
    return kernels.elementwise(call, function, x, *others)
