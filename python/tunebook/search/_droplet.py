"""Droplet: descend from the best known point, one knob at a time, on significant gains only.

With no start given, it begins at the best of an opening that uses each value evenly. It tries a
knob's nearest values first. When no neighbour is left, it tries mixtures of good points, and
restarts from the best point that is out of line with the last optimum.

After Canesche et al., "The Droplet Search Algorithm for Kernel Scheduling" (TACO 2024).
"""

from collections import Counter
from itertools import islice
from operator import ne
from typing import Any

from tunebook.search._significance import is_faster
from tunebook.search._space import Indices, Knobs
from tunebook.search._tuner import Tuner

# The opening has up to this many points for each knob, and this share of the trials.
_OPENING_PER_KNOB, _OPENING_SHARE = 6, 0.25
# A point of the opening is the most unusual of 12 allowed points, found in at most 200 draws.
_CHOICES, _DRAWS = 12, 200
# Restarts draw on the best quarter of the results, or on at least this many.
_FEWEST_PARENTS = 8


class Droplet(Tuner):
    """Tries the points that differ from a centre in one knob, and moves it to any that is faster.

    With no start, the first centre is the best of an opening that uses each knob's values evenly.
    When a centre has no neighbour left, the values of good points are recombined to find the next.
    """

    #: The points that are tried before each restart.
    _RECOMBINATIONS = 6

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
        wanted = 0 if self._starts else _OPENING_PER_KNOB * len(self._space.lengths)
        self._to_explore = min(wanted, int(_OPENING_SHARE * self._horizon))
        self._to_recombine = 0

    def _propose(self) -> Indices | None:
        if self._centre is None:
            if self._asked < self._to_explore and not self._has_history():
                return self._unusual()
            if self._to_recombine and (point := self._recombined()):
                return point
            if self._pending and not any(self._results.values()):
                return None  # the first results are still to come
            self._centre = self._best_unexhausted()
        while self._centre is not None:
            if (neighbour := self._neighbour(self._centre)) is not None:
                return neighbour
            if self._pending or not self._restarts:
                return None
            self._exhausted.add(self._centre)
            self._to_recombine = self._RECOMBINATIONS
            if self._to_recombine and (point := self._recombined()):
                self._centre = None
                return point
            self._centre = self._best_unexhausted()
        return self._at_random()

    def _unusual(self) -> Indices | None:
        """Return a random point whose values have been used less than their share."""
        uses = Counter(
            pair for point in (*self._results, *self._pending) for pair in enumerate(point)
        )

        def wear(point: Indices) -> int:
            return sum(uses[pair] * self._space.lengths[pair[0]] for pair in enumerate(point))

        draws = (self._space.draw(self._rng) for _ in range(_DRAWS))
        choices = sorted(islice(filter(self._permits, draws), _CHOICES), key=wear)
        return next(filter(self._claim, choices), None) or self._at_random()

    def _recombined(self) -> Indices | None:
        """Return a new point, away from the spent centres, whose values good points have."""
        ranked = sorted((i for i, samples in self._results.items() if samples), key=self._mean)
        parents = ranked[: max(_FEWEST_PARENTS, len(ranked) // 4)]
        # A descent leaves many points with its centre's values, so each value is also listed once.
        columns = [(own, sorted(set(own))) for own in zip(*parents, strict=True)]
        choice = self._rng.choice
        draws = (tuple(choice(choice(column)) for column in columns) for _ in range(_DRAWS))
        found = next(filter(self._claim, filter(self._is_apart, draws)), None)
        self._to_recombine = self._to_recombine - 1 if found else 0
        return found

    def _is_apart(self, point: Indices) -> bool:
        """Tell whether a point differs from every spent centre in more than one knob."""
        return all(sum(map(ne, point, spent)) > 1 for spent in self._exhausted)

    def _has_history(self) -> bool:
        return len(self._results) > self._asked

    def _best_unexhausted(self) -> Indices | None:
        """Prefer a point that is in line with no spent centre, as it would only lead back there."""
        good = (i for i, samples in self._results.items() if samples and i not in self._exhausted)
        ranked = sorted(good, key=self._mean)
        return next(filter(self._is_apart, ranked), ranked[0] if ranked else None)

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
