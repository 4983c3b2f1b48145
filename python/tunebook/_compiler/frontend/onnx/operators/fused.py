"""Microsoft's operators that stand for a few standard ones in a row."""

from collections.abc import Callable, Sequence

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import MICROSOFT, Node, choose, converts
from tunebook._compiler.frontend.onnx.operators import (
    convolution,
    elementwise,
    linear,
    normalization,
)

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "": lambda x, *_: x,
    "Clip": Tensor.clip,
    "HardSigmoid": lambda x, alpha, beta: elementwise.hard_sigmoid(x, alpha=alpha, beta=beta),
    "LeakyRelu": lambda x, alpha, *_: elementwise.leaky_relu(x, alpha=alpha),
    "Relu": lambda x, *_: x.apply("nn.relu"),
    "Sigmoid": lambda x, *_: x.apply("sigmoid"),
    "Tanh": lambda x, *_: x.apply("tanh"),
}


def _plus(x: Tensor, *others: Tensor | None) -> Tensor:
    return sum(filter(None, others), x)


@converts("BiasAdd", domain=MICROSOFT)
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return _plus(x, bias, skip)


@converts("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return elementwise.gelu(x + bias)


@converts("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Tensor, bias: Tensor | None) -> Tensor:
    return elementwise.gelu(_plus(x, bias), approximate="tanh")


@converts("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return elementwise.swish(x, alpha=alpha)


@converts("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = arrays.split(x + bias, -1, [x.shape[-1] // 2] * 2)
    return value * elementwise.gelu(gate)


@converts("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _plus(x, bias, skip)  # the bias first, so that it fuses with the matmul that made x
    return *normalization.layer_norm(total, scale, shift, epsilon=epsilon), total


@converts("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None, *, epsilon: float = 1e-12
) -> tuple[Tensor, None, Tensor, Tensor]:
    total = _plus(x, bias, skip)
    y, inverse = normalization.rms_norm(total, scale, epsilon=epsilon)
    return y, None, inverse, total


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    ids: Tensor,
    segments: Tensor | None,
    words: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None,
    positions: Tensor | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # only says whether the second output is used
) -> tuple[Tensor, Tensor, Tensor]:
    graph = ids.graph
    places = positions or arrays.arange(graph, ids.shape[1])
    total = arrays.take_rows(words, ids) + arrays.take_rows(position_table, places)
    if segments and segment_table:
        total = total + arrays.take_rows(segment_table, segments)
    if mask:
        lengths = arrays.reduce("sum", mask.equals(1).astype("int32"), [1], keep=False)
    else:
        lengths = arrays.full(graph, ids.shape[:1], 0, "int32")
    return normalization.layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total


@converts("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    axis = -1 if channels_last else 1
    first = arrays.move_axis(x, axis, 1)
    y = normalization.group_norm(first, scale, shift, num_groups=groups, epsilon=epsilon)
    return arrays.move_axis(elementwise.swish(y) if activation else y, 1, axis)


@converts("FusedConv", domain=MICROSOFT)
def fused_conv(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Tensor:
    y = _plus(convolution.conv(node, x, weights, bias, **node.settings(convolution.conv)), residual)
    return choose("activation", activation, _ACTIVATIONS)(y, *activation_params)


@converts("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    activation: str = "",
    activation_alpha: float = 0.01,
    activation_beta: float = 0.0,
) -> Tensor:
    y = linear.gemm(a, b, c, **node.settings(linear.gemm))
    return choose("activation", activation, _ACTIVATIONS)(y, activation_alpha, activation_beta)


@converts("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a = arrays.move_axis(a, 0, -2) if transBatchA else a
    b = arrays.move_axis(b, 0, -2) if transBatchB else b
    return linear.gemm(a, b, None, alpha=alpha, transA=transA, transB=transB)
