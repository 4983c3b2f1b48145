"""Starts the process that forks workers, and asks it for them."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Self

from tunebook._measure.jobs import GRACE_S, Failure, Outcome, SetupError

_LEAST_FREE_BYTES = 2**20


class Forkserver:
    """The process that forks workers, and a temporary folder that is removed when it ends."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="tunebook-"))
        self.is_closed = False
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair()
        # Every worker inherits the other end, so this end reads EOF once all workers have exited.
        self._lifeline, inherited = socket.socketpair()
        settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
            # TVM's threads spin long enough to stay awake between samples, but then yield to
            # builds.
            "TVM_THREAD_POOL_SPIN_COUNT": "20000",
            "TMPDIR": str(self.folder),  # so that a killed linker's files are removed too
        }
        arguments = map(str, (theirs.fileno(), self.folder, os.getpid()))
        with theirs, inherited, (self.folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tunebook._measure.worker", *arguments],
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
            os.killpg(self._process.pid, signal.SIGCONT)  # builders may be paused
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
        """Raise if a full disk may have failed these jobs, so that no schedule is blamed."""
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
