"""Runs kernels in this process on a chosen number of threads."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tunebook._runtime.threads import tvm_pool_settings


@contextlib.contextmanager
def kernel_thread(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread to launch kernels from.

    TVM gives each launching thread a pool of its own, sized when first used.
    A fresh thread therefore gets the size we ask for, and leaves the caller's as it was.
    """
    settings = tvm_pool_settings(threads)
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        with ThreadPoolExecutor(1) as executor:
            yield executor
    finally:
        for name in settings.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)
