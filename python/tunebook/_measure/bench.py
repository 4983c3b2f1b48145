"""The workers of one run: many that build, then one that times while they rest."""

import contextlib
import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from tunebook._measure.jobs import Build, MakeCase, Outcome, Race, Timing
from tunebook._measure.pool import Forkserver, Pool

# The unscheduled kernel is no candidate, so the user's limits do not apply to it.
_CASE_TIMEOUT_S = 600.0
# Builds differ in length, so with a few for each worker fewer sit idle at the end of a batch.
_BUILDS_PER_WORKER = 3


@contextlib.contextmanager
def timing_turn(deadline: float = math.inf) -> Iterator[None]:
    """Wait until no other run of this user's is timing, or until the deadline."""
    lock = filelock.FileLock(Path(tempfile.gettempdir(), f"tunebook-timing-{os.getuid()}.lock"))
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(filelock.Timeout):
            wait_s = -1 if deadline == math.inf else max(0, deadline - time.monotonic())
            stack.enter_context(lock.acquire(timeout=wait_s, poll_interval=0.005))
        yield


class Bench:
    def __init__(self, server: Forkserver, timing: Timing, builders: int, threads: int) -> None:
        self.timing, self.builders, self.threads = timing, builders, threads
        self.batch_size = _BUILDS_PER_WORKER * builders
        self._folder, self._names = server.folder, itertools.count()
        self._building = Pool(server, builders, "build", threads=1)
        self._running = Pool(server, 1, "run", threads)

    def new_path(self, suffix: str) -> str:
        return str(self._folder / f"{next(self._names)}{suffix}")

    def make_cases(self, jobs: Sequence[MakeCase], deadline: float) -> list[Outcome | None]:
        return self._building.run(jobs, _CASE_TIMEOUT_S, deadline)

    def build(self, jobs: Sequence[Build], deadline: float) -> list[Outcome | None]:
        return self._building.run(jobs, self.timing.build_timeout_s, deadline)

    def race(self, job: Race, deadline: float) -> Outcome | None:
        with timing_turn(deadline):
            return self._running.run([job], self.timing.run_timeout_s, deadline)[0]
