"""TVM's real tracker and RPC servers on 127.0.0.1, each a process of its own.

They are forked from one process that has imported TVM, so that starting another takes no time.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

from tunebook._errors import TunebookError
from tunebook._measure.tracker import Tracker

HOST, PORTS = "127.0.0.1", {"port": 20000, "port_end": 21000}


class Hosts:
    def __init__(self, folder, command=(__file__,), threads=2):
        self._parent = subprocess.Popen(
            [sys.executable, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
            env=os.environ | {"TMPDIR": str(folder), "TVM_NUM_THREADS": str(threads)},
        )
        self.tracker, self.port = self._start("tracker")
        self.address = f"{HOST}:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._parent.communicate()

    def _start(self, *words):
        print(*words, file=self._parent.stdin, flush=True)
        return map(int, self._parent.stdout.readline().split())

    def count(self, key):
        try:
            return Tracker(HOST, self.port, key).count_devices()
        except TunebookError:
            return 0

    def add(self, key, count=2):
        """Start servers, and return each one's process group."""
        wanted = self.count(key) + count
        groups = [next(self._start("server", self.port, key)) for _ in range(count)]
        while self.count(key) < wanted:
            time.sleep(0.02)
        return groups


def serve():
    from tvm.rpc import server, tracker

    groups = []
    for line in sys.stdin:
        role, *rest = line.split()
        if pid := os.fork():
            groups.append(pid)
            continue
        os.setsid()
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        if role == "tracker":
            state = tracker.PopenTrackerServerState(HOST, silent=True, **PORTS)
        else:
            where = {"tracker_addr": (HOST, int(rest[0])), "key": rest[1]}
            state = server.PopenRPCServerState(HOST, silent=True, **where, **PORTS)
        print(os.getpid(), state.port, flush=True)
        state.thread.join()
        os._exit(1)
    for group in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    serve()
