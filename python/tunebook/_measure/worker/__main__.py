"""A process that imports TVM once, and forks a worker whenever it is asked for one.

A new worker then costs milliseconds, and it does not matter what threads the user's own process
has. When that process goes away, however it does, this one takes all workers with it.
"""

import contextlib
import gc
import os
import select
import shutil
import signal
import socket
import sys
import time
from multiprocessing.connection import Connection

from tunebook._measure.jobs import GRACE_S
from tunebook._measure.without_torch import without_torch


def _serve(control: socket.socket, tuner: int) -> None:
    with without_torch():
        from tunebook._measure.worker.serve import serve  # imports TVM

    gc.freeze()  # or each worker's collector would copy every page of TVM's modules
    # A process that the tuner has forked can keep the socket open when the tuner is gone.
    while os.getppid() == tuner:
        if not select.select([control], [], [], 0.5)[0]:
            continue
        request, descriptors, _, _ = socket.recv_fds(control, 64, 1)
        if not request:
            return
        if descriptors:
            answer = os.fork()
            if answer == 0:
                try:
                    control.close()
                    serve(Connection(descriptors[0]))
                finally:
                    os._exit(0)
            os.close(descriptors[0])
        else:
            os.kill(int(request), signal.SIGKILL)
            answer = os.waitstatus_to_exitcode(os.waitpid(int(request), 0)[1])
        control.sendall(b"%d" % answer)


def main(descriptor: str, folder: str, tuner: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=int(descriptor)), int(tuner))
    # Our process group holds the workers and their linkers, and nothing else.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)
    os.killpg(0, signal.SIGCONT)  # builders may be paused
    due = time.monotonic() + GRACE_S
    with contextlib.suppress(ChildProcessError):  # none is left
        while os.waitpid(-1, os.WNOHANG)[0] or time.monotonic() < due:
            time.sleep(0.005)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
