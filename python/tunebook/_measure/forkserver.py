"""A process that imports TVM once, and forks a worker whenever it is asked for one.

A new worker then costs milliseconds, and it does not matter what threads the user's own process
has. When that process goes away, however it does, this one takes all workers with it.
"""

import contextlib
import os
import shutil
import signal
import socket
import sys
from multiprocessing.connection import Connection


def _serve(control: socket.socket) -> None:
    from tunebook._measure import worker

    while True:
        request, descriptors, _, _ = socket.recv_fds(control, 64, 1)
        if not request:
            return
        if descriptors:
            answer = os.fork()
            if answer == 0:
                try:
                    control.close()
                    worker.serve(Connection(descriptors[0]))
                finally:
                    os._exit(0)
            os.close(descriptors[0])
        else:
            os.kill(int(request), signal.SIGKILL)
            answer = os.waitstatus_to_exitcode(os.waitpid(int(request), 0)[1])
        control.sendall(b"%d" % answer)


def main(descriptor: str, folder: str) -> None:
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=int(descriptor)))
    # Our process group holds the workers and their linkers, and nothing else.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(0, signal.SIGTERM)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
