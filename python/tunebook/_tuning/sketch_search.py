"""Chooses a kernel's next candidate, from a tuner on each of its sketches or from a rank model.

The sketch with the lowest *handicap* gets the next trial. A sketch's handicap grows with its
distance from the kernel's best time, and with its trials since it last improved.
"""

import contextlib
import functools
import heapq
import math
import random
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from tunebook import search
from tunebook._records.notes import TrialNotes
from tunebook._schedules import backends
from tunebook._schedules.backends import Point, Sketch, backend_of
from tunebook._tuning.settings import Settings
from tunebook.search._ranking import RankedSpace, Ranking, RoundOptions
from tunebook.search._space import Space, spelling

# Trials without a gain that double a sketch's handicap.
_PATIENCE = 12
# The handicaps of a leading sketch that still has guesses, and of a sketch with no success yet.
_GUESSING, _UNTRIED = 0.5, 4.0
# Droplet searches around a foreign record first, until this many trials in a row bring no gain.
_POLISHING = 32
# A tuner slows down as results pile up, so it learns only from the best and newest earlier ones.
_BEST_EARLIER, _NEWEST_EARLIER = 512, 512
# Trials from another timing mode serve only as a prior, which is made from this many of the best.
_BEST_UNLIKE = 128


class Tried(NamedTuple):
    """A trial of an earlier run. A failure has no samples."""

    point: Point
    samples: Sequence[float]
    #: Whether it used this run's timing mode.
    is_alike: bool = True

    @property
    def cost(self) -> float:
        return fmean(self.samples) if self.samples else math.inf


@dataclass(frozen=True, eq=False)
class Proposal:
    """A point of a sketch that is to be tried."""

    sketch: Sketch
    point: Point
    #: default, guess, borrowed, translated, sibling, replay, or the tuner's name.
    origin: str
    #: More to store with its trial.
    notes: TrialNotes = field(default_factory=TrialNotes)


class _SketchTuner:
    """One sketch, its tuner, and how well it has been doing."""

    def __init__(
        self, sketch: Sketch, settings: Settings, seed: int, horizon: int, earlier: Sequence[Tried]
    ) -> None:
        self.sketch = sketch
        self._tried_before = {_values(tried.point, sketch) for tried in earlier}
        #: The canonical form of each proposed point, to skip points that give the same program.
        self._programs: set[Hashable] = set()
        #: Guesses that have not been handed out.
        is_guided = settings.is_guided and sketch.has_good_guesses
        self.guesses = list(filter(self.is_new, sketch.guesses())) if is_guided else []
        self._method = settings.method
        self.tuner = settings.create_tuner(
            sketch.knobs, seed, allowed=self._is_allowed, start=self.guesses, horizon=horizon
        )
        self.best = math.inf
        self.since_gain = self.repeats = self.pending = 0
        self.is_used_up = self.is_polishing = False
        self._recall(earlier)

    def is_new(self, point: Point) -> bool:
        """Tell whether no earlier run has tried a point."""
        return not self._tried_before or _values(point, self.sketch) not in self._tried_before

    def _is_allowed(self, point: Point) -> bool:
        is_new = self.is_new(point) and self._program(point) not in self._programs
        return is_new and self.sketch.allowed(point)

    def _program(self, point: Point) -> Hashable:
        return _values(self.sketch.settled(point), self.sketch)

    def handicap(self, leader: float) -> float:
        """Return the handicap, given the kernel's best time. The lowest gets the next trial."""
        if self.is_polishing and self.since_gain < _POLISHING:
            return 0
        behind = _UNTRIED if self.best == math.inf else (self.best / leader) ** 4
        return behind * (1 + (self.since_gain + self.pending) / _PATIENCE)

    def ask(self) -> Proposal | None:
        points = self.tuner.ask(1)
        if not points:
            self.is_used_up = not self.pending
            return None
        is_guess = points[0] in self.guesses
        self.guesses = self.guesses[self.guesses.index(points[0]) + 1 :] if is_guess else []
        return self.proposal(points[0], "guess" if is_guess else self._method)

    def proposal(self, point: Point, origin: str, notes: TrialNotes | None = None) -> Proposal:
        self.pending += 1
        self._programs.add(self._program(point))
        return Proposal(self.sketch, point, origin, notes or TrialNotes())

    def tell(self, tried: Tried, *, is_repeat: bool = False) -> None:
        self.tuner.tell([tried.point], [tried.samples])
        self._count(tried, is_repeat)

    def _recall(self, earlier: Sequence[Tried]) -> None:
        unlike = [tried for tried in earlier if not tried.is_alike]
        if unlike := heapq.nsmallest(_BEST_UNLIKE, unlike, key=lambda tried: tried.cost):
            with contextlib.suppress(ValueError):  # the sketch had other knobs then
                self.tuner._set_prior([(t.point, unlike[0].cost / t.cost) for t in unlike])
        earlier = [tried for tried in earlier if tried.is_alike]
        older, newest = earlier[:-_NEWEST_EARLIER], earlier[-_NEWEST_EARLIER:]
        best = heapq.nsmallest(_BEST_EARLIER, older, key=lambda tried: tried.cost)
        for tried in (*reversed(best), *newest):
            with contextlib.suppress(ValueError):  # the sketch had other knobs then
                self.tell(tried)

    def _count(self, tried: Tried, is_repeat: bool) -> None:
        if tried.point in self.guesses:
            self.guesses = [guess for guess in self.guesses if guess != tried.point]
        self.repeats = self.repeats + 1 if is_repeat else 0
        self.is_used_up |= self.repeats >= self.sketch.most_repeats
        cost = tried.cost
        if cost < 0.99 * self.best:
            self.since_gain = 0
        elif not is_repeat:
            self.since_gain += 1
        self.best = min(self.best, cost)


class SketchSearch:
    """The search over all of one kernel's sketches.

    Suggested points go first. After them, a rank model orders the points of the sketches that it
    covers. Without a rank model, the tuner of the sketch with the lowest handicap proposes.
    """

    def __init__(
        self,
        mod: Any,
        target: Any,
        settings: Settings,
        seed: int,
        horizon: int,
        earlier: Mapping[str, Sequence[Tried]],
        given: Sequence[Sketch] = (),
    ) -> None:
        """If the user has ``given`` sketches, no others are searched."""
        self._settings, self._seed, self._horizon = settings, seed, horizon
        self._earlier = dict(earlier)
        self.own_sketches = list(given) or backends.own_sketches(mod, target)
        self.stock_sketches = functools.cache(
            lambda: [] if given else backends.stock_sketches(mod, target)
        )
        self._tuners: dict[str, _SketchTuner] = {}
        self._has_added_stock = False
        #: Suggestions, and proposals that a deadline interrupted.
        self._queue: deque[Proposal] = deque()
        self._handed_out: set[Proposal] = set()

        own = [self._tuner(sketch) for sketch in self.own_sketches]
        # The last of several sketches is the general one, which rarely beats a special one.
        self._leading = own if given else own[:-1] or own
        if backend_of(target).leads_with_stock:
            self._leading += map(self._tuner, self.stock_sketches())
        self._ranked_sketches: dict[RankedSpace, Sketch] = {}
        self._ranking = self._rank_by(settings.rank_model) if settings.rank_model else None

    @property
    def pending(self) -> int:
        """The number of proposals that still await a result."""
        return len(self._handed_out)

    @property
    def leading_sketches(self) -> list[Sketch]:
        """The sketches that are made for this kind of kernel."""
        return [tuner.sketch for tuner in self._leading]

    @property
    def is_ranked(self) -> bool:
        return self._ranking is not None

    @property
    def is_polishing(self) -> bool:
        return any(tuner.is_polishing for tuner in self._tuners.values())

    def is_default(self, notes: TrialNotes) -> bool:
        """Tell whether a trial used the current default. An older release's default may differ."""
        first = self.own_sketches[0]
        point = _values(notes.point or {}, first)
        return notes.sketch == first.name and point == _values(first.guesses()[0], first)

    def ask_default(self) -> Proposal:
        """Return the schedule that ``compile`` would use with no record."""
        first = self._tuner(self.own_sketches[0])
        point = first.sketch.guesses()[0]
        first.tuner._reserve(point)
        first.guesses = [guess for guess in first.guesses if guess != point]
        proposal = first.proposal(point, "default")
        self._handed_out.add(proposal)
        return proposal

    def ask(self) -> Proposal | None:
        """Return the next proposal, or None if the search needs pending results or is exhausted."""
        proposal: Proposal | None
        if self._queue:
            proposal = self._queue.popleft()
        else:
            proposal = self._ask_ranking(self._ranking) if self._ranking else self._ask_tuners()
        if proposal is not None:
            self._handed_out.add(proposal)
        return proposal

    def tell(
        self, proposal: Proposal, samples: Sequence[float], *, is_repeat: bool = False
    ) -> None:
        """Give a result to its tuner. Proposals from elsewhere, as in a replay, are ignored."""
        if proposal in self._handed_out:
            self._handed_out.remove(proposal)
            tuner = self._tuner(proposal.sketch)
            tuner.pending -= 1
            tuner.tell(Tried(proposal.point, samples), is_repeat=is_repeat)

    def put_back(self, proposal: Proposal) -> None:
        """Queue a proposal again because it was not measured."""
        if proposal in self._handed_out:
            self._handed_out.remove(proposal)
            self._queue.append(proposal)

    def suggest(self, sketch: Sketch, point: Point, origin: str, source: str) -> bool:
        """Queue a point from a donor or a sibling, and return whether it was new."""
        tuner = self._tuner(sketch)
        try:
            is_new = tuner.is_new(point) and tuner.tuner._reserve(point)
        except ValueError:
            return False  # a sketch of this name exists, but its knobs have other values
        if is_new:
            self._queue.append(tuner.proposal(point, origin, TrialNotes(source=source)))
        return is_new

    def set_prior(self, sketch: Sketch, speeds: list[tuple[Point, float]]) -> None:
        """Tell a sketch's tuner how fast points were on other workloads."""
        self._tuner(sketch).tuner._set_prior(speeds)

    def tell_retimed(self, notes: TrialNotes, samples: Sequence[float]) -> None:
        """Give the tuner an earlier trial that has now been timed in this run's mode."""
        if notes.sketch in self._tuners and notes.point is not None:
            with contextlib.suppress(ValueError):  # the sketch had other knobs then
                self._tuners[notes.sketch].tell(Tried(notes.point, samples))

    def polish(self, trace: Any, samples: Sequence[float]) -> None:
        """Search around another tool's record, now that it has been timed here."""
        sketch = backends.Traced(trace)
        tuner = self._tuner(sketch)
        tuner.tell(Tried(sketch.guesses()[0], samples))
        tuner.is_polishing = self._settings.tuner == "droplet"

    def _tuner(self, sketch: Sketch) -> _SketchTuner:
        if sketch.name not in self._tuners:
            seed = self._seed + len(self._tuners)
            earlier = self._earlier.pop(sketch.name, ())
            tuner = _SketchTuner(sketch, self._settings, seed, self._horizon, earlier)
            self._tuners[sketch.name] = tuner
        return self._tuners[sketch.name]

    def _ask_tuners(self) -> Proposal | None:
        leader = min(tuner.best for tuner in self._tuners.values())
        if self._wants_stock(leader):
            self._has_added_stock = True
            for sketch in self.stock_sketches():
                self._tuner(sketch)

        def handicap(tuner: _SketchTuner) -> float:
            is_guessing = tuner.guesses and tuner in self._leading
            return _GUESSING if is_guessing else tuner.handicap(leader)

        for tuner in sorted(self._live_tuners(), key=handicap):
            if proposal := tuner.ask():
                return proposal
            if tuner.pending and tuner.handicap(leader) < _UNTRIED:
                return None  # better to wait for this sketch than to spend a trial on a worse one
        return self._ask_tuners() if self._wants_stock(leader) else None

    def _live_tuners(self) -> list[_SketchTuner]:
        return [tuner for tuner in self._tuners.values() if not tuner.is_used_up]

    def _wants_stock(self, leader: float) -> bool:
        """Tell whether to add stock TVM's sketches. They are slow to make, so ours go first."""
        live = self._live_tuners()
        has_begun = leader < math.inf or not live or any(tuner.since_gain for tuner in live)
        have_stalled = all(tuner.handicap(leader) >= _UNTRIED for tuner in live)
        return has_begun and have_stalled and not self._has_added_stock

    def _rank_by(self, model: search.RankModel) -> Ranking | None:
        def covered(sketches: list[Sketch]) -> list[Sketch]:
            return [sketch for sketch in sketches if model.covers({"family": sketch.family})]

        for found in covered(self.leading_sketches) or covered(self.stock_sketches()):
            sketch = self._tuner(found).sketch
            space = RankedSpace(
                Space(sketch.knobs),
                sketch.features,
                sketch.allowed,
                settled=sketch.settled,
                starts=sketch.guesses(),
                labels={"sketch": sketch.name},
            )
            self._ranked_sketches[space] = sketch
        if not self._ranked_sketches:
            return None
        settings, rng = self._settings, random.Random(self._seed)
        options = RoundOptions(**settings.tuner_options)
        has_budget = bool(settings.trials or settings.time_s)
        return Ranking(model, list(self._ranked_sketches), options, rng, has_budget=has_budget)

    def _ask_ranking(self, ranking: Ranking) -> Proposal | None:
        if (ranked := ranking.take()) is None:
            return None
        is_grouped = self._settings.tuner_options.get("key") is not None
        notes = TrialNotes(rank=ranked.rank, group=_label(ranked.group) if is_grouped else None)
        tuner = self._tuner(self._ranked_sketches[ranked.space])
        return tuner.proposal(ranked.point, "round", notes)


def _values(point: Point, sketch: Sketch) -> Hashable:
    """Return a key for a point, the same whether its tilings are tuples or lists from JSON."""
    values = map(point.get, sketch.knobs)
    return tuple([spelling(value) if isinstance(value, list) else value for value in values])


def _label(group: Hashable) -> str:
    return ",".join(map(str, group)) if isinstance(group, tuple) else str(group)
