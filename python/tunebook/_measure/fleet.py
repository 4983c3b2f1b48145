"""The devices that a tracker has under one key. The tracker decides which gets each job."""

import math
import threading
import time
from concurrent.futures import Future
from dataclasses import replace

from tunebook._errors import TunebookError
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import FIRST_CALL, LOST, CountThreads, Failure, Outcome, Race, RunModel
from tunebook._measure.pool import Pool
from tunebook._measure.tracker import Tracker

_MOST_JOBS = 1024
# A candidate is blamed once it has hung or crashed this often; a job is tried this often in all.
_STRIKES, _ATTEMPTS = 2, 8
_RECOUNT_S = 2.0
# Long enough for a board to restart.
ABSENCE_S = 120.0


class Fleet:
    def __init__(self, server: Forkserver, tracker: Tracker) -> None:
        self.tracker, self.size = tracker, tracker.count_devices()
        self.pool = Pool(server, _MOST_JOBS, "run", threads=0)
        #: Jobs that had to be tried again.
        self.retries = 0
        self._counting = threading.Lock()
        self._counted = self._seen = time.monotonic()
        self._absence = ""

    @property
    def slots(self) -> int:
        """A few jobs beyond the devices wait at the tracker, so that no device waits for us."""
        return self.size + math.ceil(self.size / 4)

    def threads(self, deadline: float) -> int:
        """Return the threads that a device runs kernels on, unless it is told otherwise."""
        outcome = self._do(CountThreads(self.tracker), 10.0, deadline)
        if outcome is None:
            raise TunebookError(f"the time ran out while waiting for a device of {self.tracker}")
        if isinstance(outcome.value, Failure):
            raise TunebookError(f"a device of {self.tracker} fails: {outcome.value.detail}")
        return int(outcome.value)

    def submit(self, job: Race, deadline: float) -> Future[Outcome | None]:
        job = replace(job, tracker=self.tracker)
        return self.pool.waiters.submit(self._do, job, job.timing.run_timeout_s, deadline)

    def run(self, job: RunModel) -> Outcome:
        """A lone device gets no second try, since the user would wait for it to come back."""
        outcome = self._do(job, job.timeout_s, math.inf, min(_STRIKES, self.size))
        assert outcome is not None
        return outcome

    def _do(
        self,
        job: Race | CountThreads | RunModel,
        timeout_s: float,
        deadline: float,
        most_strikes: int = _STRIKES,
    ) -> Outcome | None:
        """A dead device looks just like a kernel that hangs or crashes, except on a second try."""
        strikes = 0
        for _ in range(_ATTEMPTS):
            self._recount()
            outcome = self.pool.do(job, timeout_s, deadline, self._recount)
            if outcome is None or not isinstance(failure := outcome.value, Failure):
                return outcome
            if failure.kind == "run timeout":
                strikes += FIRST_CALL in outcome.reports
            elif failure.kind in (LOST, "crash"):
                strikes += outcome.reports[-1:] == [FIRST_CALL]
                outcome.value = Failure("crash", "its first call ended the session on the device")
            else:
                return outcome
            if strikes == most_strikes:
                return outcome
            self.retries += 1
        raise TunebookError(
            f"the devices of {self.tracker} failed {_ATTEMPTS} times in a row: {failure.detail}"
        )

    def _recount(self) -> None:
        """Notice devices that come and go, and raise once there has long been none."""
        if time.monotonic() > self._counted + _RECOUNT_S and self._counting.acquire(False):
            try:
                self.size = self.tracker.count_devices()
                self._seen, self._absence = time.monotonic(), ""
            except TunebookError as error:
                self._absence = str(error)
            finally:
                self._counted = time.monotonic()
                self._counting.release()
        if self._absence and time.monotonic() > self._seen + ABSENCE_S:
            raise TunebookError(f"no device for {ABSENCE_S:g} s, as {self._absence}")
