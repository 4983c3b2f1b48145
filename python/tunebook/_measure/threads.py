"""Runs kernels in this process on a chosen number of threads."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def kernel_thread(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread to launch kernels from.

    TVM gives each launching thread a pool of its own, sized and pinned to cores when first used.
    A fresh thread therefore gets the size we ask for, and leaves the caller's as it was.
    """
    before = os.environ.get("TVM_NUM_THREADS")
    os.environ["TVM_NUM_THREADS"] = str(threads)
    try:
        with ThreadPoolExecutor(1) as executor:
            yield executor
    finally:
        if before is None:
            del os.environ["TVM_NUM_THREADS"]
        else:
            os.environ["TVM_NUM_THREADS"] = before
