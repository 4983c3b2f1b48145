"""Moves candidates through building and timing, and keeps every worker and device busy.

On this machine a batch is built, and then timed while the builders rest. With remote devices the
two overlap, and many challengers race at once, each against its kernel's best at the time.
"""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from tunebook._measure.jobs import Build, Duplicate, Failure, Outcome, Race, Scheduled
from tunebook._measure.measurer import Measurer
from tunebook._tuning.candidates import Candidate
from tunebook._tuning.task import Task

# Libraries that are kept for the finals: this many of a kernel's best, within this factor.
_KEPT, _CONTENDING = 8, 1.25


@dataclass(eq=False)
class Entry:
    """A candidate on its way."""

    task: Task
    job: Build
    deadline: float
    #: Called at the end. With no ``built``, or neither a failure nor ``timed``, time ran out.
    finish: Callable[["Entry"], None]
    #: Whether a program that has been tried already needs no second timing.
    skips_repeats: bool = False
    built: Outcome | None = None
    timed: Outcome | None = None
    #: Whom it was timed beside.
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
        return self.skips_repeats and self.digest in self.task.known

    @property
    def result(self) -> Outcome | None:
        has_failed = self.built and isinstance(self.built.value, Failure)
        return self.built if has_failed else self.timed


class Pipeline:
    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
        self._building: dict[Future[Outcome | None], Entry] = {}
        self._racing: dict[Future[Outcome | None], Entry] = {}
        self._ready: list[Entry] = []
        self._rivals: Counter[Candidate | None] = Counter()

    def __len__(self) -> int:
        return len(self._building) + len(self._ready) + len(self._racing)

    @property
    def room(self) -> int:
        return max(0, self._measurer.capacity - len(self))

    def start(self, entry: Entry) -> None:
        self._building[self._measurer.build(entry.job, entry.deadline)] = entry

    def advance(self, *, waits: bool) -> None:
        """Take in what has finished, first waiting for something if asked; or all, if local."""
        if self._measurer.fleet is None:
            self.drain()
        else:
            self._step(None if waits else 0)

    def drain(self) -> None:
        if self._measurer.fleet is None:
            wait(self._building)
        while len(self):
            self._step(None)

    def _step(self, timeout_s: float | None) -> None:
        wait([*self._building, *self._racing], timeout_s, FIRST_COMPLETED)
        for future in [future for future in self._building if future.done()]:
            entry = self._building.pop(future)
            entry.built = future.result()
            self._measurer.server.require_room(entry.built)
            self._ready.append(entry)
        for future in [future for future in self._racing if future.done()]:
            entry = self._racing.pop(future)
            self._rivals -= Counter([entry.rival])
            entry.timed = future.result()
            if self._needs_rematch(entry):
                self._ready.insert(0, entry)
            else:
                self._finish(entry)
        self._dispatch()

    def _dispatch(self) -> None:
        for entry in list(self._ready):
            task = entry.task
            if len(self._racing) >= self._measurer.slots:
                return
            if entry.built is None or entry.built.value is not None or entry.is_repeat:
                self._ready.remove(entry)
                self._finish(entry)
            # Until a kernel has a best to be timed beside, its candidates go one at a time.
            elif task.best or all(other.task is not task for other in self._racing.values()):
                self._ready.remove(entry)
                entry.rival = task.best
                self._rivals[entry.rival] += 1
                rival = (str(task.best.library),) if task.best else ()
                job = Race(task.subject, (entry.job.library, *rival), self._measurer.timing, True)
                self._racing[self._measurer.race(job, entry.deadline)] = entry

    def _needs_rematch(self, entry: Entry) -> bool:
        """Tell whether a challenger may beat a best that has changed since its race began."""
        best, rival, timed = entry.task.best, entry.rival, entry.timed
        if timed is None or isinstance(timed.value, Failure) or best is rival:
            return False
        assert best is not None
        assert rival is not None
        return fmean(timed.value[0]) / rival.drift(timed.value[1]) < best.cost

    def _finish(self, entry: Entry) -> None:
        entry.finish(entry)
        if all(candidate.library != entry.job.library for candidate in entry.task.built):
            Path(entry.job.library).unlink(missing_ok=True)

    def prune(self, task: Task) -> None:
        """Delete the libraries that neither a race nor the finals will need."""
        for place, candidate in enumerate(sorted(task.built, key=lambda c: c.cost)):
            is_needed = candidate in (task.best, task.default) or candidate in self._rivals
            is_close = task.best and candidate.cost < _CONTENDING * task.best.cost
            if not is_needed and not (is_close and place < _KEPT):
                Path(str(candidate.library)).unlink(missing_ok=True)
                candidate.library = None
                task.built.remove(candidate)
