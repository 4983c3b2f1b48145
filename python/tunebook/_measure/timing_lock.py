"""A lock that lets only one of a user's tuning runs time kernels on a machine at once."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock


@contextlib.contextmanager
def timing_turn(deadline: float = math.inf) -> Iterator[None]:
    """Wait until no other run of this user's is timing, or until the deadline."""
    lock = filelock.FileLock(Path(tempfile.gettempdir(), f"tunebook-timing-{os.getuid()}.lock"))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(filelock.Timeout):
            wait_s = -1 if deadline == math.inf else max(0, deadline - time.monotonic())
            stack.enter_context(lock.acquire(timeout=wait_s, poll_interval=0.005))
        yield
