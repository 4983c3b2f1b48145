"""Runs a library or ONNX Runtime in another process, so that a crash or a hang costs only that."""

import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Literal, Self

from tunebook._check.client import worker_environment
from tunebook._check.inputs import Inputs
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array

_TIMEOUT_S = 300


class Runner:
    """Its process starts at once, so that it loads its modules while a library is being built."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tunebook._precision.worker", str(theirs.fileno())],
                env=worker_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def load(self, kind: Literal["library", "reference"], path: Path) -> None:
        self._ask(kind, path, self._threads)

    def run(self, path: Path, inputs: Inputs) -> list[Array]:
        return list(self._ask("run", path, inputs))

    def seconds(self, path: Path, inputs: Inputs) -> float:
        return float(self._ask("time", path, inputs))

    def _ask(self, action: str, path: Path, argument: Any) -> Any:
        try:
            self._connection.send((action, str(path), argument))
            if not self._connection.poll(_TIMEOUT_S):
                self._process.kill()
                raise TunebookError(f"a run does not end within {_TIMEOUT_S} s")
            answer, refusal = self._connection.recv()
        except (EOFError, OSError):
            raise TunebookError(f"its process ended with status {self._process.wait()}") from None
        if refusal is not None:
            raise TunebookError(refusal)
        return answer
