"""Views, copies and scatters."""

import functools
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


@decomposes(aten.copy.default)
def copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape).clone()


@decomposes(aten.cat.default)
def concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    rank = max(x.ndim for x in tensors)  # an empty vector may stand beside any rank
    if all(x.dtype == dtype and x.ndim == rank for x in tensors):
        return NotImplemented
    return torch.cat([x.to(dtype) for x in tensors if x.ndim == rank], dim)


@decomposes(aten.squeeze.dim)
def squeeze(x: Tensor, dim: int) -> Any:
    return aten.alias(x) if x.ndim and is_certain(x.shape[dim] != 1) else NotImplemented


@decomposes(aten.diagonal.default)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    matrices = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    places = torch.arange(torch.sym_min(*matrices.shape[-2:]), device=x.device)
    return matrices[..., places, places]


@decomposes(aten.as_strided.default)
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


@decomposes(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return x.scatter_add(dim, _spread(index, dim, source), source if alpha == 1 else source * alpha)


@decomposes(aten.index_copy.default)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x.scatter(dim, _spread(index, dim, source), source)


@decomposes(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """This one does take a negative index."""
    value = value.to(x.dtype) if torch.is_tensor(value) else x.new_full((), value)
    return aten.index_put(x, [*[None] * (dim % x.ndim), index], value)


def _spread(index: Tensor, dim: int, source: Tensor) -> Tensor:
    """Index as ``scatter`` does, which unlike ``index_put`` refuses a negative index."""
    shape = [-1 if axis == dim % source.ndim else 1 for axis in range(source.ndim)]
    return index.long().reshape(shape).expand(source.shape)


@decomposes(aten.one_hot.default)
def one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes == -1:
        raise TunebookError("its one_hot needs num_classes")
    is_valid = ((labels >= 0) & (labels < num_classes)).all()
    aten._assert_async.msg(is_valid, "a class of one_hot is out of range")
    return (labels[..., None] == torch.arange(num_classes, device=labels.device)).long()


@decomposes_each(aten.scatter.src, aten.scatter_add.default)
def scatter(operator: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    used = _covered(source, index)
    return NotImplemented if used is source else operator(x, dim, index, used)


def _covered(source: Tensor, index: Tensor) -> Tensor:
    """A source may be larger than its indices, and then only its start is read."""
    for axis, size in enumerate(index.shape):
        if not is_certain(source.shape[axis] == size):
            source = source.narrow(axis, 0, size)
    return source


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    used = _covered(source, index)
    if reduce == "mean":
        total, count = (
            start.scatter_reduce(dim, index, added, "sum", include_self=include_self)
            for start, added in ((x, used), (torch.ones_like(x), torch.ones_like(used)))
        )
        return total.div(count, rounding_mode="floor" if is_whole(x) else None)
    if reduce in ("amax", "amin") and not include_self:
        x = x.scatter(dim, index, used)  # any of a place's values will do as its start
    elif used is source:
        return NotImplemented
    return x.scatter_reduce(dim, index, used, reduce, include_self=include_self or "am" in reduce)


@decomposes(aten.repeat_interleave.self_int)
def repeat_interleave(x: Tensor, repeats: int, dim: int | None = None, **_: Any) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.ndim)
    spread = x.unsqueeze(dim + 1).expand(*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :])
    return spread.flatten(dim, dim + 1)
