"""The normalisations."""

from collections.abc import Sequence

from tvm import relax

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.sizes import is_same
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import converts, one_of
from tunebook._compiler.frontend.onnx.operators.reductions import norm


def _per_channel(x: Tensor, values: Tensor) -> Tensor:
    return arrays.along(values, 1, x.rank)


@converts("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # for training alone
) -> Tensor:
    scale, bias, mean, variance = (t.astype(x.dtype) for t in (scale, bias, mean, variance))
    centred = x - _per_channel(x, mean)
    deviation = (_per_channel(x, variance) + epsilon).apply("sqrt")
    return centred / deviation * _per_channel(x, scale) + _per_channel(x, bias)


def _standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tensor with mean 0 and variance 1 over some axes, its mean and 1 / deviation."""
    mean = arrays.reduce("mean", x, axes)
    centred = x - mean
    inverse = 1 / (arrays.reduce("mean", centred * centred, axes) + epsilon).apply("sqrt")
    return centred * inverse, mean, inverse


@converts("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,  # statistics are taken in float32 or better
) -> tuple[Tensor, Tensor, Tensor]:
    axes = range(x.axis(axis), x.rank)
    normal, mean, inverse = _standardized(x, axes, epsilon)
    y = normal * scale + bias if bias else normal * scale
    if len(axes) == 1 and scale.rank == 1 and is_same(scale.shape[0], x.shape[-1]):
        # The common form is an operator of Relax, which becomes one kernel.
        shift = arrays.broadcast_to(bias or x.graph.constant(0, x.dtype), scale.shape)
        if shift.rank == 1:
            y = x.graph.emit(relax.op.nn.layer_norm(x.expr, scale.expr, shift.expr, -1, epsilon))
    return y, mean.astype("float32"), inverse.astype("float32")


@converts("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    squares = arrays.reduce("mean", x * x, range(x.axis(axis), x.rank))
    inverse = 1 / (squares + epsilon).apply("sqrt")
    return (x * inverse).astype(scale.dtype) * scale, inverse.astype("float32")


@converts("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    normal, _, _ = _standardized(x, range(2, x.rank), epsilon)
    return normal * _per_channel(x, scale) + _per_channel(x, bias)


@converts("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    grouped = arrays.reshape(
        x, [x.shape[0], num_groups, x.graph.sizes.quotient(x.shape[1:], [num_groups])]
    )
    if not is_same(scale.shape[0], x.shape[1]):  # before opset 21, one for each group
        return arrays.reshape(instance_norm(grouped, scale, bias, epsilon=epsilon), x.shape)
    normal = arrays.reshape(_standardized(grouped, [2], epsilon)[0], x.shape)
    return normal * _per_channel(x, scale) + _per_channel(x, bias)


@converts("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    size = norm(one_of("p", p, 1, 2), x, [axis])
    return size.equals(0).where(0, x / size)


@converts("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = arrays.pad(x * x, [((size - 1) // 2, size // 2), *[(0, 0)] * (x.rank - 2)])
    windows = [arrays.strided(squares, 1, start, x.shape[1]) for start in range(size)]
    return x / (sum(windows[1:], windows[0]) * (alpha / size) + bias).apply("power", beta)
