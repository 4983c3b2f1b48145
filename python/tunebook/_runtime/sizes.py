"""Dimensions that vary, and the sizes that are usual for those that have no upper bound."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tunebook._runtime.formulas import with_formulas
from tunebook._runtime.signature import Signature, Size

#: The upper bound of an *open* dimension, about which nothing is promised.
LARGEST = 2**31 - 1
Bounds = Mapping[str, tuple[int, int]]


class Role(NamedTuple):
    """What an open dimension seems to count. It guides tiling and checking, and is no limit."""

    #: Kernels are tiled as for this range.
    low: int
    high: int
    #: The size of made-up inputs for timing.
    typical: int


BATCH, SIDE, LENGTH = Role(1, 4, 1), Role(32, 768, 224), Role(1, 1024, 128)


def is_open(ends: tuple[int, int]) -> bool:
    return ends[1] >= LARGEST


def range_text(ends: tuple[int, int]) -> str:
    if is_open(ends):
        return f"{ends[0]} or more" if ends[0] else "any"
    return f"{ends[0]}..{ends[1]}"


def roles_of(shapes: Iterable[Sequence[Size] | None], bounds: Bounds) -> dict[str, Role]:
    """Guess each open dimension's role, from its name and its first place in these inputs."""
    roles: dict[str, Role] = {}
    for shape in filter(None, shapes):
        inner = sum(isinstance(size, str) for size in shape[1:])
        for axis, name in enumerate(shape):
            if not isinstance(name, str) or name not in bounds or not is_open(bounds[name]):
                continue
            if axis == 0 and (inner or len(shape) > 2 or re.search("batch", name, re.IGNORECASE)):
                roles.setdefault(name, BATCH)
            elif axis and len(shape) > 3 and (inner > 1 or shape[1] in (1, 3)):
                roles.setdefault(name, SIDE)
            else:
                roles.setdefault(name, LENGTH)
    return {name: roles.get(name, LENGTH) for name, ends in bounds.items() if is_open(ends)}


def usual_ranges(shapes: Iterable[Sequence[Size] | None], bounds: Bounds) -> Bounds:
    """Return the bounds, with its role's range in place of each open dimension's."""
    usual = dict(bounds)
    for name, role in roles_of(shapes, bounds).items():
        low = bounds[name][0]
        usual[name] = max(low, role.low), min(max(4 * low, role.high), LARGEST)
    return usual


def timing_sizes(signature: Signature) -> dict[str, int]:
    """Return the top of each range, and a typical size for each open dimension."""
    bounds = signature.bounds
    roles = roles_of((entry.shape for entry in signature.inputs), bounds)
    return with_formulas(
        {
            name: max(low, roles[name].typical) if name in roles else high
            for name, (low, high) in bounds.items()
        }
    )
