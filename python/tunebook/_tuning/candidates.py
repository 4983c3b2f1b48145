"""A schedule that has a record and has not failed, as a tuning run knows it."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from tunebook._records.database import Trial
from tunebook._schedules.backends import Point, Sketch


class Candidate:
    def __init__(self, trial: Trial, *, is_ours: bool, scaled: list[float]) -> None:
        #: Its record less the trace, which as Python's lists would fill the memory of a long run.
        self.trial = replace(trial, trace=None)
        self._trace = zlib.compress(json.dumps(trial.trace).encode(), 1)
        #: Whether we made the record for this very target, and so may give it new times.
        self.is_ours = is_ours
        self.scale(scaled)
        #: The times that the record should have when the run ends.
        self.times = list(trial.run_secs)
        self.library: str | None = None
        #: Its sketch and point, if it was tried in this run.
        self.made: tuple[Sketch, Point] | None = None

    def scale(self, samples: list[float]) -> None:
        """Set its samples, less the drift that its rival showed. They only guide the search."""
        self.scaled, self.cost = samples, fmean(samples)

    @property
    def trace(self) -> Any:
        return json.loads(zlib.decompress(self._trace))

    @property
    def notes(self) -> dict[str, Any]:
        return self.trial.notes or {}

    def drift(self, samples: Sequence[float]) -> float:
        """Return how much slower than usual it ran, given its samples beside a challenger."""
        return fmean(samples) / self.cost

    def keep_if_lower(self, times: Sequence[float]) -> None:
        """Keep the best one's fastest times, so that drift cannot hand its place to another."""
        if self.is_ours and len(times) > 1 and fmean(times) < fmean(self.times):
            self.times = list(times)
