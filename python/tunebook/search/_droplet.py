"""Droplet: descend from the best known point, one knob at a time, on significant gains only.

After Canesche et al., "The Droplet Search Algorithm for Kernel Scheduling" (TACO 2024).
"""

from operator import ne
from typing import Any

from tunebook.search._significance import is_faster
from tunebook.search._space import Indices, Knobs
from tunebook.search._tuner import Tuner


class Droplet(Tuner):
    def __init__(
        self, knobs: Knobs, *, pvalue: float = 0.05, restarts: bool = True, **common: Any
    ) -> None:
        if not 0 < pvalue <= 1:
            raise ValueError(f"pvalue must be above 0 and at most 1, not {pvalue}")
        super().__init__(knobs, **common)
        self._pvalue, self._restarts = pvalue, restarts
        self._centre: Indices | None = None
        self._exhausted: set[Indices] = set()
        #: The knob whose turn comes first. It carries over between batches, so none is starved.
        self._turn = 0
        # With nowhere to start, a short exploration picks the slope to descend.
        wanted = 0 if self._starts else 2 * len(self._space.lengths)
        self._to_explore = wanted if self._trials is None else min(wanted, self._trials // 5)

    def _propose(self) -> Indices | None:
        if self._centre is None:
            if self._asked < self._to_explore and not self._has_history():
                return self._at_random()
            if self._pending and not any(self._results.values()):
                return None  # the first results are still to come
            self._centre = self._best_unexhausted()
        while self._centre is not None:
            if (neighbour := self._neighbour(self._centre)) is not None:
                return neighbour
            if self._pending or not self._restarts:
                return None
            self._exhausted.add(self._centre)
            self._centre = self._best_unexhausted()
        return self._at_random()

    def _has_history(self) -> bool:
        return len(self._results) > self._asked

    def _best_unexhausted(self) -> Indices | None:
        """Prefer a point that is in line with no spent centre, as it would only lead back there."""
        good = (i for i, samples in self._results.items() if samples and i not in self._exhausted)
        ranked = sorted(good, key=self._mean)
        apart = (i for i in ranked if all(sum(map(ne, i, spent)) > 1 for spent in self._exhausted))
        return next(apart, ranked[0] if ranked else None)

    def _neighbour(self, centre: Indices) -> Indices | None:
        while nearest := self._walk.neighbours(centre, 1, self._turn):
            neighbour = tuple(nearest[0])
            if self._claim(neighbour):
                self._turn = _changed_knob(centre, neighbour) + 1
                return neighbour
        return None

    def _learn(self, succeeded: list[Indices]) -> None:
        centre = self._centre
        if centre is None or not self._results[centre]:
            self._centre = None
            return
        incumbent = self._results[centre]
        winners = [i for i in succeeded if is_faster(self._results[i], incumbent, self._pvalue)]
        if winners:
            self._centre = min(winners, key=self._mean)
            self._turn = _changed_knob(centre, self._centre)  # what just paid may pay again


def _changed_knob(a: Indices, b: Indices) -> int:
    return next(knob for knob, (i, j) in enumerate(zip(a, b, strict=True)) if i != j)
