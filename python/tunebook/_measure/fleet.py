"""The devices that a tracker has under one key. The tracker decides which gets each job."""

import math
import threading
import time
from concurrent.futures import Future
from dataclasses import replace

from tunebook._errors import TunebookError
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import (
    FIRST_CALL,
    LOST,
    SERVER_SURVIVES,
    CountThreads,
    Failure,
    Outcome,
    Race,
    RunModel,
)
from tunebook._measure.pool import Pool
from tunebook._measure.tracker import Tracker
from tunebook._units import counted

_MOST_JOBS = 1024
# The most attempts at a job whose device is lost before any of its code has run.
_ATTEMPTS = 8
_RECOUNT_S = 2.0


class Fleet:
    """Runs jobs on remote devices, and decides whether a lost device is the job's fault.

    The run ends when there has been no device for ``absence_s``, which lets a board restart.
    """

    def __init__(self, server: Forkserver, tracker: Tracker, absence_s: float = 120.0) -> None:
        self.tracker, self.size = tracker, tracker.count_devices()
        self.pool = Pool(server, _MOST_JOBS, "run", threads=0)
        self._absence_s = absence_s
        # How many jobs were retried, and how many were not because they may have crashed TVM's
        # server.
        self._repeated = self._not_repeated = 0
        self._counting = threading.Lock()
        self._counted = self._seen = time.monotonic()
        self._absence = ""

    @property
    def slots(self) -> int:
        """A few jobs beyond the devices wait at the tracker, so that no device waits for us."""
        return self.size + math.ceil(self.size / 4)

    @property
    def warnings(self) -> list[str]:
        messages = []
        if self._repeated:
            times = counted(self._repeated, "time")
            messages.append(f"a job lost its device or got no answer, and was repeated ({times})")
        if self._not_repeated:
            messages.append(
                f"{counted(self._not_repeated, 'job')} lost the device or got no answer while a "
                "kernel ran, and got no second try, since a crash stops TVM's own RPC server. "
                "`tunebook serve` survives crashes"
            )
        return messages

    def threads(self, deadline: float) -> int:
        """Return the threads that a device runs kernels on, unless it is told otherwise."""
        outcome = self._do(CountThreads(self.tracker), 10.0, deadline)
        if outcome is None:
            raise TunebookError(
                f"the time ran out while waiting for a device of {self.tracker}. "
                "Give more --time, or add a device."
            )
        if isinstance(outcome.value, Failure):
            raise TunebookError(f"a device of {self.tracker} fails: {outcome.value.detail}")
        return int(outcome.value)

    def submit(self, job: Race, deadline: float) -> Future[Outcome | None]:
        job = replace(job, tracker=self.tracker)
        return self.pool.waiters.submit(self._do, job, job.timing.run_timeout_s, deadline)

    def run(self, job: RunModel) -> Outcome:
        outcome = self._do(job, job.timeout_s, math.inf)
        assert outcome is not None
        return outcome

    def _do(
        self, job: Race | CountThreads | RunModel, timeout_s: float, deadline: float
    ) -> Outcome | None:
        """Run a job, and retry it if the device may be at fault.

        Only a second try tells a dead device from a kernel that hangs or crashes.
        """
        had_second_try = False
        for _ in range(_ATTEMPTS):
            self._recount()
            outcome = self.pool.do(job, timeout_s, deadline, self._recount)
            if outcome is None or not isinstance(failure := outcome.value, Failure):
                return outcome
            if failure.kind not in (LOST, "crash", "run timeout"):
                return outcome
            if FIRST_CALL in outcome.reports:
                if had_second_try or not self._may_try_again(job, outcome):
                    self._not_repeated += not had_second_try
                    outcome.value = _verdict(job, outcome, had_second_try)
                    return outcome
                had_second_try = True
            self._repeated += 1
        raise TunebookError(
            f"the devices of {self.tracker} failed {_ATTEMPTS} times in a row: {failure.detail}"
        )

    def _may_try_again(self, job: Race | CountThreads | RunModel, outcome: Outcome) -> bool:
        """Tell whether to retry a job that lost its device after its code began to run.

        A crash stops TVM's own RPC server, so a retry there could take down a second device.
        """
        survives = SERVER_SURVIVES in outcome.reports
        if isinstance(job, RunModel):
            # A model's session has no time limit, so a timeout cannot have stopped the server. With
            # only one device, a retry would wait for that same device.
            return self.size > 1 and (survives or outcome.value.kind == "run timeout")
        return survives

    def _recount(self) -> None:
        """Count the devices again, and raise if there has been none for ``absence_s``."""
        if time.monotonic() > self._counted + _RECOUNT_S and self._counting.acquire(False):
            try:
                self.size = self.tracker.count_devices()
                self._seen, self._absence = time.monotonic(), ""
            except TunebookError as error:
                self._absence = str(error)
            finally:
                self._counted = time.monotonic()
                self._counting.release()
        if self._absence and time.monotonic() > self._seen + self._absence_s:
            raise TunebookError(f"no device for {self._absence_s:g} s, as {self._absence}")


def _verdict(job: Race | CountThreads | RunModel, outcome: Outcome, was_twice: bool) -> Failure:
    """Classify the failure of a job that lost its device after its code began to run."""
    failure: Failure = outcome.value
    in_first_call = outcome.reports[-1] == FIRST_CALL
    if isinstance(job, Race) and not (was_twice or in_first_call):
        # The kernel survived its first call, so one lost device does not prove that it is at fault.
        return Failure(LOST, failure.detail)
    if failure.kind == "run timeout":
        return failure
    when = "during its first call" if in_first_call else "while it was being timed"
    twice = ", on a second try too" if was_twice else ""
    return Failure("crash", f"the session on the device ended {when}{twice}")
