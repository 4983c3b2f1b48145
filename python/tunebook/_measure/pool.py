"""Starts workers and gives them jobs. A crash or a timeout is returned as a ``Failure``."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import GRACE_S, LINKING, Allow, Failure, Outcome, SetupError

# TVM leaks a little with every build, so a worker is replaced after this many jobs.
_JOBS_PER_WORKER = 200
_WATCH_S = 1.0
# A linker is a separate process that we do not stop, so a pause waits this long for it to finish.
_LINKING_S = 0.2


class _Worker:
    def __init__(self, server: Forkserver) -> None:
        self.pid, self.connection = server.fork()
        self.jobs_done = 0
        self.is_linking = False

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)


class Pool:
    """Workers for one activity, such as "build" or "run". They start when first needed."""

    def __init__(self, server: Forkserver, size: int, activity: str, threads: int) -> None:
        self.size, self.threads = size, threads
        self._server, self._activity = server, activity
        self._idle: list[_Worker] = []
        #: Guards the three below, and announces their changes.
        self._state = threading.Condition()
        self._busy: set[_Worker] = set()
        self._paused_at: float | None = None
        self._paused_s = 0.0
        #: A thread for each job under way, which does nothing but wait for its worker.
        self.waiters = ThreadPoolExecutor(size)

    def submit(self, job: Any, timeout_s: float, deadline: float) -> Future[Outcome | None]:
        return self.waiters.submit(self.do, job, timeout_s, deadline)

    def run(self, jobs: Sequence[Any], timeout_s: float, deadline: float) -> list[Outcome | None]:
        futures = [self.submit(job, timeout_s, deadline) for job in jobs]
        return [future.result() for future in futures]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Suspend the workers in the middle of their jobs. Their timeouts are suspended too."""
        stopped: set[_Worker] = set()

        def stop(workers: set[_Worker]) -> None:
            stopped.update(workers)
            for worker in workers:
                worker.signal(signal.SIGSTOP)

        with self._state:
            self._state.wait_for(lambda: self._paused_at is None)
            self._paused_at = paused_at = time.monotonic()
            stop({worker for worker in self._busy if not worker.is_linking})
            self._state.wait_for(lambda: self._busy <= stopped, _LINKING_S)
            stop(self._busy - stopped)
        try:
            yield
        finally:
            with self._state:
                for worker in stopped:
                    worker.signal(signal.SIGCONT)
                self._paused_s += time.monotonic() - paused_at
                self._paused_at = None
                self._state.notify_all()

    def _clock(self) -> float:
        """Return a time that stands still during pauses."""
        with self._state:
            return (self._paused_at or time.monotonic()) - self._paused_s

    def do(
        self, job: Any, timeout_s: float, deadline: float, watch: Callable[[], None] = lambda: None
    ) -> Outcome | None:
        """Return a job's outcome, or None if the deadline interrupted it.

        The timeout restarts with each report that the job sends. ``watch`` is called about once a
        second while waiting, and may raise.
        """
        if time.monotonic() >= deadline:
            return None
        worker, outcome = self._start(job), Outcome()
        heard, allowed_s = self._clock(), timeout_s
        is_reusable = False
        try:
            while (now := time.monotonic()) < deadline:
                left_s = min(deadline - now, heard + allowed_s - self._clock(), _WATCH_S)
                if worker.connection.poll(max(0, left_s)):
                    is_last, value = worker.connection.recv()
                elif self._clock() < heard + allowed_s:
                    watch()
                    continue
                else:
                    self._end(worker)
                    outcome.value = Failure(f"{self._activity} timeout", f"over {allowed_s:g} s")
                    outcome.wall_s += allowed_s
                    return outcome
                if allowed_s < math.inf:  # an unlimited wait, as for a device, is not work
                    outcome.wall_s += self._clock() - heard
                heard, worker.is_linking = self._clock(), value == LINKING
                allowed_s = value.seconds if isinstance(value, Allow) else timeout_s
                if isinstance(value, SetupError):
                    raise value
                if is_last:
                    outcome.value, is_reusable = value, self._is_reusable(worker, value)
                    return outcome
                outcome.reports.append(value)
            return None
        except (EOFError, OSError):
            code = self._end(worker)
            how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
            outcome.value = Failure("crash", f"the {self._activity} worker ended with {how}")
            outcome.wall_s += self._clock() - heard
            return outcome
        finally:
            self._release(worker)
            if is_reusable:
                self._idle.append(worker)
            elif not worker.connection.closed:
                self._retire(worker)

    def _start(self, job: Any) -> _Worker:
        while True:
            try:
                worker = self._idle.pop()
            except IndexError:
                worker = _Worker(self._server)
            with self._state:
                self._state.wait_for(lambda: self._paused_at is None)
                self._busy.add(worker)
            try:
                worker.connection.send((job, self.threads))
                return worker
            except OSError:  # it died while idle, which is not this job's fault
                self._end(worker)

    def _release(self, worker: _Worker) -> None:
        with self._state:
            self._busy.discard(worker)
            self._state.notify_all()

    def _is_reusable(self, worker: _Worker, value: Any) -> bool:
        worker.jobs_done += 1
        # A failed kernel may have corrupted the worker's memory.
        is_suspect = isinstance(value, Failure) and (
            self._activity == "run" or value.kind == "out of memory"
        )
        return not is_suspect and worker.jobs_done < _JOBS_PER_WORKER

    def _retire(self, worker: _Worker) -> None:
        """End a worker. One that holds a remote device first finishes its call to it."""
        due = time.monotonic() + GRACE_S
        with contextlib.suppress(EOFError, OSError):
            os.kill(worker.pid, signal.SIGTERM)
            while worker.connection.poll(max(0, due - time.monotonic())):
                worker.connection.recv_bytes()
        self._end(worker)

    def _end(self, worker: _Worker) -> int:
        self._release(worker)
        with worker.connection:
            return self._server.end(worker.pid)
