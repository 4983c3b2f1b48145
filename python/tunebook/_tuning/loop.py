"""The tuning loop: ask for candidates, measure them, and give each result to its task."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from tunebook._measure.jobs import LOST, Failure, Outcome
from tunebook._measure.measurer import Measurer
from tunebook._records.database import Database, Trial
from tunebook._tuning.leaderboard import Candidate
from tunebook._tuning.measurements import Measurement, Measurements, Request
from tunebook._tuning.sketch_search import Proposal

_log = logging.getLogger(__name__)


class Loop:
    """Measures the requested candidates. Nothing else writes trials to the database."""

    def __init__(
        self, measurer: Measurer, database: Database, started: float | None = None
    ) -> None:
        self._measurer, self._database = measurer, database
        self._started = time.monotonic() if started is None else started
        self._under_way = Measurements(measurer)
        #: The trials that it has stored, and the reasons of those that failed.
        self.trials = 0
        self.failures: Counter[str] = Counter()
        self.warnings: list[str] = []

    def run(
        self, ask: Callable[[int], Sequence[Request]], progress: Callable[[], None] = lambda: None
    ) -> None:
        """Go on until ``ask`` has nothing more and nothing is under way.

        ``ask(room)`` returns up to ``room`` requests. It may return none while it awaits results.
        """
        while (requests := ask(self._under_way.room)) or self._under_way:
            self._under_way.start(requests)
            has_news = False
            for measurement in self._under_way.finished(waits=not requests):
                self._tell(measurement)
                has_news = True
            if has_news:
                progress()

    def run_all(
        self, requests: Sequence[Request], progress: Callable[[], None] = lambda: None
    ) -> None:
        """Measure requests that are all known beforehand."""
        waiting = list(reversed(requests))
        self.run(lambda room: [waiting.pop() for _ in range(min(room, len(waiting)))], progress)

    def _tell(self, measurement: Measurement) -> None:
        task, schedule = measurement.request.task, measurement.request.schedule
        result = measurement.result
        if measurement.reference_failure:
            task.tell_unmeasurable(measurement.reference_failure)
        if isinstance(schedule, Candidate):
            self._tell_stored(measurement, schedule)
        elif measurement.is_repeat and measurement.digest:
            task.tell_repeat(schedule, measurement.digest)
        elif result is None:
            # A candidate that the deadline interrupts does not count as a trial.
            task.search.put_back(schedule)
        elif isinstance(result, Failure) and result.kind == LOST:
            task.tell_lost(schedule, measurement.digest)
        else:
            trial = self._trial(measurement, schedule, result)
            self._database.append(task.number, trial)
            self.trials += 1
            self._tell_trial(measurement, schedule, trial)

    def _tell_trial(self, measurement: Measurement, proposal: Proposal, trial: Trial) -> None:
        task, result, measurer = measurement.request.task, measurement.result, self._measurer
        built, timed = measurement.built or Outcome(), measurement.timed or Outcome()
        took_s = built.wall_s / measurer.builders + timed.wall_s / measurer.devices
        task.tell(proposal, trial, measurement.race, took_s)
        task.leaderboard.prune(self._under_way.rivals)
        if isinstance(result, Failure):
            self.failures[str(result)] += 1
        outcome = f"{fmean(trial.run_secs):.3g} s" if trial.run_secs else result
        _log.debug("%s: %s of %s: %s", task.name, proposal.origin, proposal.sketch.name, outcome)

    def _tell_stored(self, measurement: Measurement, candidate: Candidate) -> None:
        """Handle a stored record that was built and timed again. It does not count as a trial."""
        task, result = measurement.request.task, measurement.result
        if measurement.race:
            task.tell_stored(candidate, measurement.race)
        elif isinstance(result, Failure) and result.kind != LOST:
            task.leaderboard.remove(candidate)
            place = f" at {candidate.place}" if candidate.place else ""
            self.warnings.append(f"the record of {task.name}{place} fails: {result}")

    def _trial(
        self, measurement: Measurement, proposal: Proposal, result: Failure | list[list[float]]
    ) -> Trial:
        task, race, scheduled = measurement.request.task, measurement.race, measurement.scheduled
        built, timed = measurement.built or Outcome(), measurement.timed or Outcome()
        notes = replace(
            measurement.request.notes,
            kernel=task.name,
            weight=task.kernel.weight,
            flops=task.flops,
            origin=proposal.origin,
            sketch=proposal.sketch.name,
            point=proposal.point,
            knobs=scheduled.knobs if scheduled else None,
            program=measurement.digest,
            threads=self._measurer.threads,
            key=self._measurer.key,
            vector_math=task.subject.vector_math,
            timing=task.timing,
            elapsed_s=round(time.monotonic() - self._started, 3),
            build_s=round(built.wall_s, 4),
            check_s=round(timed.check_s, 4),
            timing_s=round(max(0, timed.wall_s - timed.check_s), 4),
            steady_s=fmean(race.steady_samples) if race else None,
            reason=str(result) if isinstance(result, Failure) else None,
        )
        trace, args_info = (scheduled.trace, scheduled.args_info) if scheduled else (None, None)
        run_secs = tuple(race.samples) if race else ()
        return Trial(trace, run_secs, task.target, args_info, notes.updated(proposal.notes))
