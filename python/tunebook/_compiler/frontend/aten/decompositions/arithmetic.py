"""Element-wise operators, and those that make a tensor from numbers."""

import math
from typing import Any

import torch
from torch import Tensor

from tunebook._compiler.frontend.aten.decompositions.table import (
    aten,
    decomposes,
    decomposes_each,
    is_whole,
    promoted,
)
from tunebook._errors import TunebookError


@decomposes(aten._assert_async.default)
def assertion(condition: Tensor) -> None:
    """Tracing drops an assertion that has no message."""
    aten._assert_async.msg(condition, "an assertion of the program failed")


@decomposes(aten.log_sigmoid.default)
def log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - (-x.abs()).exp().log1p()


@decomposes_each(aten.logaddexp.default, aten.logaddexp2.default)
def log_add_exp(operator: Any, a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    unit = math.log(2) if operator is aten.logaddexp2.default else 1.0
    gap = torch.where(a == b, 0, (a - b).abs())  # equal infinities have no difference
    return torch.where(a > b, a, b) + (gap * -unit).exp().log1p() / unit


@decomposes(aten.logcumsumexp.default)
def log_cumulative_sum_exp(x: Tensor, dim: int) -> Tensor:
    """Sum in a logarithmic number of passes, since no single shift keeps every prefix in range."""
    length, step = x.shape[dim] if x.ndim else 1, 1
    if not isinstance(length, int):
        raise TunebookError("logcumsumexp needs an axis of a fixed length")
    while step < length:
        later = torch.logaddexp(x.narrow(dim, step, length - step), x.narrow(dim, 0, length - step))
        x, step = torch.cat([x.narrow(dim, 0, step), later], dim), 2 * step
    return x.clone()


@decomposes_each(aten.fmax.default, aten.fmin.default)
def extreme_of_numbers(operator: Any, a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(a, b)
    return torch.where((a > b if operator is aten.fmax.default else a < b) | b.isnan(), a, b)


@decomposes(aten.neg.default)
def negative(x: Tensor) -> Any:
    return 0 - x if x.dtype == torch.uint8 else NotImplemented  # ONNX's takes only signed types


@decomposes(aten.sign.default)
def sign(x: Tensor) -> Tensor:
    """The sign of NaN is 0."""
    return x.clone() if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@decomposes(aten.signbit.default)
def sign_bit(x: Tensor) -> Tensor:
    return (x if is_whole(x) else torch.ones_like(x).copysign(x)) < 0


@decomposes(aten.angle.default)
def angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return torch.atan2(*reversed(torch.view_as_real(x).unbind(-1)))
    x, _ = promoted(x, 0, to_float=True)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@decomposes(aten.isinf.default)
def is_infinite(x: Tensor) -> Tensor:
    return torch.zeros_like(x, dtype=torch.bool) if is_whole(x) else x.abs() == math.inf


@decomposes(aten.isnan.default)
def is_nan(x: Tensor) -> Any:
    return torch.zeros_like(x, dtype=torch.bool) if is_whole(x) else NotImplemented


@decomposes(aten.round.decimals)
def round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Any, b: Any) -> Any:
    if not torch.result_type(a, b).is_floating_point:
        return NotImplemented
    a, b = promoted(a, b)
    rest = a.fmod(b)
    return torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@decomposes(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(a: Any, b: Any) -> Any:
    """As in Python, ``1 // 0.1`` is 9, although the quotient rounds to 10."""
    a, b = promoted(a, b)
    if a.is_floating_point():
        rest = a.fmod(b)
        quotient = ((a - rest) / b).round()
    else:
        rest, quotient = a.fmod(b), a.div(b, rounding_mode="trunc")
    floored = quotient - ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    return torch.where(b == 0, a / b, floored) if a.is_floating_point() else floored


@decomposes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(a: Any, b: Any, *, rounding_mode: str | None) -> Any:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return floor_divide(a, b)
    return (a / b).trunc() if torch.result_type(a, b).is_floating_point else NotImplemented


@decomposes(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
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
    exact = torch.pow(*(x.double() for x in promoted(base, exponent)))
    limit = min(torch.iinfo(dtype).max, 2**53)
    cause = "a power of whole numbers is too large to be exact"
    aten._assert_async.msg((exact.abs() <= limit).all(), cause)
    return exact.to(dtype)


@decomposes(aten.elu.default)
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if input_scale == 1:
        return NotImplemented
    return torch.where(x > 0, x, (x * input_scale).expm1() * alpha) * scale


@decomposes(aten.hamming_window.default)
def hamming_window(length: int, **options: Any) -> Tensor:
    """ONNX's has other coefficients."""
    return 0.08 + 0.92 * torch.hann_window(length, **options)


@decomposes(aten.arange.default, aten.arange.start, aten.arange.start_step)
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
