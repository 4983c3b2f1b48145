"""A chain of stencils as plain data, and which part of each stage a part of the result needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from tunebook._ir.analysis import constant, find
from tunebook._ir.statements import Expr, substituted
from tunebook._kernels.fused.definitions import (
    SHORT,
    Definition,
    analyzer_for,
    bounds,
    stored_together,
    variables_in,
)

#: Where a stage is computed: in its consumers' formulas, a line ahead of them in a ring of lines,
#: for a whole tile ahead of them, or all of it beforehand.
INLINE, LINE, TILE, WHOLE = range(4)


class Reach(NamedTuple):
    """Index ``i`` needs the indices from ``scale * i + low`` to ``scale * i + high``."""

    scale: int
    low: int
    high: int

    def then(self, load: "Reach") -> "Reach":
        """Return what is needed of a producer, which these indices load with that reach."""
        scale = load.scale
        return Reach(scale * self.scale, scale * self.low + load.low, scale * self.high + load.high)

    def size(self, count: int) -> int:
        return self.scale * (count - 1) + self.high - self.low + 1


#: A reach for each long dimension, or None if the indices are no shifts of those dimensions.
Footprint = tuple[Reach, ...] | None


class Edge(NamedTuple):
    """All the loads that a stage makes of one tensor."""

    #: The number of the stage that makes the tensor, or None for an input.
    producer: int | None
    footprint: Footprint
    #: The elements that one result reads.
    taps: int
    #: The long dimensions, counted from the last, along which neighbouring results share elements.
    halos: frozenset[int]


@dataclass(frozen=True)
class Link:
    """One stage."""

    shape: tuple[int, ...]
    is_output: bool
    #: Whether it only adds and multiplies.
    is_cheap: bool
    edges: tuple[Edge, ...]

    @property
    def extents(self) -> list[int]:
        return [self.shape[dim] for dim in long_dimensions(self.shape)]


@dataclass
class Member:
    """A stage, as one group's jobs compute it."""

    place: int
    footprint: Footprint
    #: Along the axis of the lines, the ``low`` of the oldest line that one step still reads.
    oldest: int = 0


@dataclass
class Group:
    """Stages that go to memory together, and the stages that their jobs compute for them."""

    stored: list[int]
    #: The long dimension along which lines advance, if there is more than one.
    sliding: int | None
    members: dict[int, Member] = field(default_factory=dict)


def long_dimensions(shape: Sequence[int]) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size > SHORT or dim == len(shape) - 1]


def halos_of(chain: Sequence[Link]) -> set[int]:
    return {dim for link in chain for edge in link.edges for dim in edge.halos}


def chain_of(definitions: Sequence[Definition]) -> list[Link]:
    makers = {buffer: n for n, own in enumerate(definitions) for buffer in own.buffers}
    chain = []
    for own in definitions:
        by_source: dict[Any, list[Expr]] = {}
        for load in own.loads:
            by_source.setdefault(load.source, []).append(load)
        edges = tuple(_edge(own, makers.get(source), xs) for source, xs in by_source.items())
        is_cheap = not find(own.updates, (tvm.ir.Call, tirx.Div, tirx.Select))
        chain.append(Link(own.shape, own.is_output, is_cheap, edges))
    return chain


def _edge(user: Definition, producer: int | None, loads: list[Expr]) -> Edge:
    shape = [constant(size) or 0 for size in loads[0].source.shape]
    dims, axes = long_dimensions(shape), long_dimensions(user.shape)
    taps = sum(user.window if variables_in(load, user.steps) else 1 for load in loads)
    if len(dims) != len(axes):
        return Edge(producer, None, taps, frozenset())
    analyzer, reaches, halos = analyzer_for(user.ranges), [], set()
    for number, (dim, axis) in enumerate(zip(dims, axes, strict=True)):
        indices, var, size = [x.indices[dim] for x in loads], user.axes[axis], user.shape[axis]
        here, near, far = (
            [bounds(analyzer, substituted(i, {var: tirx.const(n, var.ty.dtype)})) for i in indices]
            for n in (size // 2, size // 2 + 1, size // 2 + size // 8)
        )
        scale = near[0][0] - here[0][0]
        if scale < 1 or far[0][0] - here[0][0] != scale * (size // 8):
            continue
        if scale <= max(high for _, high in here) - min(low for low, _ in here) <= size // 2:
            halos.add(number - len(dims))
        offsets = [_offsets(analyzer, index, var * scale) for index in indices]
        low, high = min(low for low, _ in offsets), max(high for _, high in offsets)
        if high - low <= shape[dim] // 2:
            reaches.append(Reach(scale, low, high))
    footprint = tuple(reaches) if len(reaches) == len(dims) else None
    return Edge(producer, footprint, taps, frozenset(halos))


def _offsets(analyzer: Any, index: Expr, centre: Expr) -> tuple[int, int]:
    """Bound ``index - centre``. An index that is clamped to the border stays near the centre."""
    if isinstance(index, tirx.Min | tirx.Max):
        pick = min if isinstance(index, tirx.Min) else max
        a, b = (_offsets(analyzer, side, centre) for side in (index.a, index.b))
        return pick(a[0], b[0]), pick(a[1], b[1])
    return bounds(analyzer, index - centre)


def plan(chain: Sequence[Link], wanted: Sequence[int]) -> tuple[list[int], list[Group]]:
    """Return where each stage is computed, and the groups in the order that they run in.

    A stage moves outwards from its wanted place where it must: it is computed no later than a
    consumer, and as a whole if its part of a tile cannot be told or several groups read it.
    """
    read = {edge.producer for link in chain for edge in link.edges if edge.producer is not None}
    results = {n: own.shape for n, own in enumerate(chain) if own.is_output and n not in read}
    halos, places = halos_of(chain), list(wanted)

    def new_group(stored: list[int]) -> Group:
        rank = len(chain[stored[0]].extents)
        outer = [dim for dim in range(rank - 1) if dim - rank in halos]
        return Group(stored, outer[0] if outer else rank - 2 if rank > 1 else None)

    groups = [new_group(stored) for stored in stored_together(results, ())]
    for number in reversed(range(len(chain))):
        users = [group for group in groups if number in group.members]
        if not chain[number].is_output and places[number] == INLINE:
            for group in users:
                _add_producers(group, chain[number], group.members[number])
            continue
        member = users[0].members[number] if len(users) == 1 else None
        if chain[number].is_output or member is None or member.footprint is None:
            places[number] = WHOLE
        if member is not None and places[number] != WHOLE:
            sliding = users[0].sliding
            places[number] = member.place = max(places[number], member.place)
            assert member.footprint is not None
            scale, _, high = member.footprint[sliding or 0]
            _add_producers(
                users[0], chain[number], Member(member.place, member.footprint, high - scale + 1)
            )
            continue
        for group in users:
            del group.members[number]
        if number not in results:
            groups.insert(0, new_group([number]))
        group = next(group for group in groups if number in group.stored)
        itself = (Reach(1, 0, 0),) * len(chain[number].extents)
        _add_producers(
            group, chain[number], Member(TILE if group.sliding is None else LINE, itself)
        )
    return places, groups


def sources_of(
    definitions: Sequence[Definition], chain: Sequence[Link], group: Group
) -> dict[Any, Footprint]:
    """Return the buffers that a group reads from memory, each with the part that a result needs."""
    itself: Footprint = (Reach(1, 0, 0),) * len(chain[group.stored[0]].extents)
    footprints = {number: member.footprint for number, member in group.members.items()}
    found: dict[Any, Footprint] = {}
    for number, footprint in (footprints | dict.fromkeys(group.stored, itself)).items():
        sources = dict.fromkeys(load.source for load in definitions[number].loads)
        for source, edge in zip(sources, chain[number].edges, strict=True):
            if edge.producer not in group.members:
                own = footprint and edge.footprint
                own = own and tuple(map(Reach.then, footprint or (), own))
                found[source] = _union(own, found.get(source, own))
    return found


def _add_producers(group: Group, link: Link, user: Member) -> None:
    for edge in link.edges:
        if edge.producer is None:
            continue
        new = Member(user.place, None)
        if user.footprint and edge.footprint:
            new.footprint = tuple(map(Reach.then, user.footprint, edge.footprint))
            along = edge.footprint[group.sliding or 0]
            new.oldest = along.scale * user.oldest + along.low
        old = group.members.get(edge.producer, new)
        footprint = _union(old.footprint, new.footprint)
        place, oldest = max(old.place, new.place), min(old.oldest, new.oldest)
        group.members[edge.producer] = Member(place, footprint, oldest)


def _union(first: Footprint, second: Footprint) -> Footprint:
    if first is None or second is None:
        return None
    pairs = list(zip(first, second, strict=True))
    if any(a.scale != b.scale for a, b in pairs):
        return None
    return tuple(Reach(a.scale, min(a.low, b.low), max(a.high, b.high)) for a, b in pairs)
