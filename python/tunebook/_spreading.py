"""Runs functions on a user's executor, whose workers may be lost."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, wait
from typing import Any, Generic, TypeVar

from tunebook._core import __version__
from tunebook._errors import TunebookError, require_extra

T = TypeVar("T")

_ATTEMPTS, _CONNECT_S, _WATCH_S = 3, 5, 0.2


@contextlib.contextmanager
def dask_cluster(address: str) -> Iterator[Executor]:
    distributed = require_extra("dask", "--cluster")
    try:
        client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise TunebookError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        yield client.get_executor(pure=False)


def width(executor: Executor) -> int:
    """Guess how many calls an executor runs at once. No public interface says."""
    if client := getattr(executor, "_client", None):
        return max(1, sum(client.nthreads().values()))
    return int(getattr(executor, "_max_workers", 0) or os.cpu_count() or 1)


def _guarded(version: str, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Return the function's own errors, so that whatever the executor raises is a lost worker."""
    if version != __version__:
        return None, TunebookError(f"a worker has tunebook {__version__}, not {version}")
    try:
        return function(*arguments), None
    except (TunebookError, OSError) as error:
        return None, error


class Call(Generic[T]):
    """A call that starts at once, and again if its worker is lost."""

    def __init__(self, executor: Executor, function: Callable[..., T], *arguments: Any) -> None:
        self._executor, self._function, self._arguments = executor, function, arguments
        self._future = self._submit()

    def _submit(self) -> Future[tuple[Any, Any]]:
        try:
            return self._executor.submit(_guarded, __version__, self._function, *self._arguments)
        except Exception as error:  # as when a process pool has broken
            failed: Future[tuple[Any, Any]] = Future()
            failed.set_exception(error)
            return failed

    def cancel(self) -> None:
        self._future.cancel()

    def result(self, deadline: float = math.inf, is_wanted: Callable[[], bool] = lambda: True) -> T:
        """Raise ``TimeoutError`` on giving up, and ``WorkersLostError`` after three losses."""
        for attempt in range(1, _ATTEMPTS + 1):
            while not self._future.done():
                if time.monotonic() >= deadline or not is_wanted():
                    self.cancel()
                    raise TimeoutError
                wait([self._future], _WATCH_S)
            try:
                value, error = self._future.result()
            except (Exception, CancelledError) as loss:
                if attempt == _ATTEMPTS:
                    raise WorkersLostError(f"{type(loss).__name__}: {loss}") from loss
                self._future = self._submit()
                continue
            if error is not None:
                raise error
            break
        result: T = value
        return result


class WorkersLostError(Exception):
    """The executor cannot finish a call, which its caller must then make itself."""
