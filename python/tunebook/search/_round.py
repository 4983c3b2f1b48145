"""Rank-model tuning: score thousands of points without measuring, then measure in rank order."""

import itertools
import math
import os
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from tunebook.search._auto import Auto
from tunebook.search._rank_model import RankModel
from tunebook.search._space import Indices, Knobs, Point
from tunebook.search._tuner import Found, require

Item = TypeVar("Item")
Key = Callable[[Point], Hashable] | str | Sequence[str]

TOP, CANDIDATES, MOST_GROUPS = 32, 5000, 20


@dataclass(frozen=True)
class Entry(Generic[Item]):
    item: Item
    #: Its place among all that were scored, from 1.
    rank: int
    group: Hashable


@dataclass(frozen=True)
class Shortlisting:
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

    def ordered(
        self, scored: Sequence[tuple[Item, float | None]], point_of: Callable[[Item], Point]
    ) -> list[Entry[Item]]:
        """Return what to measure: the groups with the best leaders, taking turns, in rank order.

        Points that should fail come only once all others have, and never fill a list of ``top``.
        """
        ranked = sorted(scored, key=lambda pair: math.inf if pair[1] is None else -pair[1])
        valid = sum(score is not None for _, score in scored)
        members: dict[Hashable, list[Entry[Item]]] = {}
        for rank, (item, _) in enumerate(ranked[: valid if self.top and valid else None], 1):
            group = self.group(point_of(item))
            members.setdefault(group, []).append(Entry(item, rank, group))
        kept = [own[: self.top] for own in list(members.values())[: self.groups]]
        turns = [entry for turn in itertools.zip_longest(*kept) for entry in turn if entry]
        return sorted(turns, key=lambda entry: entry.rank > valid)


class Round(Auto):
    """Falls back on ``auto`` for a space that its model has not seen."""

    def __init__(
        self,
        knobs: Knobs,
        *,
        rank_model: RankModel | str | os.PathLike[str] | None = None,
        workload: Mapping[str, Any] | None = None,
        top: int | None = None,
        candidates: int = CANDIDATES,
        key: Key | None = None,
        groups: int = MOST_GROUPS,
        **common: Any,
    ) -> None:
        super().__init__(knobs, **common)
        has_limit = self._trials is not None or self._deadline < math.inf
        self._options = Shortlisting(top or (None if has_limit else TOP), candidates, key, groups)
        require(1, top=top)
        names = [] if key is None or callable(key) else [key] if isinstance(key, str) else key
        if unknown := [name for name in names if name not in self._space.values]:
            raise ValueError(f"the key names {unknown[0]!r}, which is no knob")
        self._workload = dict(workload or {})
        if isinstance(rank_model, str | os.PathLike):
            rank_model = RankModel.load(rank_model)
        self._ranker = rank_model if rank_model and self._is_covered(rank_model) else None
        if self._ranker is None:
            cause = "the rank model has not seen these knobs" if rank_model else "no rank_model"
            warnings.warn(f"{cause}, so round searches as auto does", stacklevel=3)
        self._scored: set[Indices] = set()
        self._queue: list[Entry[Indices]] = []
        self._entries: dict[Indices, Entry[Indices]] = {}
        self._ranked = 0

    def _is_covered(self, model: RankModel) -> bool:
        return all(
            any(model.covers({name: value}) for value in values)
            for name, values in self._space.values.items()
        )

    def _propose(self) -> Indices | None:
        if self._ranker is None:
            return super()._propose()
        is_open = self._options.top is None and self._options.key is None
        while self._queue or ((is_open or not self._scored) and self._score_more(self._ranker)):
            entry = self._queue.pop()
            if self._walk.visit(entry.item):
                self._entries[entry.item] = entry
                return entry.item
        return self._at_random() if is_open else None

    def _score_more(self, model: RankModel) -> bool:
        space, wanted = self._space, self._options.candidates
        if space.size <= 4 * wanted:
            drawn = list(itertools.product(*map(range, space.lengths)))
            self._rng.shuffle(drawn)
            draws = iter(drawn)
        else:
            draws = (space.draw(self._rng) for _ in range(20 * wanted))
        new: list[Indices] = []
        for indices in draws:
            if len(new) < wanted and indices not in self._scored:
                self._scored.add(indices)
                new += [indices] * self._permits(indices)
            if len(new) == wanted:
                break
        scores = model.scores([self._workload | space.point(indices) for indices in new])
        entries = self._options.ordered(list(zip(new, scores, strict=True)), space.point)
        self._queue = [replace(entry, rank=entry.rank + self._ranked) for entry in entries[::-1]]
        self._ranked += len(new)
        return bool(entries)

    @property
    def best(self) -> Found:
        members: dict[Hashable, list[Indices]] = {}
        for indices, entry in self._entries.items():
            if self._options.key is not None and indices in self._results:
                members.setdefault(entry.group, []).append(indices)
        groups = {group: self._with_rank(own) for group, own in members.items()}
        return replace(self._with_rank(list(self._results)), groups=groups)

    def _with_rank(self, told: list[Indices]) -> Found:
        found = self._best_of(told)
        entry = None if found.point is None else self._entries.get(self._space.indices(found.point))
        return replace(found, rank=entry.rank if entry else None)
