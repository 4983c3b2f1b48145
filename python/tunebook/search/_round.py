"""Rank-model tuning: score thousands of points without measuring, then measure in rank order.

Half of the points are drawn at random, and the rest are first sought near the best-scored of those.
"""

import math
import os
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from tunebook.search._auto import Auto
from tunebook.search._rank_model import RankModel
from tunebook.search._ranking import (
    CANDIDATES,
    MOST_GROUPS,
    Key,
    RankedPoint,
    RankedSpace,
    Ranking,
    RoundOptions,
)
from tunebook.search._space import Indices, Knobs
from tunebook.search._tuner import Found


class Round(Auto):
    """Follows a ``Ranking`` of its space, or searches as ``auto`` if its model has not seen it."""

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
        self._options = RoundOptions(top, candidates, key, groups)
        names = [] if key is None or callable(key) else [key] if isinstance(key, str) else key
        if unknown := [name for name in names if name not in self._space.values]:
            raise ValueError(f"the key names {unknown[0]!r}, which is no knob")
        if isinstance(rank_model, str | os.PathLike):
            rank_model = RankModel.load(rank_model)
        self._entries: dict[Indices, RankedPoint] = {}
        self._ranking: Ranking | None = None
        if rank_model and self._is_covered(rank_model):
            sizes = dict(workload or {})
            space = RankedSpace(
                self._space, lambda point: sizes | point, self._allowed or (lambda _: True)
            )
            has_budget = self._trials is not None or self._deadline < math.inf
            self._ranking = Ranking(
                rank_model, [space], self._options, self._rng, has_budget=has_budget
            )
        else:
            cause = "the rank model has not seen these knobs" if rank_model else "no rank_model"
            warnings.warn(f"{cause}, so round searches as auto does", stacklevel=3)

    def _is_covered(self, model: RankModel) -> bool:
        return all(
            any(model.covers({name: value}) for value in values)
            for name, values in self._space.values.items()
        )

    def _propose(self) -> Indices | None:
        if self._ranking is None:
            return super()._propose()
        while entry := self._ranking.take():
            if self._walk.visit(indices := self._space.indices(entry.point)):
                self._entries[indices] = entry
                return indices
        return self._at_random() if self._ranking.is_endless else None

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
