"""The ``round`` tuner on a kernel: one ranking across all its sketches."""

import random
from collections.abc import Hashable, Iterable
from dataclasses import replace

from tunebook._schedules.backends import Point, Sketch
from tunebook._tuning.lanes import Lane, Lanes, Proposal
from tunebook._tuning.settings import Settings
from tunebook.search import RankModel
from tunebook.search._round import TOP, Entry, Shortlisting
from tunebook.search._space import Space

# Random draws are mostly far from the best, so the best-scored have their neighbours scored too.
_CLIMBS, _CLIMBERS = 3, 6
_MOST_DRAWS = 3

Scored = tuple[tuple[Lane, Point], float | None]


def covered(sketches: list[Sketch], model: RankModel) -> list[Sketch]:
    return [sketch for sketch in sketches if model.covers({"family": sketch.family})]


class Ranked:
    """Scores a kernel's candidates when the first is asked for, and hands them out in order."""

    def __init__(self, lanes: Lanes, sketches: list[Sketch], settings: Settings, seed: int) -> None:
        assert settings.rank_model is not None
        self._model, self._rng = settings.rank_model, random.Random(seed)
        self._lanes = [lanes.add(sketch) for sketch in sketches]
        options = Shortlisting(**settings.tuner_options)
        has_limit = options.top or settings.trials or settings.time_s
        self._options = options if has_limit else replace(options, top=TOP)
        self._seen: set[str] = set()
        self._queue: list[Entry[tuple[Lane, Point]]] | None = None

    def propose(self) -> Proposal | None:
        if self._queue is None:
            self._queue = self._options.ordered(self._scored(), _with_sketch)[::-1]
        if not self._queue:
            return None
        entry = self._queue.pop()
        lane, point = entry.item
        group = {} if self._options.key is None else {"group": _label(entry.group)}
        return lane.proposal(point, "round", {"rank": entry.rank, **group})

    def _scored(self) -> list[Scored]:
        scored: list[Scored] = []
        for lane in self._lanes:
            space, wanted = Space(lane.sketch.knobs), self._options.candidates // len(self._lanes)
            draws = (space.point(space.draw(self._rng)) for _ in range(_MOST_DRAWS * wanted))
            own = self._score(lane, lane.sketch.guesses(), wanted)
            own += self._score(lane, draws, wanted // 2)
            climbed: list[Point] = []
            for _ in range(_CLIMBS):
                leaders = sorted((s for s in own if s[1] is not None), key=lambda s: -(s[1] or 0))
                centres = [point for (_, point), _ in leaders[:_CLIMBERS] if point not in climbed]
                climbed += centres
                steps = (
                    space.point(step)
                    for centre in centres
                    for step in space.walk().neighbours(space.indices(centre), 64, 0)
                )
                own += self._score(lane, steps, wanted - len(own))
            scored += own
        return scored

    def _score(self, lane: Lane, points: Iterable[Point], limit: int) -> list[Scored]:
        new: list[Point] = []
        sketch = lane.sketch
        for point in map(sketch.settled, points):
            if len(new) >= limit:
                break
            if (name := f"{sketch.name}{list(point.values())}") not in self._seen:
                self._seen.add(name)
                new += [point] * sketch.allowed(point)
        scores = self._model.scores([sketch.features(point) for point in new])
        return [((lane, point), score) for point, score in zip(new, scores, strict=True)]


def _with_sketch(item: tuple[Lane, Point]) -> Point:
    return {"sketch": item[0].sketch.name, **item[1]}


def _label(group: Hashable) -> str:
    return ",".join(map(str, group)) if isinstance(group, tuple) else str(group)
