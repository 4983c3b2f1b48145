"""Lets runs share one fork server, since each new one takes two seconds to import TVM."""

import os
import shutil
import signal
import tempfile
import threading
import time
from pathlib import Path

import psutil

from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import GRACE_S, SetupError


class BorrowedForkserver(Forkserver):
    """Has a folder and fresh workers of its own, which are forked by a server that outlives it."""

    def __init__(self, lender):
        self.folder, self.is_closed = Path(tempfile.mkdtemp(dir=lender.folder)), False
        self._lender, self._pids, self._lock = lender, set(), threading.Lock()

    def fork(self):
        with self._lock:
            self._require_open()
            pid, connection = self._lender.fork()
            self._pids.add(pid)
            return pid, connection

    def end(self, pid):
        with self._lock:
            self._require_open()
            self._pids.remove(pid)
            return self._lender.end(pid)

    def close(self):
        with self._lock:
            self.is_closed = True
            for pid in self._pids:  # one that holds a remote device first finishes its call
                os.kill(pid, signal.SIGTERM)
            due = time.monotonic() + GRACE_S
            for pid in self._pids:
                while psutil.Process(pid).status() != "zombie" and time.monotonic() < due:
                    time.sleep(0.005)
                self._lender.end(pid)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _require_open(self):
        if self.is_closed:
            raise SetupError("workers cannot start: their server was closed")
