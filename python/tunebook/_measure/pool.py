"""Starts workers and gives them jobs. Whatever a job does to its worker comes back as a value."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

from tunebook._errors import TunebookError
from tunebook._measure.jobs import Failure, Outcome

# TVM leaks a little with every build, so a worker is replaced after this many jobs.
_JOBS_PER_WORKER = 200


class Forkserver:
    """The handle of the process in ``forkserver.py``, and of a folder that goes when it does."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tunebook-"))
        self._control, theirs = socket.socketpair()
        settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
            # Long enough to stay awake between samples, short enough to leave builds their cores.
            "TVM_THREAD_POOL_SPIN_COUNT": "20000",
        }
        module = "tunebook._measure.forkserver"
        with theirs, (self.folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), str(self.folder)],
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so Ctrl-C reaches the tuner alone
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._control.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def fork(self) -> tuple[int, Connection]:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            return self._request(b"fork", [theirs.fileno()]), Connection(ours.detach())

    def end(self, pid: int) -> int:
        """Kill a worker unless it has died already, and return its exit code."""
        return self._request(b"%d" % pid, [])

    def _request(self, text: bytes, descriptors: list[int]) -> int:
        try:
            socket.send_fds(self._control, [text], descriptors)
            return int(self._control.recv(64))
        except (OSError, ValueError):
            log = (self.folder / "log").read_text(errors="replace").strip().splitlines()
            raise TunebookError(f"workers cannot start: {log[-1] if log else 'killed'}") from None


class _Worker:
    def __init__(self, server: Forkserver) -> None:
        self.pid, self.connection = server.fork()
        self.jobs_done = 0
        self.job = -1
        self.started = self.heard = 0.0


class Pool:
    """Workers for one activity, "build" or "run". They start when first needed."""

    def __init__(self, server: Forkserver, size: int, activity: str, threads: int) -> None:
        self.size = size
        self._server, self._activity, self._threads = server, activity, threads
        self._idle: list[_Worker] = []

    def run(self, jobs: Sequence[Any], timeout_s: float, deadline: float) -> list[Outcome | None]:
        """Return each job's outcome, in order. It is None for a job that the deadline cut off.

        A job's time limit starts again with each report that it sends.
        """
        outcomes = [Outcome() for _ in jobs]
        waiting, busy, finished = list(range(len(jobs))), list[_Worker](), set[int]()
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < self.size:
                busy.append(self._start(waiting[0], jobs[waiting.pop(0)]))
            due = min(deadline, *(worker.heard + timeout_s for worker in busy))
            ready = wait([worker.connection for worker in busy], max(0, due - time.monotonic()))
            for worker in list(busy):
                outcome = outcomes[worker.job]
                if worker.connection in ready:
                    if not self._receive(worker, outcome):
                        continue
                elif time.monotonic() >= worker.heard + timeout_s:
                    self._end(worker)
                    outcome.value = Failure(f"{self._activity} timeout", f"over {timeout_s:g} s")
                else:
                    continue
                outcome.wall_s = time.monotonic() - worker.started
                finished.add(worker.job)
                busy.remove(worker)
        for worker in busy:
            self._end(worker)
        return [outcome if job in finished else None for job, outcome in enumerate(outcomes)]

    def _start(self, number: int, job: Any) -> _Worker:
        worker = self._idle.pop() if self._idle else _Worker(self._server)
        try:
            worker.connection.send((job, self._threads))
        except OSError:  # it died while idle, which is not this job's fault
            self._end(worker)
            return self._start(number, job)
        worker.job = number
        worker.started = worker.heard = time.monotonic()
        return worker

    def _receive(self, worker: _Worker, outcome: Outcome) -> bool:
        """Take one message, and return whether the job is over."""
        try:
            is_last, value = worker.connection.recv()
        except (EOFError, OSError):
            code = self._end(worker)
            how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
            outcome.value = Failure("crash", f"the {self._activity} worker ended with {how}")
            return True
        if not is_last:
            outcome.reports.append(value)
            worker.heard = time.monotonic()
            return False
        outcome.value = value
        worker.jobs_done += 1
        # A kernel that went wrong may have written anywhere.
        is_suspect = isinstance(value, Failure) and self._activity == "run"
        if is_suspect or worker.jobs_done >= _JOBS_PER_WORKER:
            self._end(worker)
        else:
            self._idle.append(worker)
        return True

    def _end(self, worker: _Worker) -> int:
        code = self._server.end(worker.pid)
        worker.connection.close()
        return code
