"""Builds on an executor's workers, which may be on other machines and share no files with us."""

import atexit
import pickle
import tempfile
import threading
import time
import warnings
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import Build, Outcome, PackedBuild
from tunebook._measure.pool import Pool
from tunebook._spreading import NO_WORKERS, Call, WorkersLostError, width
from tunebook._units import counted

_MOST_JOBS = 1024
_RECOUNT_S, _IDLE_S = 10.0, 60.0


class Cluster:
    """Sends builds to an executor. If it loses its workers, ``fallback`` builds locally."""

    def __init__(self, executor: Executor, server: Forkserver, fallback: Pool) -> None:
        self._executor, self._server, self._fallback = executor, server, fallback
        self._waiters = ThreadPoolExecutor(_MOST_JOBS)
        self.size, self._counted = width(executor), time.monotonic()
        #: The executor's error for each build that fell back to this machine.
        self._losses: list[str] = []
        self._has_waited, self._saying = False, threading.Lock()

    @property
    def warnings(self) -> list[str]:
        messages = (
            ["the cluster had no worker, so builds waited for one"] if self._has_waited else []
        )
        if self._losses:
            builds = counted(len(self._losses), "build")
            messages.append(f"the cluster failed, so {builds} ran here: {self._losses[0]}")
        return messages

    def submit(self, job: Build, timeout_s: float, deadline: float) -> Future[Outcome | None]:
        return self._waiters.submit(self._do, job, timeout_s, deadline)

    def _do(self, job: Build, timeout_s: float, deadline: float) -> Outcome | None:
        library = Path(job.library)
        call = Call(self._executor, _build, pickle.dumps(job), library.suffix, timeout_s)
        try:
            outcome, content = call.result(
                deadline, lambda: not self._server.is_closed, self._say_that_it_waits
            )
        except TimeoutError:
            return None
        except WorkersLostError as error:
            self._losses.append(str(error))
            return self._fallback.submit(job, timeout_s, deadline).result()
        if time.monotonic() > self._counted + _RECOUNT_S:
            self._counted = time.monotonic()
            self.size = width(self._executor)
        if content:
            library.write_bytes(content)
        return outcome

    def _say_that_it_waits(self) -> None:
        """Warn at once, and only once: the run reports nothing else until a build is done."""
        with self._saying:
            is_first, self._has_waited = not self._has_waited, True
        if is_first:
            warnings.warn(NO_WORKERS, stacklevel=1)


class _Builders:
    """Child processes of a cluster's worker, which shield it from builds that hang or crash."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._running: tuple[Forkserver, Pool] | None = None
        self._timer: threading.Timer | None = None

    def __enter__(self) -> tuple[Forkserver, Pool]:
        with self._lock:
            self._users += 1
            if self._timer:
                self._timer.cancel()
            if self._running is None:
                server = Forkserver()
                self._running = server, Pool(server, _MOST_JOBS, "build", threads=1)
            return self._running

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._timer = threading.Timer(0 if error_type else _IDLE_S, self.stop)
                self._timer.daemon = True
                self._timer.start()

    def stop(self) -> None:
        with self._lock:
            if self._running and not self._users:
                self._running[0].close()
                self._running = None


_builders = _Builders()
atexit.register(_builders.stop)


def _build(job: bytes, suffix: str, timeout_s: float) -> tuple[Outcome | None, bytes]:
    with _builders as (server, pool), tempfile.TemporaryDirectory(dir=server.folder) as folder:
        library = Path(folder, f"kernel{suffix}")
        outcome = pool.do(PackedBuild(job, str(library)), timeout_s, float("inf"))
        server.require_room(outcome)
        return outcome, library.read_bytes() if library.exists() else b""
