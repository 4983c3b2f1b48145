"""Chooses a kernel's next candidates, from a tuner on each of its sketches."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from tunebook import search
from tunebook._schedules.backends import Point, Sketch
from tunebook._tuning.settings import Settings

# A lane is taken for used up after this many points in a row that were programs already tried.
_MOST_REPEATS = 40
# Trials without a gain that double a lane's rank, and the rank of one that has not been tried.
_PATIENCE, _UNTRIED = 12, 4.0
# Droplet treats somebody's best record as the leader for this many trials without a gain.
_POLISHING = 32


class Lane:
    """One sketch and its tuner."""

    def __init__(self, sketch: Sketch, settings: Settings, seed: int, horizon: int) -> None:
        self.sketch = sketch
        #: Guesses that have not been handed out.
        self.guesses = list(sketch.guesses()) if settings.is_guided else []
        # A rank model works across sketches, and leaves those that it does not cover to auto.
        self.method = "auto" if settings.tuner == "round" else settings.tuner
        options: dict[str, Any] = {"start": self.guesses, "horizon": horizon}
        if self.method in ("auto", "droplet"):
            options["pvalue"] = settings.pvalue
        if self.method == settings.tuner:
            options |= settings.tuner_options
        self.tuner = search.create(
            self.method, sketch.knobs, seed=seed, allowed=sketch.allowed, **options
        )
        self.best = math.inf
        self.stale = self.repeats = self.pending = 0
        self.is_used_up = self.is_polishing = False

    def rank(self, leader: float) -> float:
        """Lower goes first: a lane whose best is close to the leader's, and that gained lately."""
        behind = _UNTRIED if self.best == math.inf else (self.best / leader) ** 4
        if self.is_polishing and self.stale < _POLISHING:
            return 0
        return behind * (1 + (self.stale + self.pending) / _PATIENCE)

    def proposal(self, point: Point, origin: str, notes: Mapping[str, Any] = {}) -> "Proposal":
        self.pending += 1
        return Proposal(self.sketch, point, origin, self, notes)

    def tell(self, point: Point, samples: Sequence[float], *, is_repeat: bool = False) -> None:
        self.tuner.tell([point], [samples])
        self.guesses = [guess for guess in self.guesses if guess != point]
        self.repeats = self.repeats + 1 if is_repeat else 0
        self.is_used_up |= self.repeats >= _MOST_REPEATS
        cost = fmean(samples) if samples else math.inf
        self.stale = 0 if cost < 0.99 * self.best else self.stale + (not is_repeat)
        self.best = min(self.best, cost)


@dataclass(frozen=True)
class Proposal:
    sketch: Sketch
    point: Point
    #: default, guess, borrowed, translated, sibling, replay, or the tuner's name.
    origin: str
    #: Who waits for the result.
    lane: Lane | None = None
    #: More to store with the trial.
    notes: Mapping[str, Any] = field(default_factory=dict)

    def tell(self, samples: Sequence[float], *, is_repeat: bool = False) -> None:
        if self.lane is not None:
            self.lane.pending -= 1
            self.lane.tell(self.point, samples, is_repeat=is_repeat)


class Lanes:
    def __init__(
        self,
        own: list[Sketch],
        make_stock: Callable[[], list[Sketch]],
        settings: Settings,
        seed: int,
        horizon: int,
    ) -> None:
        self._settings, self._seed, self._horizon = settings, seed, horizon
        self._make_stock: Callable[[], list[Sketch]] | None = make_stock
        self._lanes: list[Lane] = []
        self._history: list[tuple[str, Any, Sequence[float]]] = []
        for sketch in own:
            self.add(sketch)
        # The last of several sketches is the general one, which rarely beats a special one.
        self._opening = self._lanes[:-1] or self._lanes[:]

    def add(self, sketch: Sketch) -> Lane:
        lane = next((lane for lane in self._lanes if lane.sketch.name == sketch.name), None)
        if lane is None:
            lane = Lane(sketch, self._settings, self._seed + len(self._lanes), self._horizon)
            self._lanes.append(lane)
            for entry in self._history:
                self._recall(lane, *entry)
        return lane

    def lead_with(self, sketch: Sketch) -> None:
        """Try a sketch's guesses from the start."""
        self._opening.append(self.add(sketch))

    def remember(self, sketch: str, point: Any, samples: Sequence[float]) -> None:
        """Take in a trial of an earlier run. Its lane may not have been made yet."""
        self._history.append((sketch, point, samples))
        for lane in self._lanes:
            self._recall(lane, sketch, point, samples)

    @staticmethod
    def _recall(lane: Lane, sketch: str, point: Any, samples: Sequence[float]) -> None:
        if lane.sketch.name == sketch and isinstance(point, dict):
            with contextlib.suppress(ValueError):  # the sketch had other knobs then
                lane.tell(
                    {k: tuple(v) if isinstance(v, list) else v for k, v in point.items()}, samples
                )

    @property
    def is_polishing(self) -> bool:
        return any(lane.is_polishing for lane in self._lanes)

    @property
    def leading(self) -> list[Sketch]:
        """The sketches that are made for this kind of kernel."""
        return [lane.sketch for lane in self._opening]

    def default(self) -> Proposal:
        """Return the schedule that ``compile`` would use with no record."""
        lane = self._lanes[0]
        point = lane.sketch.guesses()[0]
        lane.tuner._reserve(point)
        lane.guesses = lane.guesses[1:]
        return lane.proposal(point, "default")

    def propose(self) -> Proposal | None:
        """Return None if nothing can be proposed until pending trials are told, or ever."""
        leader = min(lane.best for lane in self._lanes)
        if self._make_stock and self._wants_stock(leader):
            make, self._make_stock = self._make_stock, None
            for sketch in make():
                self.add(sketch)

        def order(lane: Lane) -> float:
            return 0.5 if lane.guesses and lane in self._opening else lane.rank(leader)

        for lane in sorted((lane for lane in self._lanes if not lane.is_used_up), key=order):
            for point in lane.tuner.ask(1):
                is_guess = point in lane.guesses
                lane.guesses = lane.guesses[lane.guesses.index(point) + 1 :] if is_guess else []
                return lane.proposal(point, "guess" if is_guess else lane.method)
            lane.is_used_up = not lane.pending
            if lane.pending and lane.rank(leader) < _UNTRIED:
                return None  # better to wait for this lane than to spend a trial on a worse one
        return self.propose() if self._make_stock and self._wants_stock(leader) else None

    def _wants_stock(self, leader: float) -> bool:
        """Stock's sketches take time to make, so they wait until ours have stopped gaining."""
        lanes = [lane for lane in self._lanes if not lane.is_used_up]
        has_begun = leader < math.inf or not lanes or any(lane.stale for lane in lanes)
        return has_begun and all(lane.rank(leader) >= _UNTRIED for lane in lanes)
