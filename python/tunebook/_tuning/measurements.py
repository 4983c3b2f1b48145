"""Moves candidates through building and timing, and keeps every worker and device busy.

On this machine a batch is built, and then timed while the builders rest. With remote devices the
two overlap, and many challengers race at once, each against its kernel's best at the time.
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


@dataclass(frozen=True)
class Request:
    """A schedule to build, check and time: a new proposal, or a record that is stored already."""

    task: Task
    schedule: Proposal | Candidate
    #: On the monotonic clock.
    deadline: float
    #: What the asker knows of the trial, to be stored with it.
    notes: TrialNotes = field(default_factory=TrialNotes)

    @property
    def skips_repeats(self) -> bool:
        """Whether a program that has been tried already needs no second timing."""
        return isinstance(self.schedule, Proposal) and self.schedule.origin != "replay"


@dataclass(eq=False)
class Measurement:
    """A request, and what has come of it so far."""

    request: Request
    library: str
    #: Why its kernel has no reference data, without which nothing is built.
    reference_failure: Failure | None = None
    built: Outcome | None = None
    timed: Outcome | None = None
    #: The best candidate of the time, which it was timed beside.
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
        """Two points under way together can turn out to be one program."""
        return self.request.skips_repeats and self.digest in self.request.task.tally.known

    @property
    def result(self) -> Failure | list[list[float]] | None:
        """A failure, or its samples and then its rival's. None if it was never raced."""
        if self.built and isinstance(self.built.value, Failure):
            return self.built.value
        return self.timed.value if self.timed else None

    @property
    def race(self) -> RaceResult | None:
        """Its times, unless it failed or was never timed."""
        if not isinstance(samples := self.result, list):
            return None
        return RaceResult(self.library, samples[0], self.rival, samples[-1])


class Measurements:
    """Those that are under way. Each is being built, waiting for a device, or racing."""

    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
        self._building: dict[Future[Outcome | None], Measurement] = {}
        self._waiting: list[Measurement] = []
        self._racing: dict[Future[Outcome | None], Measurement] = {}
        #: For each task whose reference data has been made, None; or else why that failed.
        self._references: dict[Task, Failure | None] = {}

    def __len__(self) -> int:
        return len(self._building) + len(self._waiting) + len(self._racing)

    @property
    def room(self) -> int:
        return max(0, self._measurer.capacity - len(self))

    @property
    def rivals(self) -> list[Candidate]:
        """The candidates whose libraries a race is using."""
        return [racing.rival for racing in self._racing.values() if racing.rival]

    def start(self, requests: Sequence[Request]) -> None:
        self._make_references(requests)
        tasks = {request.task for request in requests if request.skips_repeats}
        known = {task: frozenset(task.tally.known) for task in tasks}
        for request in requests:
            task, schedule, library = request.task, request.schedule, self._measurer.new_library()
            measurement = Measurement(request, library, self._references.get(task))
            if task not in self._references or measurement.reference_failure:
                self._waiting.append(measurement)
                continue
            if isinstance(schedule, Candidate):
                job = Build(task.subject, library, trace=schedule.trace)
            else:
                repeats = known[task] if request.skips_repeats else frozenset()
                job = Build(task.subject, library, schedule.sketch, schedule.point, known=repeats)
            self._building[self._measurer.build(job, request.deadline)] = measurement

    def _make_references(self, requests: Sequence[Request]) -> None:
        tasks = list(dict.fromkeys(r.task for r in requests if r.task not in self._references))
        if not tasks:
            return
        jobs = [MakeReference(task.subject) for task in tasks]
        outcomes = self._measurer.make_references(jobs, min(r.deadline for r in requests))
        for task, outcome in zip(tasks, outcomes, strict=True):
            if outcome is not None:
                has_failed = isinstance(outcome.value, Failure)
                self._references[task] = outcome.value if has_failed else None

    def finished(self, *, waits: bool) -> Iterator[Measurement]:
        """Yield those that have ended, first waiting for one if asked. On this machine, yield all.

        The caller takes in each before the next race starts, so that it is against the newest best.
        """
        if self._measurer.is_remote:
            yield from self._step(None if waits else 0)
            return
        wait(self._building)
        while self:
            yield from self._step(None)

    def _step(self, timeout_s: float | None) -> Iterator[Measurement]:
        wait([*self._building, *self._racing], timeout_s, FIRST_COMPLETED)
        for future in [future for future in self._building if future.done()]:
            measurement = self._building.pop(future)
            measurement.built = future.result()
            self._measurer.require_room(measurement.built)
            self._waiting.append(measurement)
        for future in [future for future in self._racing if future.done()]:
            measurement = self._racing.pop(future)
            measurement.timed = future.result()
            if _needs_rematch(measurement):
                self._waiting.insert(0, measurement)
            else:
                yield from _handed_over(measurement)
        for measurement in list(self._waiting):
            if len(self._racing) >= self._measurer.slots:
                break
            built = measurement.built
            if built is None or built.value is not None or measurement.is_repeat:
                self._waiting.remove(measurement)
                yield from _handed_over(measurement)
            elif self._can_race(measurement.request.task):
                self._waiting.remove(measurement)
                self._race(measurement)

    def _can_race(self, task: Task) -> bool:
        """Until a kernel has a best to be timed beside, its candidates go one at a time."""
        is_racing = any(other.request.task is task for other in self._racing.values())
        return task.leaderboard.best is not None or not is_racing

    def _race(self, measurement: Measurement) -> None:
        task = measurement.request.task
        measurement.rival = rival = task.leaderboard.best
        libraries = (measurement.library, str(rival.library)) if rival else (measurement.library,)
        job = Race(task.subject, libraries, self._measurer.timing, is_challenge=True)
        self._racing[self._measurer.race(job, measurement.request.deadline)] = measurement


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
