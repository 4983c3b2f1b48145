"""Workload keys, and the distance between two."""

import json
import operator
from collections.abc import Sequence
from typing import Any

from tunebook import _core

__all__ = ["calc_workload_dis_factor", "decode_workload_key"]

_Pair = tuple[Any, Sequence[Any] | None]


def decode_workload_key(workload_key: str) -> tuple[Any, tuple[Any, ...] | None]:
    """Return a key's name and flattened arguments, or the key and None if it is no JSON list.

    >>> decode_workload_key('["matmul", [8, 4], "float32"]')
    ('matmul', (8, 4, 'float32'))
    """
    name, args = _core.decode_workload_key(workload_key)
    return json.loads(name), None if args is None else tuple(json.loads(args))


def calc_workload_dis_factor(target_workload_pair: _Pair, workload_pair: _Pair) -> float:
    """Return how many times larger the first decoded key is than the second.

    It is infinite unless each size of the second divides that of the first and all else is equal.

    >>> calc_workload_dis_factor(("matmul", (8, 12)), ("matmul", (4, 4)))
    6.0
    """
    return _core.distance_factor(_encode(*target_workload_pair), _encode(*workload_pair))


def _encode(name: Any, args: Sequence[Any] | None) -> str:
    # A sequence among the arguments is compared whole. Inside an object it escapes flattening.
    whole = ({"": arg} if isinstance(arg, list | tuple) else arg for arg in args or ())
    return json.dumps([name, *whole], default=operator.index)
