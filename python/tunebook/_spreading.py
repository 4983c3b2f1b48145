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

NO_WORKERS = "The cluster has no worker. Waiting for one to join."

_CONNECT_S, _WATCH_S = 5, 0.2
# How often a waiting call asks whether there are workers. Dask restarts a dead one in about this.
_ASK_S = 3.0


@contextlib.contextmanager
def dask_cluster(address: str) -> Iterator[Executor]:
    distributed = require_extra("dask", "--cluster")
    try:
        client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise TunebookError(
            f"cannot reach a Dask scheduler at {address}: {error}. "
            "Start one with `dask scheduler`, or leave out --cluster."
        ) from None
    with client:
        yield client.get_executor(pure=False)


def width(executor: Executor) -> int:
    """Guess how many calls an executor runs at once. No public interface says."""
    if client := getattr(executor, "_client", None):
        return max(1, sum(client.nthreads().values()))
    return int(getattr(executor, "_max_workers", 0) or os.cpu_count() or 1)


def _has_no_workers(executor: Executor) -> bool:
    client = getattr(executor, "_client", None)
    try:
        return client is not None and not client.nthreads()
    except OSError:  # the scheduler is gone, which the call itself will report
        return False


def _guarded(version: str, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """Return the function's own errors, so that whatever the executor raises is a lost worker."""
    if version != __version__:
        return None, TunebookError(f"a worker has tunebook {__version__}, not {version}")
    try:
        return function(*arguments), None
    except (TunebookError, OSError) as error:
        return None, error


class Call(Generic[T]):
    """A call that starts at once.

    It is never submitted twice. Dask has tried it on several workers before it gives up, and a
    call that kills workers would only kill more. A process pool that has lost one stays broken.
    """

    def __init__(self, executor: Executor, function: Callable[..., T], *arguments: Any) -> None:
        self._executor = executor
        self._future: Future[tuple[Any, Any]]
        try:
            self._future = executor.submit(_guarded, __version__, function, *arguments)
        except Exception as error:  # as when a process pool has broken
            self._future = Future()
            self._future.set_exception(error)

    def cancel(self) -> None:
        self._future.cancel()

    def result(
        self,
        deadline: float = math.inf,
        is_wanted: Callable[[], bool] = lambda: True,
        on_no_workers: Callable[[], object] | None = None,
    ) -> T:
        """Raise ``TimeoutError`` on giving up, and ``WorkersLostError`` if the executor fails.

        ``on_no_workers`` is called every few seconds while a Dask cluster has no worker.
        """
        ask_at = time.monotonic() + _ASK_S
        while not self._future.done():
            if time.monotonic() >= deadline or not is_wanted():
                self.cancel()
                raise TimeoutError
            if on_no_workers and time.monotonic() >= ask_at:
                ask_at = time.monotonic() + _ASK_S
                if _has_no_workers(self._executor):
                    on_no_workers()
            wait([self._future], _WATCH_S)
        try:
            value, error = self._future.result()
        except (Exception, CancelledError) as loss:
            raise WorkersLostError(f"{type(loss).__name__}: {loss}") from loss
        if error is not None:
            raise error
        result: T = value
        return result


class WorkersLostError(Exception):
    """The executor cannot finish a call, which its caller must then make itself."""
