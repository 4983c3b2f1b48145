"""A process that imports TVM once, and forks a worker whenever it is asked for one.

A new worker then costs milliseconds, and the user's process, whose threads make forking unsafe,
never forks. If that process ends for any reason, this one kills all the workers and exits.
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

    gc.freeze()  # otherwise each worker's garbage collector would copy all of TVM's pages
    # A child of the tuner may keep the socket open after the tuner dies, so watch the parent too.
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
