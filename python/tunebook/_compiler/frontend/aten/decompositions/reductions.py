"""Reductions, running sums and sorts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_certain

from tunebook._compiler.frontend.aten.decompositions.table import (
    aten,
    decomposes,
    decomposes_each,
    is_whole,
)


@decomposes(aten.any.default, aten.any.dim, aten.any.dims)
def any_true(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """Count, because the maximum of no values would be true."""
    found = x != 0 if dim in ([], ()) else x.bool().sum(dim, keepdim) > 0
    return found.to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@decomposes(aten.all.default, aten.all.dim, aten.all.dims)
def all_true(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    found = ~any_true(~x.bool(), dim, keepdim)
    return found.to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


@decomposes_each(aten.sum.default, aten.sum.dim_IntList, aten.prod.default, aten.prod.dim_int)
def cast_first(operator: Any, x: Tensor, *arguments: Any, dtype: Any = None) -> Any:
    dtype = dtype or (torch.int64 if is_whole(x) else x.dtype)
    return NotImplemented if dtype == x.dtype else operator(x.to(dtype), *arguments, dtype=dtype)


def _count(x: Tensor, dim: int | Sequence[int] | None) -> Any:
    """Return how many values a reduction over these axes takes for each result."""
    axes = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return math.prod(x.shape[axis] for axis in axes if x.ndim)


@decomposes_each(aten.mean.default, aten.mean.dim)
def mean(operator: Any, x: Tensor, *arguments: Any, dtype: Any = None) -> Any:
    """The mean of no values is NaN, and in ONNX it is 0."""
    if is_certain((count := _count(x, arguments[0] if arguments else None)) > 0):
        return cast_first(operator, x, *arguments, dtype=dtype)
    return x.sum(*arguments, dtype=dtype) / count


@decomposes(torch.ops.prims.var.default)
def variance(x: Tensor, dims: Sequence[int], correction: float = 1, **_: Any) -> Any:
    if is_certain((count := _count(x, dims)) > math.ceil(correction)):
        return NotImplemented
    squares = (x - x.mean(dims, keepdim=True)).square().sum(dims)
    return squares / (x.new_full((), count) - correction).clamp(min=0)


@decomposes(aten.max.default, aten.max.dim, aten.amax.default, aten.argmax.default)
@decomposes(aten.min.default, aten.min.dim, aten.amin.default, aten.argmin.default)
def extreme(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Any:
    """PyTorch raises if there are no values, and ONNX gives an infinity."""
    if not is_certain(has_values := _count(x, dim) > 0):
        aten._assert_scalar(has_values, "there is no largest or smallest of no values")
    return NotImplemented


@decomposes(aten.cumsum.default)
def cumulative_sum(x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    """PyTorch keeps a running sum of floats in float64."""
    dtype = dtype or (torch.int64 if is_whole(x) else x.dtype)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    if x.dtype == dtype == wide:
        return NotImplemented
    return x.to(dtype).to(wide).cumsum(dim).to(dtype)


@decomposes(aten.linalg_vector_norm.default)
def norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **more: Any) -> Any:
    if dim is not None or not keepdim:
        return NotImplemented
    return aten.linalg_vector_norm(x, ord, **more).reshape([1] * x.ndim)


@decomposes(aten.sort.stable)
def stable_sort(x: Tensor, *, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's sort is always stable."""
    return aten.sort.default(x, dim, descending)
