"""The workers of one run: who builds, and who times."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import Any

from tunebook._compiler import link
from tunebook._measure.cluster import Cluster
from tunebook._measure.fleet import Fleet
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import Build, MakeReference, Outcome, Race, Timing
from tunebook._measure.pool import Pool
from tunebook._measure.timing_lock import timing_turn
from tunebook._measure.tracker import Tracker
from tunebook._runtime.threads import usable_cores
from tunebook._schedules.backends import backend_of
from tunebook._tvm import machine, targets

# The unscheduled kernel is no candidate, so the user's limits do not apply to it.
_REFERENCE_TIMEOUT_S = 600.0
# Builds differ in length, so with a few for each worker fewer sit idle at the end of a batch.
_BUILDS_PER_WORKER = 3


class Measurer:
    """Builds, checks and times kernels, here or on a cluster and a fleet of devices.

    This is all that the tuning loop knows of workers. Each job returns a future of its outcome,
    which is None if the deadline came first.
    """

    def __init__(
        self,
        server: Forkserver,
        timing: Timing,
        target: targets.TargetLike = None,
        threads: int | None = None,
        tracker: Tracker | None = None,
        executor: Executor | None = None,
        deadline: float = math.inf,
    ) -> None:
        """Settle the target, and raise unless its kernels can be linked and run."""
        self.timing, self.server, self._names = timing, server, itertools.count()
        self.target: Any = targets.resolve(target, threads)
        self.fleet = None if tracker is None else Fleet(server, tracker)
        if self.fleet is None:
            machine.require_runs_here(self.target)
        elif backend_of(self.target).runs_on_host:
            most = self.fleet.threads(deadline)
            asked = int(targets.resolve(target, threads, most).attrs["num-cores"])
            self.target = targets.resolve(target, min(asked, most))
        self.threads = int(self.target.attrs.get("num-cores", 1))
        self._suffix = link.library_suffix(self.target)
        self._building = Pool(server, usable_cores(), "build", threads=1)
        self._running = self.fleet.pool if self.fleet else Pool(server, 1, "run", self.threads)
        self._running.threads = self.threads
        self._cluster = None if executor is None else Cluster(executor, server, self._building)

    @property
    def builders(self) -> int:
        return (self._cluster or self._building).size

    @property
    def devices(self) -> int:
        return self.fleet.size if self.fleet else 1

    @property
    def slots(self) -> int:
        """The races that may be under way at once."""
        return self.fleet.slots if self.fleet else 1

    @property
    def capacity(self) -> int:
        """The candidates that may be under way at once."""
        building = _BUILDS_PER_WORKER * self.builders
        return self.slots + min(building, 2 * self.slots) if self.fleet else building

    @property
    def warnings(self) -> list[str]:
        messages = []
        if self.fleet and self.fleet.retries:
            count = self.fleet.retries
            messages.append(f"a device dropped out or hung {count} times; those jobs were repeated")
        if self._cluster and self._cluster.trouble:
            messages.append(f"the cluster failed, so builds ran here: {self._cluster.trouble}")
        return messages

    def new_path(self, suffix: str) -> str:
        return str(self.server.folder / f"{next(self._names)}{suffix}")

    def new_library(self) -> str:
        return self.new_path(self._suffix)

    def make_references(
        self, jobs: Sequence[MakeReference], deadline: float
    ) -> list[Outcome | None]:
        outcomes = self._building.run(jobs, _REFERENCE_TIMEOUT_S, deadline)
        self.server.require_room(*outcomes)
        return outcomes

    def build(self, job: Build, deadline: float) -> Future[Outcome | None]:
        return (self._cluster or self._building).submit(job, self.timing.build_timeout_s, deadline)

    def race(self, job: Race, deadline: float) -> Future[Outcome | None]:
        if self.fleet:
            return self.fleet.submit(job, deadline)

        def in_turn() -> Outcome | None:
            with timing_turn(deadline):
                return self._running.do(job, job.timing.run_timeout_s, deadline)

        return self._running.waiters.submit(in_turn)
