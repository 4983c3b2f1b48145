"""The address of TVM's RPC tracker, and the devices that are registered there."""

import os
import socket
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

from tunebook._errors import TunebookError

_ANSWER_S = 4.0
_USUAL_PORT = "9190"


@dataclass(frozen=True)
class Tracker:
    """Where remote devices are found: a tracker, and the key that they share there."""

    host: str
    port: int
    key: str

    def __str__(self) -> str:
        return f"the RPC tracker at {self.host}:{self.port}"

    @classmethod
    def chosen(cls, address: str | None, key: str | None) -> Self | None:
        """Fill in missing parts from TVM's environment variables. Return None for a local run."""
        key = key or os.environ.get("TVM_TRACKER_KEY")
        if not address and not key:
            return None
        if not key:
            raise TunebookError("--rpc needs the devices' key: give --key, or set TVM_TRACKER_KEY")
        if not address and (host := os.environ.get("TVM_TRACKER_HOST")):
            address = f"{host}:{os.environ.get('TVM_TRACKER_PORT') or _USUAL_PORT}"
        if not address:
            raise TunebookError(
                f"the key {key!r} needs a tracker: give --rpc HOST:PORT, or set TVM_TRACKER_HOST "
                "and TVM_TRACKER_PORT"
            )
        host, _, port = address.rpartition(":")
        if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
            raise TunebookError(f"{address!r} is not a tracker's address, like 10.0.0.5:9190")
        return cls(host.strip("[]"), int(port), key)

    def require_listening(self) -> None:
        """Raise if the tracker is unreachable. TVM's client would retry for a minute."""
        try:
            socket.create_connection((self.host, self.port), _ANSWER_S).close()
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise TunebookError(f"cannot reach {self}: {cause}. Is it running?") from None

    def count_devices(self) -> int:
        """Return the devices under the key, busy ones too. Raise if there is none."""
        servers = (server["key"] for server in self._summary()["server_info"])
        keys = [key.removeprefix("server:") for key in servers]
        if self.key not in keys:
            others = (
                f"its keys are {', '.join(sorted(set(keys)))}" if keys else "it has none at all"
            )
            raise TunebookError(f"{self} has no device with the key {self.key!r}; {others}")
        return keys.count(self.key)

    def _summary(self) -> Any:
        self.require_listening()
        from tvm import rpc

        answer: Future[Any] = Future()

        def ask() -> None:
            try:
                answer.set_result(rpc.connect_tracker(self.host, self.port).summary())
            except Exception as error:  # whatever it is, the caller reports it
                answer.set_exception(error)

        # TVM's client has no time limit, and a thread that is stuck must not keep Python alive.
        threading.Thread(target=ask, daemon=True).start()
        try:
            return answer.result(_ANSWER_S)
        except Exception:
            raise TunebookError(
                f"what listens at {self.host}:{self.port} does not answer as an RPC tracker. "
                "Give the tracker's port, not a device's."
            ) from None
