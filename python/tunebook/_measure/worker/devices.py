"""What kernels run on: this machine's CPU or GPU, or a device borrowed from a tracker."""

import contextlib
import functools
import math
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tvm
from tvm import rpc
from tvm.target import Target

from tunebook._measure.jobs import SERVER_SURVIVES, SURVIVOR_FUNCTION, Allow, SetupError
from tunebook._measure.tracker import Tracker
from tunebook._measure.worker.reference import ReferenceData
from tunebook._schedules.backends import backend_of
from tunebook._tvm import targets
from tunebook._tvm.messages import reason

Report = Callable[[Any], None]

# A transfer's timeout, including any linking on the device: a fixed time, plus its size at this
# rate.
_TRANSFER_S, _BYTES_A_SECOND = 20.0, 1e6


class DeviceLostError(Exception):
    """The connection to a remote device broke, or could not be made."""


class Local:
    """This machine's CPU or GPU. ``Remote`` has the same interface."""

    def __init__(self, target: Target) -> None:
        targets.load_runtime(target)
        self.device = tvm.device(targets.device_type(target))
        #: Whether timing a call from Python gives the kernel's own time. On a GPU it does not.
        self.is_direct = backend_of(target).runs_on_host
        self.ends = math.inf

    def load(self, path: str) -> Any:
        return _library(path)

    def data(self, path: str) -> tuple[ReferenceData, list[Any]]:
        return _placed_data(path, self.device.dlpack_device_type())


@functools.lru_cache(maxsize=64)
def _placed_data(path: str, device_type: int) -> tuple[ReferenceData, list[Any]]:
    data = ReferenceData.load(path)
    return data, [tvm.runtime.tensor(array, tvm.device(device_type)) for array in data.arguments]


@functools.lru_cache(maxsize=64)
def _library(path: str) -> Any:
    return tvm.runtime.load_module(path)


def transfer_s(size: int) -> float:
    return _TRANSFER_S + size / _BYTES_A_SECOND


class Remote:
    """A device for the length of one RPC session."""

    is_direct = False

    def __init__(self, session: Any, target: Target, report: Report, ends: float) -> None:
        self.session, self._target, self._report = session, target, report
        self.device = session.device(targets.device_type(target))
        #: When the server will end the session.
        self.ends = ends

    def load(self, path: str) -> Any:
        self._report(Allow(transfer_s(Path(path).stat().st_size)))
        self.session.upload(path)
        try:
            return self.session.load_module(Path(path).name)
        except Exception as error:
            if not _answers(self.session):
                raise
            raise SetupError(
                f"the device cannot load code for {targets.triple(self._target)} "
                f"({reason(error)}). Check that --target describes the device."
            ) from None

    def data(self, path: str) -> tuple[ReferenceData, list[Any]]:
        self._report(Allow(transfer_s(Path(path).stat().st_size)))
        if not self.device.exist:
            raise SetupError(f"the RPC server has no {self._target.kind.name} device")
        data = ReferenceData.load(path)
        return data, [tvm.runtime.tensor(array, self.device) for array in data.arguments]


def set_threads(session: Any, threads: int | None) -> int:
    """Ask for a number of threads, and return those in use: no more than the server allows."""
    if threads:
        session.get_function("runtime.config_threadpool")(0, threads)
    return int(session.get_function("runtime.NumThreads")())


def _answers(session: Any) -> bool:
    try:
        set_threads(session, None)
    except Exception:
        return False
    return True


@functools.cache
def _connection(tracker: Tracker) -> Any:
    return rpc.connect_tracker(tracker.host, tracker.port)


@contextlib.contextmanager
def borrowed(tracker: Tracker, length_s: float, report: Report) -> Iterator[Any]:
    """Wait for a device, and yield a session that its server ends after ``length_s``, unless 0.

    TVM's Python server stops for good if a client vanishes in the middle of a message. So a request
    to end this process waits until the session is closed.
    """
    report(Allow(math.inf))
    try:
        session = _connection(tracker).request(tracker.key, session_timeout=length_s, max_retry=1)
    except (RuntimeError, OSError) as error:
        raise DeviceLostError(reason(error)) from None
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        report(Allow(_TRANSFER_S))
        with contextlib.suppress(AttributeError):  # which means that it has no such function
            session.get_function(SURVIVOR_FUNCTION)
            report(SERVER_SURVIVES)
            report(Allow(_TRANSFER_S))
        yield session
    except Exception as error:
        if "RPCSessionTimeoutError" in f"{type(error).__name__} {error}":
            raise TimeoutError(f"over {length_s:.0f} s in all") from None
        if not _answers(session):
            raise DeviceLostError("the connection broke") from None
        raise
    finally:
        with contextlib.suppress(Exception):
            session.get_function("CloseRPCConnection")()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def remote(
    tracker: Tracker, target: Target, threads: int, length_s: float, report: Report
) -> Iterator[Remote]:
    with borrowed(tracker, length_s, report) as session:
        ends = time.monotonic() + length_s
        if backend_of(target).runs_on_host:
            set_threads(session, threads)
        yield Remote(session, target, report, ends)
