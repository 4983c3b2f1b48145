"""Starts workers and gives them jobs. Whatever a job does to its worker comes back as a value."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from tunebook._measure.forkserver import GRACE_S
from tunebook._measure.jobs import Allow, Failure, Outcome, SetupError

# TVM leaks a little with every build, so a worker is replaced after this many jobs.
_JOBS_PER_WORKER = 200
_WATCH_S = 1.0
_LEAST_FREE_BYTES = 2**20


class Forkserver:
    """The handle of the process in ``forkserver.py``, and of a folder that goes when it does."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tunebook-"))
        self.is_closed = False
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair()
        # Every worker inherits the other end, so this one reads as closed when the last has gone.
        self._lifeline, inherited = socket.socketpair()
        settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
            # Long enough to stay awake between samples, short enough to leave builds their cores.
            "TVM_THREAD_POOL_SPIN_COUNT": "20000",
            "TMPDIR": str(self.folder),  # so that a killed linker's files go too
        }
        arguments = map(str, (theirs.fileno(), self.folder, os.getpid()))
        with theirs, inherited, (self.folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tunebook._measure.forkserver", *arguments],
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno(), inherited.fileno()],
                start_new_session=True,  # so Ctrl-C reaches the tuner alone
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.is_closed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGTERM)
            wait([self._lifeline], GRACE_S)
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._control.close()
        self._lifeline.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def fork(self) -> tuple[int, Connection]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            return self._request(b"fork", [theirs.fileno()]), Connection(ours.detach())

    def end(self, pid: int) -> int:
        """Kill a worker unless it has died already, and return its exit code."""
        return self._request(b"%d" % pid, [])

    def require_room(self, *outcomes: Outcome | None) -> None:
        """Raise if jobs may have failed for want of room, so that no schedule gets the blame."""
        has_failed = any(outcome and isinstance(outcome.value, Failure) for outcome in outcomes)
        if has_failed and (
            shutil.disk_usage(self.folder).free < _LEAST_FREE_BYTES
            or any("No space left" in str(outcome.value) for outcome in outcomes if outcome)
        ):
            raise SetupError(f"the disk of {self.folder.parent} is full; set TMPDIR to another")

    def _request(self, text: bytes, descriptors: list[int]) -> int:
        try:
            with self._lock:
                socket.send_fds(self._control, [text], descriptors)
                return int(self._control.recv(64))
        except (OSError, ValueError):
            log = b"" if self.is_closed else (self.folder / "log").read_bytes()
            lines = log.decode(errors="replace").strip().splitlines() or ["their server was killed"]
            raise SetupError(f"workers cannot start: {lines[-1]}") from None


class _Worker:
    def __init__(self, server: Forkserver) -> None:
        self.pid, self.connection = server.fork()
        self.jobs_done = 0


class Pool:
    """Workers for one activity, such as "build" or "run". They start when first needed."""

    def __init__(self, server: Forkserver, size: int, activity: str, threads: int) -> None:
        self.size, self.threads = size, threads
        self._server, self._activity = server, activity
        self._idle: list[_Worker] = []
        #: A thread for each job under way, which does nothing but wait for its worker.
        self.minders = ThreadPoolExecutor(size)

    def submit(self, job: Any, timeout_s: float, deadline: float) -> Future[Outcome | None]:
        return self.minders.submit(self.do, job, timeout_s, deadline)

    def run(self, jobs: Sequence[Any], timeout_s: float, deadline: float) -> list[Outcome | None]:
        futures = [self.submit(job, timeout_s, deadline) for job in jobs]
        return [future.result() for future in futures]

    def do(
        self, job: Any, timeout_s: float, deadline: float, watch: Callable[[], None] = lambda: None
    ) -> Outcome | None:
        """Return a job's outcome, or None if the deadline cut it off.

        The time limit starts again with each report that the job sends. ``watch`` is called now
        and then meanwhile, and may raise.
        """
        if time.monotonic() >= deadline:
            return None
        worker, outcome = self._start(job), Outcome()
        heard, allowed_s = time.monotonic(), timeout_s
        is_reusable = False
        try:
            while (now := time.monotonic()) < deadline:
                due = min(deadline, heard + allowed_s, now + _WATCH_S)
                if worker.connection.poll(max(0, due - now)):
                    is_last, value = worker.connection.recv()
                elif time.monotonic() < heard + allowed_s:
                    watch()
                    continue
                else:
                    self._end(worker)
                    outcome.value = Failure(f"{self._activity} timeout", f"over {allowed_s:g} s")
                    outcome.wall_s += allowed_s
                    return outcome
                outcome.wall_s += (time.monotonic() - heard) * (allowed_s != float("inf"))
                heard = time.monotonic()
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
            outcome.wall_s += time.monotonic() - heard
            return outcome
        finally:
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
            try:
                worker.connection.send((job, self.threads))
                return worker
            except OSError:  # it died while idle, which is not this job's fault
                self._end(worker)

    def _is_reusable(self, worker: _Worker, value: Any) -> bool:
        worker.jobs_done += 1
        # A kernel that went wrong may have written anywhere.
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
        with worker.connection:
            return self._server.end(worker.pid)
