"""Writes operators that the exporter mistranslates in terms of others.

A function takes the operator's arguments. It returns ``NotImplemented`` to keep the operator, for
the forms that are translated correctly.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_certain

from tunebook._errors import TunebookError

aten = torch.ops.aten
_Function = TypeVar("_Function", bound=Callable[..., Any])

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def _decomposes(*operators: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        DECOMPOSITIONS.update(dict.fromkeys(operators, function))
        return function

    return register


def _decomposes_each(*operators: Any) -> Callable[[_Function], _Function]:
    """As ``_decomposes``, for a function whose first parameter is the operator."""

    def register(function: _Function) -> _Function:
        DECOMPOSITIONS.update({each: functools.partial(function, each) for each in operators})
        return function

    return register


def _promoted(a: Any, b: Any, to_float: bool = False) -> tuple[Tensor, Tensor]:
    """Return two tensors or numbers as tensors of the type that PyTorch computes them in."""
    dtype = torch.result_type(a, b)
    if to_float and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    a, b = (x.to(dtype) if torch.is_tensor(x) else torch.full((), x, dtype=dtype) for x in (a, b))
    return a, b


def _is_whole(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


@_decomposes(aten._assert_async.default)
def assertion(condition: Tensor) -> None:
    """Tracing drops an assertion that has no message."""
    aten._assert_async.msg(condition, "an assertion of the program failed")


# Arithmetic


@_decomposes(aten.log_sigmoid.default)
def log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


@_decomposes_each(aten.logaddexp.default, aten.logaddexp2.default)
def log_add_exp(operator: Any, a: Tensor, b: Tensor) -> Tensor:
    a, b = _promoted(a, b)
    unit = math.log(2) if operator is aten.logaddexp2.default else 1.0
    gap = torch.where(a == b, 0, (a - b).abs())  # equal infinities have no difference
    return torch.where(a > b, a, b) + (gap * -unit).exp().log1p() / unit


@_decomposes(aten.logcumsumexp.default)
def log_cumulative_sum_exp(x: Tensor, dim: int) -> Tensor:
    """Sum in a logarithmic number of passes, since no single shift keeps every prefix in range."""
    length, step = x.shape[dim] if x.ndim else 1, 1
    if not isinstance(length, int):
        raise TunebookError("logcumsumexp needs an axis of a fixed length")
    while step < length:
        later = torch.logaddexp(x.narrow(dim, step, length - step), x.narrow(dim, 0, length - step))
        x, step = torch.cat([x.narrow(dim, 0, step), later], dim), 2 * step
    return x.clone()


@_decomposes_each(aten.fmax.default, aten.fmin.default)
def extreme_of_numbers(operator: Any, a: Tensor, b: Tensor) -> Tensor:
    a, b = _promoted(a, b)
    return torch.where((a > b if operator is aten.fmax.default else a < b) | b.isnan(), a, b)


@_decomposes(aten.neg.default)
def negative(x: Tensor) -> Any:
    return 0 - x if x.dtype == torch.uint8 else NotImplemented  # ONNX's takes only signed types


@_decomposes(aten.sign.default)
def sign(x: Tensor) -> Tensor:
    """The sign of NaN is 0."""
    return x.clone() if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@_decomposes(aten.signbit.default)
def sign_bit(x: Tensor) -> Tensor:
    return (x if _is_whole(x) else torch.ones_like(x).copysign(x)) < 0


@_decomposes(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return torch.atan2(*reversed(torch.view_as_real(x).unbind(-1)))
    x, _ = _promoted(x, 0, to_float=True)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@_decomposes(aten.isinf.default)
def is_infinite(x: Tensor) -> Tensor:
    return torch.zeros_like(x, dtype=torch.bool) if _is_whole(x) else x.abs() == math.inf


@_decomposes(aten.isnan.default)
def is_nan(x: Tensor) -> Any:
    return torch.zeros_like(x, dtype=torch.bool) if _is_whole(x) else NotImplemented


@_decomposes(aten.round.decimals)
def round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@_decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Any, b: Any) -> Any:
    if not torch.result_type(a, b).is_floating_point:
        return NotImplemented
    a, b = _promoted(a, b)
    rest = a.fmod(b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@_decomposes(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(a: Any, b: Any) -> Any:
    """As in Python, ``1 // 0.1`` is 9, although the quotient rounds to 10."""
    a, b = _promoted(a, b)
    if a.is_floating_point():
        rest = a.fmod(b)
        quotient = ((a - rest) / b).round()
    else:
        rest, quotient = a.fmod(b), a.div(b, rounding_mode="trunc")
    floored = quotient - ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    return torch.where(b == 0, a / b, floored) if a.is_floating_point() else floored


@_decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return (a / b).trunc() if torch.result_type(a, b).is_floating_point else NotImplemented


@_decomposes(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: Any, exponent: Any) -> Any:
    dtype = torch.result_type(base, exponent)
    if dtype.is_floating_point and isinstance(exponent, float) and abs(exponent) == 0.5:
        root = base.to(dtype).sqrt()  # which differs from the power at minus infinity
        return root if exponent > 0 else root.reciprocal()
    if dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    if isinstance(exponent, int):  # by squaring, which wraps as PyTorch does
        result = torch.ones_like(base, dtype=dtype)
        for bit in f"{exponent:b}":
            result = result * result * base if bit == "1" else result * result
        return result
    exact = torch.pow(*(x.double() for x in _promoted(base, exponent)))
    limit = min(torch.iinfo(dtype).max, 2**53)
    cause = "a power of whole numbers is too large to be exact"
    aten._assert_async.msg((exact.abs() <= limit).all(), cause)
    return exact.to(dtype)


@_decomposes(aten.elu.default)
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if input_scale == 1:
        return NotImplemented
    return torch.where(x > 0, x, (x * input_scale).expm1() * alpha) * scale


@_decomposes(aten.hamming_window.default)
def hamming_window(length: int, **options: Any) -> Tensor:
    """ONNX's has other coefficients."""
    return 0.08 + 0.92 * torch.hann_window(length, **options)


# Products and reductions


@_decomposes(aten.addmm.default)
def add_matmul(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    """A bias whose factor is 0 is not read, so it may hold NaN."""
    return a @ b * alpha if beta == 0 else NotImplemented


@_decomposes(aten.addbmm.default)
def add_matmuls(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    total = (a @ b).sum(0, dtype=a.dtype) * alpha
    return total if beta == 0 else total + bias * beta


@_decomposes(aten.scaled_dot_product_attention.default)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A query that may see no key gives zeros, and any other NaN stays."""
    if dropout_p:
        raise TunebookError("its attention has dropout. Call eval() before exporting")
    if enable_gqa:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
        scores = torch.where(rows[:, None] >= columns, scores, -math.inf)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    if attn_mask.dtype == torch.bool:
        is_seen, bias = attn_mask, torch.where(attn_mask, scores.new_zeros(()), -math.inf)
    else:
        is_seen, bias = attn_mask != -math.inf, attn_mask.to(scores.dtype)
    return torch.where(is_seen.any(-1, keepdim=True), (scores + bias).softmax(-1) @ value, 0)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    *batch, own, length, size = x.shape
    spread = x.unsqueeze(-3).expand(*batch, own, heads // own, length, size)
    return spread.reshape(*batch, heads, length, size)


@_decomposes(aten.any.default, aten.any.dim, aten.any.dims)
def any_true(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """Count, because the maximum of no values would be true."""
    found = x != 0 if dim in ([], ()) else x.bool().sum(dim, keepdim) > 0
    return found.to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@_decomposes(aten.all.default, aten.all.dim, aten.all.dims)
def all_true(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    found = ~any_true(~x.bool(), dim, keepdim)
    return found.to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@_decomposes_each(
    *(aten.sum.default, aten.sum.dim_IntList, aten.prod.default, aten.prod.dim_int),
    *(aten.mean.default, aten.mean.dim),
)
def cast_first(operator: Any, x: Tensor, *arguments: Any, dtype: Any = None) -> Any:
    dtype = dtype or (torch.int64 if _is_whole(x) else x.dtype)
    return NotImplemented if dtype == x.dtype else operator(x.to(dtype), *arguments, dtype=dtype)


@_decomposes(aten.cumsum.default)
def cumulative_sum(x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    """PyTorch keeps a running sum of floats in float64."""
    dtype = dtype or (torch.int64 if _is_whole(x) else x.dtype)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    if x.dtype == dtype == wide:
        return NotImplemented
    return x.to(dtype).to(wide).cumsum(dim).to(dtype)


@_decomposes(aten.linalg_vector_norm.default)
def norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **more: Any) -> Any:
    if dim is not None or not keepdim:
        return NotImplemented
    return aten.linalg_vector_norm(x, ord, **more).reshape([1] * x.ndim)


@_decomposes(aten.sort.stable)
def stable_sort(x: Tensor, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's sort is always stable."""
    return aten.sort.default(x, dim, descending)


@_decomposes_each(aten.avg_pool2d.default, aten.avg_pool3d.default)
def average_pool(operator: Any, x: Tensor, kernel: Sequence[int], *settings: Any) -> Any:
    if len(settings) < 5 or (divisor := settings[4]) is None:
        return NotImplemented
    if settings[2]:
        raise TunebookError("it pools with both divisor_override and ceil_mode")
    count = math.prod(kernel) ** ((2 if operator is aten.avg_pool2d.default else 3) // len(kernel))
    return operator(x, kernel, *settings[:2]) * (count / divisor)


@_decomposes_each(
    *(getattr(aten, f"upsample_nearest{rank}d").vec for rank in (1, 2, 3)),
    *(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec),
    *(aten.upsample_bicubic2d.vec, aten._upsample_bilinear2d_aa.vec),
    aten._upsample_bicubic2d_aa.vec,
)
def resize(operator: Any, x: Tensor, sizes: Any, *settings: Any) -> Any:
    """ONNX's Resize finds the same points only where the sizes are in exact proportion."""
    old, scales, name = x.shape[2:], settings[-1], operator.name()
    if "nearest" in name and sizes:
        is_exact = all(is_certain(new % size == 0) for new, size in zip(sizes, old, strict=True))
    else:
        is_exact = bool(sizes) or all(map(_scales_exactly, old, scales))
    if _is_whole(x) and "nearest" not in name:
        raise TunebookError(f"it interpolates {x.dtype}, which PyTorch rounds in its own way")
    needs_sizes = "_aa" in name or "linear1d" in name  # or the exporter has no translation
    if is_exact and not needs_sizes:
        return NotImplemented
    if sizes is None:
        sizes = [torch.sym_int(size * scale) for size, scale in zip(old, scales, strict=True)]
    if is_exact:
        return operator.overloadpacket.default(x, sizes, *settings[:-1])
    if "_aa" in name:
        raise TunebookError("it antialiases with a scale that gives no whole size. Give a size")
    for new, size, scale in zip(sizes, old, scales or (), strict=False):
        # Some of PyTorch's kernels then ignore the scale, and some do not.
        for factor in () if _scales_exactly(size, scale) else (1, 2)[: 1 + ("nearest" in name)]:
            cause = "interpolate's scale_factor is ambiguous at this size. Give it a size"
            aten._assert_scalar(new != factor * size, cause)
    by_indexing = torch._decomp.decomposition_table[operator.overloadpacket.default]
    return by_indexing(x, sizes, *settings[:-1], *scales or ())


def _scales_exactly(size: Any, scale: Any) -> bool:
    if not isinstance(scale, float):
        return False
    # With a large denominator, the scale would be rounded in float32.
    _, denominator = scale.as_integer_ratio()
    return denominator <= 64 and is_certain(size % denominator == 0)


# Indexing and layout


@_decomposes(aten.copy.default)
def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape).clone()


@_decomposes(aten.cat.default)
def concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    rank = max(x.ndim for x in tensors)  # an empty vector may stand beside any rank
    if all(x.dtype == dtype and x.ndim == rank for x in tensors):
        return NotImplemented
    return torch.cat([x.to(dtype) for x in tensors if x.ndim == rank], dim)


@_decomposes(aten.squeeze.dim)
def squeeze(x: Tensor, dim: int) -> Any:
    return aten.alias(x) if x.ndim and is_certain(x.shape[dim] != 1) else NotImplemented


@_decomposes(aten.diagonal.default)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    matrices = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    places = torch.arange(torch.sym_min(*matrices.shape[-2:]), device=x.device)
    return matrices[..., places, places]


@_decomposes(aten.as_strided.default)
def strided(x: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: Any = None) -> Tensor:
    """Only PyTorch's own decompositions get here, and they go by the strides that were traced."""
    moving = [axis for axis, size in enumerate(sizes) if not is_certain(size == 1)]
    is_same = len(sizes) == x.ndim and all(map(is_certain, map(_equal, sizes, x.shape)))
    start = 0 if offset is None else offset - x.storage_offset()
    if is_same and start == 0 and all(is_certain(strides[a] == x.stride(a)) for a in moving):
        return aten.alias(x)
    in_memory = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    if not in_memory.is_contiguous():
        raise TunebookError("it reads the memory behind a view that has gaps")
    places = torch.full((), start, dtype=torch.int64, device=x.device)
    for size, stride in zip(sizes, strides, strict=True):
        places = places[..., None] + torch.arange(size, device=x.device) * stride
    return in_memory.flatten().index_select(0, places.flatten()).reshape(sizes)


def _equal(a: Any, b: Any) -> Any:
    return a == b


@_decomposes(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return x.scatter_add(dim, _spread(index, dim, source), source if alpha == 1 else source * alpha)


@_decomposes(aten.index_copy.default)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter(dim, _spread(index, dim, source), source)


@_decomposes(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """This one does take a negative index."""
    value = value.to(x.dtype) if torch.is_tensor(value) else x.new_full((), value)
    return aten.index_put(x, [*[None] * (dim % x.ndim), index], value)


def _spread(index: Tensor, dim: int, source: Tensor) -> Tensor:
    """Index as ``scatter`` does, which unlike ``index_put`` refuses a negative index."""
    shape = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    return index.long().reshape(shape).expand(source.shape)


@_decomposes(aten.one_hot.default)
def one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes == -1:
        raise TunebookError("its one_hot needs num_classes")
    is_valid = ((labels >= 0) & (labels < num_classes)).all()
    aten._assert_async.msg(is_valid, "a class of one_hot is out of range")
    return (labels[..., None] == torch.arange(num_classes, device=labels.device)).long()


@_decomposes_each(aten.scatter.src, aten.scatter_add.default)
def scatter(operator: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    used = _covered(source, index)
    return NotImplemented if used is source else operator(x, dim, index, used)


def _covered(source: Tensor, index: Tensor) -> Tensor:
    """A source may be larger than its indices, and then only its start is read."""
    for axis, size in enumerate(index.shape):
        if not is_certain(source.shape[axis] == size):
            source = source.narrow(axis, 0, size)
    return source


@_decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    used = _covered(source, index)
    if reduce == "mean":
        total, count = (
            start.scatter_reduce(dim, index, added, "sum", include_self=include_self)
            for start, added in ((x, used), (torch.ones_like(x), torch.ones_like(used)))
        )
        return total.div(count, rounding_mode="floor" if _is_whole(x) else None)
    if reduce in ("amax", "amin") and not include_self:
        x = x.scatter(dim, index, used)  # any of a place's values will do as its start
    elif used is source:
        return NotImplemented
    return x.scatter_reduce(dim, index, used, reduce, include_self=include_self or "am" in reduce)


@_decomposes(aten.repeat_interleave.self_int)
def repeat_interleave(x: Tensor, repeats: int, dim: int | None = None, **_: Any) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.ndim)
    spread = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :])
    return spread.flatten(dim, dim + 1)


@_decomposes(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(*numbers: Any, dtype: Any = None, **options: Any) -> Any:
    """PyTorch counts the steps between floats in float64."""
    if not any(isinstance(number, float) for number in numbers) or not all(
        isinstance(number, int | float) for number in numbers
    ):
        return NotImplemented
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        return NotImplemented
    start, end, step = (*[0] * (len(numbers) == 1), *numbers, 1)[:3]
    steps = torch.arange(math.ceil((end - start) / step), dtype=torch.float64, **options)
    return (steps * step + start).to(dtype)
