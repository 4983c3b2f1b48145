"""Draws thousands of points, scores them with a rank model, and hands them out in rank order.

This is the whole method of the tuner ``round``. ``Round`` uses it on one space, and ``tune`` on all
of a kernel's sketches at once.
"""

import itertools
import math
import random
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunebook.search._rank_model import RankModel
from tunebook.search._space import Indices, Point, Space
from tunebook.search._tuner import require

Key = Callable[[Point], Hashable] | str | Sequence[str]

TOP, CANDIDATES, MOST_GROUPS = 32, 5000, 20

# Random draws are mostly far from the best, so the best-scored have their neighbours scored too.
_CLIMBS, _CLIMBERS, _NEIGHBOURS = 3, 6, 64
# Many draws are repeats or not allowed, so up to this many are made for each point to score.
_DRAWS = 4


@dataclass(frozen=True)
class RoundOptions:
    """The options of ``round``."""

    #: Points to measure in each group. With None, the budget alone ends the search.
    top: int | None = None
    candidates: int = CANDIDATES
    #: A function of a point, or the names of knobs, whose value is the point's group.
    key: Key | None = None
    groups: int = MOST_GROUPS

    def __post_init__(self) -> None:
        require(1, top=self.top, candidates=self.candidates)
        require(1, MOST_GROUPS, groups=self.groups)

    def group(self, point: Point) -> Hashable:
        if self.key is None:
            return None
        if callable(self.key):
            return self.key(point)
        if isinstance(self.key, str):
            return point.get(self.key)
        return tuple(point.get(name) for name in self.key)


@dataclass(frozen=True, eq=False)
class RankedSpace:
    """A space, and how a rank model sees its points."""

    space: Space
    features: Callable[[Point], Mapping[str, Any]]
    allowed: Callable[[Point], bool]
    #: Returns the one point that stands for all those with the same effect.
    settled: Callable[[Point], Point] = lambda point: point
    #: Points that are sure to be scored.
    starts: Sequence[Point] = ()
    #: What a group's key can name besides the knobs.
    labels: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class RankedPoint:
    """A point to measure, and where the model put it."""

    space: RankedSpace
    point: Point
    #: Its place among all that were scored, from 1.
    rank: int
    group: Hashable


@dataclass(frozen=True)
class _Scored:
    space: RankedSpace
    point: Point
    #: Higher is faster. None if the model expects it to fail.
    score: float | None

    def order(self) -> float:
        return math.inf if self.score is None else -self.score


class Ranking:
    """One order over the points of several spaces. Nothing is scored until a point is taken."""

    def __init__(
        self,
        model: RankModel,
        spaces: Sequence[RankedSpace],
        options: RoundOptions,
        rng: random.Random,
        *,
        has_budget: bool,
    ) -> None:
        self._model, self._spaces, self._options, self._rng = model, spaces, options, rng
        self._top = options.top or (None if has_budget else TOP)
        #: Whether more points are scored when those of one ranking have all been taken.
        self.is_endless = self._top is None and options.key is None
        self._seen: set[tuple[RankedSpace, Indices]] = set()
        self._queue: list[RankedPoint] = []
        self._ranked = 0

    def take(self) -> RankedPoint | None:
        """Return the next point to measure, or None when there is no more."""
        if not self._queue and (self.is_endless or not self._seen):
            each = math.ceil(self._options.candidates / len(self._spaces))
            scored = [entry for space in self._spaces for entry in self._explore(space, each)]
            self._queue = self._ordered(scored)[::-1]
            self._ranked += len(scored)
        return self._queue.pop() if self._queue else None

    def _explore(self, ranked: RankedSpace, wanted: int) -> list[_Scored]:
        """Score up to ``wanted`` new points: half at random, then those near the best of them."""
        space, walk = ranked.space, ranked.space.walk()
        draws = map(space.point, self._draws(space, _DRAWS * wanted))
        scored = self._score(ranked, itertools.chain(ranked.starts, draws), math.ceil(wanted / 2))
        climbed: list[_Scored] = []
        for _ in range(_CLIMBS):
            leaders = sorted(scored, key=_Scored.order)[:_CLIMBERS]
            centres = [one for one in leaders if one.score is not None and one not in climbed]
            climbed += centres
            steps = (
                space.point(step)
                for centre in centres
                for step in walk.neighbours(space.indices(centre.point), _NEIGHBOURS, 0)
            )
            scored += self._score(ranked, steps, wanted - len(scored))
        return scored + self._score(ranked, draws, wanted - len(scored))

    def _draws(self, space: Space, count: int) -> Iterator[Indices]:
        if space.size > count:
            return (space.draw(self._rng) for _ in range(count))
        everything = list(itertools.product(*map(range, space.lengths)))
        self._rng.shuffle(everything)
        return iter(everything)

    def _score(self, ranked: RankedSpace, points: Iterable[Point], limit: int) -> list[_Scored]:
        def is_new(point: Point) -> bool:
            key = ranked, ranked.space.indices(point)
            was_seen = key in self._seen
            self._seen.add(key)
            return not was_seen

        usable = filter(ranked.allowed, filter(is_new, map(ranked.settled, points)))
        new = list(itertools.islice(usable, limit))
        scores = self._model.scores([ranked.features(point) for point in new])
        return [_Scored(ranked, point, score) for point, score in zip(new, scores, strict=True)]

    def _ordered(self, scored: list[_Scored]) -> list[RankedPoint]:
        """Return what to measure: the groups with the best leaders, taking turns, in rank order.

        Points that should fail come only once all others have, and never fill a list of ``top``.
        """
        valid = [entry for entry in scored if entry.score is not None]
        ranked = sorted(valid if self._top and valid else scored, key=_Scored.order)
        groups: dict[Hashable, list[RankedPoint]] = {}
        for rank, entry in enumerate(ranked, self._ranked + 1):
            group = self._options.group({**(entry.space.labels or {}), **entry.point})
            groups.setdefault(group, []).append(RankedPoint(entry.space, entry.point, rank, group))
        kept = [own[: self._top] for own in list(groups.values())[: self._options.groups]]
        turns = [entry for turn in itertools.zip_longest(*kept) for entry in turn if entry]
        return sorted(turns, key=lambda entry: entry.rank > self._ranked + len(valid))
