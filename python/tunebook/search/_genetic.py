"""A genetic algorithm. A gene is a whole knob, so a child's tilings are always legal."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tunebook.search._fitness import fitness
from tunebook.search._space import Indices, Knobs
from tunebook.search._tuner import Tuner, require

_ATTEMPTS = 50


class Evolving(Tuner):
    """What the genetic tuners share."""

    #: The default population is the horizon over this, within limits.
    _GENERATIONS = 12

    def __init__(self, knobs: Knobs, *, population: int | None = None, **common: Any) -> None:
        require(2, population=population)
        super().__init__(knobs, **common)
        self._size = int(population or max(6, min(64, self._horizon // self._GENERATIONS)))
        #: The knobs that have more than one value.
        self._genes = [knob for knob, length in enumerate(self._space.lengths) if length > 1]

    def _fitness(self) -> dict[Indices, float]:
        speeds = fitness(list(self._results.values()))
        return dict(zip(self._results, speeds.tolist(), strict=True))

    def _redrawn(self, point: Indices, knob: int) -> Indices:
        """Return the point with another value of one knob."""
        length = self._space.lengths[knob]
        index = (point[knob] + self._rng.randrange(1, length)) % length
        return (*point[:knob], index, *point[knob + 1 :])

    def _claimed_near(self, point: Indices) -> Indices | None:
        """Redraw random knobs until the point is a new one."""
        for attempt in range(_ATTEMPTS):
            changed = self._redrawn(point, self._rng.choice(self._genes)) if attempt else point
            if self._claim(changed):
                return changed
            point = changed if attempt % 8 == 7 else point
        return self._at_random()

    def _parents(
        self, members: Sequence[Indices], odds: Sequence[float]
    ) -> tuple[Indices, Indices]:
        first = self._rng.choices(range(len(members)), odds)[0]
        others = [place for place in range(len(members)) if place != first]
        second = self._rng.choices(others, [odds[place] for place in others])[0]
        return members[first], members[second]


class Genetic(Evolving):
    """The population is the best points so far, so each result counts as soon as it is told."""

    def __init__(self, knobs: Knobs, *, mutation: float = 0.1, **common: Any) -> None:
        require(0, 1, mutation=mutation)
        super().__init__(knobs, **common)
        self._mutation = mutation

    def _propose(self) -> Indices | None:
        speeds = self._fitness()
        if len(speeds) < self._size or not any(speeds.values()):
            return self._at_random()
        members = sorted(speeds, key=speeds.__getitem__, reverse=True)[: self._size]
        parents = self._parents(members, (1 / np.arange(1, len(members) + 1)).tolist())
        child = tuple(self._rng.choice(pair) for pair in zip(*parents, strict=True))
        for knob in self._genes:
            if self._rng.random() < self._mutation:
                child = self._redrawn(child, knob)
        return self._claimed_near(child)
