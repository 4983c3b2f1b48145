"""The table of decompositions, and the rules of types that they share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

aten = torch.ops.aten
_Function = TypeVar("_Function", bound=Callable[..., Any])

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def decomposes(*operators: Any) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        DECOMPOSITIONS.update(dict.fromkeys(operators, function))
        return function

    return register


def decomposes_each(*operators: Any) -> Callable[[_Function], _Function]:
    """As ``decomposes``, for a function whose first parameter is the operator."""

    def register(function: _Function) -> _Function:
        DECOMPOSITIONS.update({each: functools.partial(function, each) for each in operators})
        return function

    return register


def promoted(a: Any, b: Any, to_float: bool = False) -> tuple[Tensor, Tensor]:
    """Return two tensors or numbers as tensors of the type that PyTorch computes them in."""
    dtype = torch.result_type(a, b)
    if to_float and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    a, b = (x.to(dtype) if torch.is_tensor(x) else torch.full((), x, dtype=dtype) for x in (a, b))
    return a, b


def is_whole(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())
