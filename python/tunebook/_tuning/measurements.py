"""Moves candidates through building and timing, and keeps every worker and device busy.

On this machine candidates are timed in the order that they were asked for, so that a seeded search
repeats. Builders work ahead of a slow build, and are paused for each race. With remote devices many
challengers race at once, each against its kernel's best at the time.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from tunebook._measure.jobs import (
    Build,
    Duplicate,
    Failure,
    MakeReference,
    Outcome,
    Race,
    Scheduled,
)
from tunebook._measure.measurer import Measurer
from tunebook._records.notes import TrialNotes
from tunebook._tuning.leaderboard import Candidate, RaceResult
from tunebook._tuning.sketch_search import Proposal
from tunebook._tuning.task import Task

# While a slow build blocks the queue, up to this many times the usual candidates may be under way.
_AHEAD = 6


@dataclass(frozen=True)
class Request:
    """A schedule to build, check and time: a new proposal, or a record that is stored already."""

    task: Task
    schedule: Proposal | Candidate
    #: On the monotonic clock.
    deadline: float
    #: The caller's notes on the trial, to be stored with it.
    notes: TrialNotes = field(default_factory=TrialNotes)
    #: How long after the deadline it may still be timed, if it was built by then.
    grace_s: float = 0.0

    @property
    def skips_repeats(self) -> bool:
        """Whether a program that has been tried already needs no second timing."""
        return isinstance(self.schedule, Proposal) and self.schedule.origin != "replay"


@dataclass(eq=False)
class Measurement:
    """A request and its results so far."""

    request: Request
    library: str
    #: Why its kernel has no reference data, without which nothing is timed.
    reference_failure: Failure | None = None
    #: Whether the job that makes the reference data has ended, and whether it gave no data.
    knows_reference: bool = False
    is_abandoned: bool = False
    built: Outcome | None = None
    timed: Outcome | None = None
    #: The candidate that was the best when its race began.
    rival: Candidate | None = None

    @property
    def scheduled(self) -> Scheduled | None:
        reports = self.built.reports if self.built else ()
        return next((report for report in reports if isinstance(report, Scheduled)), None)

    @property
    def digest(self) -> str | None:
        if self.built and isinstance(self.built.value, Duplicate):
            return self.built.value.digest
        return self.scheduled.program if self.scheduled else None

    @property
    def is_repeat(self) -> bool:
        """Whether its program was tried already, perhaps by a point that was built alongside."""
        return self.request.skips_repeats and self.digest in self.request.task.tally.known

    @property
    def needs_race(self) -> bool:
        is_built = self.built is not None and self.built.value is None
        return is_built and not self.is_abandoned and not self.is_repeat

    @property
    def result(self) -> Failure | list[list[float]] | None:
        """A failure, or its samples and then its rival's. None if it was never raced."""
        if self.built and isinstance(self.built.value, Failure) and not self.is_abandoned:
            return self.built.value
        return self.timed.value if self.timed else None

    @property
    def race(self) -> RaceResult | None:
        """Its times, unless it failed or was never timed."""
        if not isinstance(samples := self.result, list):
            return None
        return RaceResult(self.library, samples[0], self.rival, samples[-1])


class Measurements:
    """The measurements under way. Each is being built, waiting for a device, or racing."""

    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
        self._building: dict[Future[Outcome | None], Measurement] = {}
        #: Measurements that have not begun to race, the oldest first. Some are still being built.
        self._waiting: list[Measurement] = []
        self._racing: dict[Future[Outcome | None], Measurement] = {}
        #: The job that makes each task's reference data.
        self._references: dict[Task, Future[Outcome | None]] = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._racing)

    @property
    def room(self) -> int:
        capacity = self._measurer.capacity
        if self._measurer.is_remote:
            return max(0, capacity - len(self))
        return max(0, min(capacity - len(self._building), _AHEAD * capacity - len(self)))

    @property
    def rivals(self) -> list[Candidate]:
        """The candidates whose libraries a race is using."""
        return [racing.rival for racing in self._racing.values() if racing.rival]

    def start(self, requests: Sequence[Request]) -> None:
        tasks = {request.task for request in requests if request.skips_repeats}
        known = {task: frozenset(task.tally.known) for task in tasks}
        for request in requests:
            task, schedule, library = request.task, request.schedule, self._measurer.new_library()
            reference = self._references.get(task)
            if reference is None or (reference.done() and reference.result() is None):
                making = MakeReference(task.subject)
                self._references[task] = self._measurer.make_reference(making, request.deadline)
            measurement = Measurement(request, library)
            self._waiting.append(measurement)
            self._take_reference(measurement)
            if measurement.reference_failure:
                continue
            if isinstance(schedule, Candidate):
                job = Build(task.subject, library, trace=schedule.trace)
            else:
                repeats = known[task] if request.skips_repeats else frozenset()
                job = Build(task.subject, library, schedule.sketch, schedule.point, known=repeats)
            self._building[self._measurer.build(job, request.deadline)] = measurement

    def finished(self, *, waits: bool) -> Iterator[Measurement]:
        """Yield the finished measurements. With ``waits``, first wait for a job to end.

        The caller handles each result before the next race starts, so every race is against the
        newest best. No local race is left running, since the caller's own work would disturb it.
        """
        if self._measurer.builds_in_batches:
            wait([*self._building, *self._references.values()])
        yield from self._step(None if waits else 0)
        while self._racing and not self._measurer.is_remote:
            yield from self._step(None)

    def _step(self, timeout_s: float | None) -> Iterator[Measurement]:
        if self._racing and not self._measurer.is_remote:
            wait(self._racing)
        elif not any(self._next_up()):
            tasks = {one.request.task for one in self._waiting if not one.knows_reference}
            lacking = [self._references[task] for task in tasks]
            wait([*self._building, *self._racing, *lacking], timeout_s, FIRST_COMPLETED)
        for future in [future for future in self._building if future.done()]:
            measurement = self._building.pop(future)
            self._measurer.require_room(built := future.result())
            measurement.built = built
        for future in [future for future in self._racing if future.done()]:
            measurement = self._racing.pop(future)
            measurement.timed = future.result()
            if _needs_rematch(measurement):
                self._waiting.insert(0, measurement)
            else:
                yield from _handed_over(measurement)
        for measurement in self._waiting:
            if not measurement.knows_reference:
                self._take_reference(measurement)
        while ready := next(self._next_up(), None):
            self._waiting.remove(ready)
            if ready.needs_race:
                self._race(ready)
            else:
                yield from _handed_over(ready)

    def _next_up(self) -> Iterator[Measurement]:
        """Yield the measurements that are ready to race, or that need no race."""
        building = set(self._building.values())
        if len(self._racing) < self._measurer.slots:
            for one in self._waiting if self._measurer.is_remote else self._waiting[:1]:
                is_ready = one.knows_reference and one not in building
                if is_ready and (not one.needs_race or self._can_race(one.request.task)):
                    yield one

    def _take_reference(self, measurement: Measurement) -> None:
        reference = self._references[measurement.request.task]
        if not reference.done():
            return
        outcome, measurement.knows_reference = reference.result(), True
        self._measurer.require_room(outcome)
        if outcome is None or isinstance(outcome.value, Failure):
            measurement.is_abandoned = True
            measurement.reference_failure = outcome.value if outcome else None

    def _can_race(self, task: Task) -> bool:
        """Until a kernel has a best to race against, its candidates are timed one at a time."""
        is_racing = any(other.request.task is task for other in self._racing.values())
        return task.leaderboard.best is not None or not is_racing

    def _race(self, measurement: Measurement) -> None:
        task = measurement.request.task
        measurement.rival = rival = task.leaderboard.best
        libraries = (measurement.library, str(rival.library)) if rival else (measurement.library,)
        job = Race(task.subject, libraries, self._measurer.timing, is_challenge=True)
        deadline = measurement.request.deadline + measurement.request.grace_s
        self._racing[self._measurer.race(job, deadline)] = measurement


def _needs_rematch(measurement: Measurement) -> bool:
    """Tell whether a challenger may beat a best that has changed since its race began."""
    best, race = measurement.request.task.leaderboard.best, measurement.race
    if race is None or best is None or best is measurement.rival:
        return False
    return fmean(race.steady_samples) < best.cost


def _handed_over(measurement: Measurement) -> Iterator[Measurement]:
    """Yield a measurement, and then delete its library unless the leaderboard has kept it."""
    yield measurement
    if not measurement.request.task.leaderboard.keeps(measurement.library):
        Path(measurement.library).unlink(missing_ok=True)
