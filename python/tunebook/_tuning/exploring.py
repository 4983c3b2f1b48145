"""Finds the knobs of a user's template, by having workers run it without building anything.

A knob may be declared only in one branch, so each new knob's values are tried in turn.
"""

import hashlib
import random
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from tunebook._errors import TunebookError
from tunebook._measure.jobs import Failure, Outcome, Probe, Probed, Subject, Traceback
from tunebook._measure.measurer import Measurer
from tunebook._schedules.backends import Point, Sketch
from tunebook._schedules.knobs import Declared, nearest_of
from tunebook._schedules.templates import Template, Templated

# How many values to try for a ``choice`` knob and for any other knob, and the most template runs.
_CHOICES, _OTHERS, _MOST_RUNS = 16, 3, 256
# Random points reach knobs that are nested in two conditions. If no point has worked yet, draw more
# before concluding that the template always fails.
_DRAWS, _DRAWS_BEFORE_GIVING_UP = 8, 96
_MOST_TIMEOUTS = 3


def sketches_of(
    space: Sequence[Callable[..., Any]],
    kernel: str,
    subject: Subject,
    measurer: Measurer,
    end: float,
) -> list[Sketch]:
    """Return a sketch for each schedule that the templates return. Raise if one always fails."""
    sketches: dict[str, Sketch] = {}
    for template in map(Template.of, space):
        branch, branches = 0, 1
        while branch < branches:
            explorer = _Explorer(template, branch)
            explorer.run(subject, measurer, end)
            sketch = explorer.sketch(kernel)
            sketches[sketch.name] = sketch
            branches = branches if branch else max(own.branches for own in explorer.successes)
            branch += 1
    return list(sketches.values())


class _Explorer:
    def __init__(self, template: Template, branch: int) -> None:
        self._template, self._branch = template, branch
        self._knobs: dict[str, Declared] = {}
        self._waiting: deque[Point] = deque([{}])
        self._failures: list[Outcome] = []
        #: Knob values that made the template time out. Random points avoid them.
        self._hanging: list[tuple[str, Any]] = []
        self.successes: list[Probed] = []

    def run(self, subject: Subject, measurer: Measurer, end: float) -> None:
        rng, runs, draws = random.Random(0), 0, 0
        while runs < _MOST_RUNS and len(self._hanging) < _MOST_TIMEOUTS:
            if not self._waiting:
                if not self._knobs or draws >= (
                    _DRAWS if self.successes else _DRAWS_BEFORE_GIVING_UP
                ):
                    return
                self._waiting.extend(self._drawn(rng) for _ in range(_DRAWS))
                draws += _DRAWS
            count = min(len(self._waiting), measurer.capacity, _DRAWS)
            points = [self._waiting.popleft() for _ in range(count)]
            jobs = [Probe(subject, self._template, self._branch, point) for point in points]
            for point, outcome in zip(points, measurer.probe(jobs, end), strict=True):
                if outcome is None:
                    return
                self._take_in(point, outcome)
            runs += count

    def _drawn(self, rng: random.Random) -> Point:
        def values(knob: Declared) -> list[Any]:
            return [v for v in knob.values if (knob.name, v) not in self._hanging] or knob.values

        return {name: rng.choice(values(knob)) for name, knob in self._knobs.items()}

    def _take_in(self, point: Point, outcome: Outcome) -> None:
        if isinstance(outcome.value, Failure):
            self._failures.append(outcome)
            if "timeout" in outcome.value.kind:
                self._hanging.append(next(reversed(point.items()), ("", None)))
        else:
            self.successes.append(outcome.value)
        for knob in (report for report in outcome.reports if isinstance(report, Declared)):
            if (known := self._knobs.get(knob.name)) is None:
                self._knobs[knob.name] = knob
                others = [value for value in knob.values if value != knob.start]
                tried = _spread(others, _CHOICES if knob.kind == "choice" else _OTHERS)
                self._waiting.extend(point | {knob.name: value} for value in tried)
            elif knob.kind == "choice":
                values = list(dict.fromkeys([*known.values, *knob.values]))
                self._knobs[knob.name] = known._replace(values=values)
            elif len(knob.values) > len(known.values):
                # The loop's extent depends on another knob, so keep the longest list of splits.
                # Each run uses the nearest split that fits.
                self._knobs[knob.name] = knob

    def sketch(self, kernel: str) -> Sketch:
        if not self.successes:
            raise TunebookError(self._why_nothing(kernel))
        used = {name for success in self.successes for name in success.knobs}
        knobs = [k for k in self._knobs.values() if k.kind != "sample" or k.name in used]
        values, first = {knob.name: knob.values for knob in knobs}, self.successes[0].knobs
        start = {k.name: nearest_of(k.values, first.get(k.name, k.start)) for k in knobs}
        # The name includes a hash, so that an edited template does not inherit the old one's
        # trials.
        programs = sorted({success.program for success in self.successes})
        digest = hashlib.sha256(repr((values, programs)).encode()).hexdigest()[:8]
        name = f"{self._template.name}-{digest}"
        return Templated(self._template, self._branch, name, values, start)

    def _why_nothing(self, kernel: str) -> str:
        space = f"the space {self._template.name}"
        if not self._failures:
            return f"the time ran out before {space} had run once"
        first, count = self._failures[0], len(self._failures)
        details = [report.text for report in first.reports if isinstance(report, Traceback)]
        where = f" at all {count} points that were tried" if count > 1 else ""
        return f"{space} fails for the kernel {kernel}{where}:\n{(details or [first.value])[0]}"


def _spread(values: list[Any], count: int) -> list[Any]:
    """Return up to ``count`` values, evenly from the first to the last."""
    if len(values) <= count:
        return values
    return [values[number * (len(values) - 1) // (count - 1)] for number in range(count)]
