"""Matmuls, attention, pooling and interpolation."""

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
from tunebook._errors import TunebookError


@decomposes(aten.addmm.default)
def add_matmul(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    """A bias whose factor is 0 is not read, so it may hold NaN."""
    return a @ b * alpha if beta == 0 else NotImplemented


@decomposes(aten.addbmm.default)
def add_matmuls(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    total = (a @ b).sum(0, dtype=a.dtype) * alpha
    return total if beta == 0 else total + bias * beta


@decomposes(aten.scaled_dot_product_attention.default)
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


@decomposes_each(aten.avg_pool2d.default, aten.avg_pool3d.default)
def average_pool(operator: Any, x: Tensor, kernel: Sequence[int], *settings: Any) -> Any:
    if len(settings) < 5 or (divisor := settings[4]) is None:
        return NotImplemented
    if settings[2]:
        raise TunebookError("it pools with both divisor_override and ceil_mode")
    count = math.prod(kernel) ** ((2 if operator is aten.avg_pool2d.default else 3) // len(kernel))
    return operator(x, kernel, *settings[:2]) * (count / divisor)


@decomposes_each(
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
    if is_whole(x) and "nearest" not in name:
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
