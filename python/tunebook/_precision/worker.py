"""The process of a ``Runner``. It loads engines and runs them, and answers each request in turn."""

import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tunebook._check.inputs import Engine
from tunebook._errors import TunebookError
from tunebook._runtime.library import open_ours
from tunebook._runtime.model import Model
from tunebook._runtime.timing import timed

# On made-up inputs, a loop may never meet its condition.
_REFERENCE_TIMEOUT_S = 60


def _library(path: str, threads: int) -> Engine:
    model = Model(*open_ours(Path(path), in_place=True), threads)
    return lambda inputs: list(model(inputs).values())


def _reference(path: str, threads: int) -> Engine:
    from tunebook._check.reference import onnx_runtime  # slow to import

    return onnx_runtime(path, threads, timeout_s=_REFERENCE_TIMEOUT_S)


def serve(connection: Connection) -> None:
    engines: dict[str, Engine] = {}
    actions: dict[str, Callable[[str, Any], Any]] = {
        "library": lambda path, threads: engines.update({path: _library(path, threads)}),
        "reference": lambda path, threads: engines.update({path: _reference(path, threads)}),
        "run": lambda path, inputs: engines[path](inputs),
        "time": lambda path, inputs: min(s for s, _ in timed(lambda: engines[path](inputs), 2)),
    }
    while True:
        try:
            action, path, argument = connection.recv()
        except EOFError:
            return
        try:
            connection.send((actions[action](path, argument), None))
        except TunebookError as error:
            connection.send((None, str(error)))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
