"""Operators that take and give quantised tensors, each with its scale and zero point."""

from collections.abc import Callable
from typing import Any

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import MICROSOFT, Node, converts
from tunebook._compiler.frontend.onnx.operators import elementwise, pooling, reductions
from tunebook._compiler.frontend.onnx.operators.convolution import with_bias
from tunebook._compiler.frontend.onnx.operators.linear import scaled, transposed
from tunebook._compiler.frontend.onnx.operators.quantization import (
    dequantize,
    dynamic_quantize,
    integer_conv,
    integer_matmul,
    per_column,
    per_row,
    rounded,
    spread,
)


@converts("QLinearConv")
def conv(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    weights: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None,
) -> Tensor:
    sums = integer_conv(node, x, weights, zero, weight_zero).astype("float32")
    sums = with_bias(sums, bias and bias.astype("float32"))
    factor = spread(scale * weight_scale / y_scale, sums, 1)
    return rounded(sums * factor, spread(y_zero, sums, 1), y_zero.dtype)


def _product_scale(a: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    return a.graph.apply("multiply", per_row(a_scale, a), per_column(b_scale))


@converts("QLinearMatMul")
def matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    sums = integer_matmul(a, b, a_zero, b_zero).astype("float32")
    factor = _product_scale(a, a_scale, b_scale) / per_row(y_scale, sums)
    return rounded(sums * factor, per_row(y_zero, sums), y_zero.dtype)


@converts("QGemm", domain=MICROSOFT)
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None,
    y_scale: Tensor | None,
    y_zero: Tensor | None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = integer_matmul(transposed(a, transA), transposed(b, transB), a_zero, b_zero)
    values = (sums + c if c else sums).astype("float32")
    factor = scaled(_product_scale(a, a_scale, b_scale), alpha)
    if y_scale is None or y_zero is None:
        return values * factor
    return rounded(values * (factor / y_scale), y_zero, y_zero.dtype)


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None,
    b_zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    sums = integer_matmul(a, b, a_zero, b_zero).astype("float32")
    y = sums * _product_scale(a, a_scale, b_scale)
    return y + bias if bias else y


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None, bias: Tensor | None
) -> Tensor:
    values, scale, zero = dynamic_quantize(a)
    return matmul_to_float(values, b, scale, b_scale, zero, b_zero, bias)


def _requantized(y: Tensor, scale: Tensor, zero: Tensor | None, dtype: str) -> Tensor:
    return rounded(y / spread(scale, y, 1), zero and spread(zero, y, 1), dtype)


@converts("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def binary(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None,
) -> Tensor:
    left, right = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)
    y = left + right if node.operator == "QLinearAdd" else left * right
    return _requantized(y, y_scale, y_zero, a.dtype)


def _pool(node: Node, x: Tensor) -> Tensor:
    axis = -1 if node.attribute("channels_last") else 1
    x = arrays.move_axis(x, axis, 1)
    if node.operator == "QLinearGlobalAveragePool":
        return arrays.move_axis(pooling.global_average_pool(x), 1, axis)
    settings = node.settings(pooling.average_pool)
    return arrays.move_axis(pooling.average_pool(node, x, **settings), 1, axis)


_UNARY: dict[str, Callable[[Node, Tensor], Tensor]] = {
    "QLinearAveragePool": _pool,
    "QLinearGlobalAveragePool": _pool,
    "QLinearLeakyRelu": lambda n, x: elementwise.leaky_relu(x, alpha=n.attribute("alpha", 0.01)),
    "QLinearSigmoid": lambda _, x: x.apply("sigmoid"),
    "QLinearSoftmax": lambda n, x: reductions.over_axis(
        arrays.softmax, x, n.attribute("axis", -1), n.attribute("opset", 13)
    ),
}


@converts(*_UNARY, domain=MICROSOFT)
def unary(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None,
) -> Tensor:
    y = _UNARY[node.operator](node, dequantize(x, scale, zero))
    return _requantized(y, y_scale, y_zero, x.dtype)


@converts("QLinearConcat", domain=MICROSOFT)
def concat(scale: Tensor, zero: Tensor, *triples: Any, axis: int) -> Tensor:
    values = (dequantize(*triples[start : start + 3]) for start in range(0, len(triples), 3))
    return arrays.concat([_requantized(x, scale, zero, zero.dtype) for x in values], axis)


@converts("QLinearWhere", domain=MICROSOFT)
def where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    y = condition.where(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return _requantized(y, scale, zero, zero.dtype)
