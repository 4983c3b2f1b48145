"""TVM's RPC server, made to outlive a kernel that crashes.

TVM runs each session in a child process, but its server stops listening once a child has failed.
This one is TVM's with that step wrapped, so it speaks the same protocol to any client.
"""

import logging
import multiprocessing
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunebook._errors import TunebookError
from tunebook._measure.jobs import SURVIVOR_FUNCTION
from tunebook._measure.tracker import Tracker
from tunebook._measure.without_torch import without_torch
from tunebook._runtime.threads import thread_count, tvm_pool_settings
from tunebook._versions import require_compatible_tvm

_log = logging.getLogger(__name__)


def serve(
    tracker: Tracker,
    host: str,
    port: int,
    threads: int | None,
    on_listening: Callable[[int, int], None],
    on_failure: Callable[[str], None],
) -> None:
    """Offer this machine to a tracker until interrupted. This takes over the process.

    ``on_listening`` is told the port and the threads, and ``on_failure`` why a session failed.
    """
    require_compatible_tvm()
    tracker.require_listening()
    threads = thread_count(threads)
    with _listen(host, port) as listener:
        server, port = _surviving_server(threads, on_failure), listener.getsockname()[1]
        on_listening(port, threads)
        try:
            server._listen_loop(
                listener, port, tracker.key, (tracker.host, tracker.port), None, None
            )
        except RuntimeError as error:
            raise TunebookError(f"cannot stay registered with {tracker}: {error}") from None


def _surviving_server(threads: int, on_failure: Callable[[str], None]) -> Any:
    """Return TVM's server module, changed so that it goes on after a session has failed."""
    os.environ.update(tvm_pool_settings(threads))
    with without_torch():
        import tvm_ffi
        from tvm.rpc import server

    server.logger.setLevel(logging.INFO if _log.isEnabledFor(logging.INFO) else logging.ERROR)
    # A forked session starts at once, and inherits the function that marks this server.
    multiprocessing.set_start_method("fork", force=True)
    tvm_ffi.register_global_func(SURVIVOR_FUNCTION, lambda: True)
    serve_session, folder = server._serving, Path.cwd()

    def serve_and_survive(connection: socket.socket, *arguments: Any) -> None:
        try:
            serve_session(connection, *arguments)
        except Exception as error:  # whatever it was, only one client is affected
            on_failure(str(error))
        finally:
            for session in multiprocessing.active_children():
                session.kill()
                session.join()
            os.chdir(folder)
            connection.close()

    server._serving = serve_and_survive
    return server


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise TunebookError(
            f"cannot listen at {host}:{port}: {cause}. "
            "Give an address of this machine with --host, and a free --port or none."
        ) from None
