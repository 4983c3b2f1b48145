"""The worker pools of one run, for building and for timing."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from typing import Any

from tunebook._compiler import link
from tunebook._compiler.prepared import Prepared
from tunebook._measure import saved_model
from tunebook._measure.cluster import Cluster
from tunebook._measure.fleet import Fleet
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import (
    Build,
    MakeReference,
    Outcome,
    PrepareModel,
    Probe,
    Race,
    RaceInModel,
    Timing,
)
from tunebook._measure.pool import Pool
from tunebook._measure.timing_lock import timing_turn
from tunebook._measure.tracker import Tracker
from tunebook._runtime.threads import usable_cores
from tunebook._schedules.backends import backend_of
from tunebook._tvm import machine, targets

# The user's timeouts are for candidates. Reference runs and whole models get these instead.
_REFERENCE_TIMEOUT_S, _MODEL_TIMEOUT_S = 600.0, 1800.0
# Each builder has one job running and one queued. Batches need more, or builders idle at the end.
_BUILDS_PER_WORKER, _BUILDS_IN_A_BATCH = 2, 3
# One run of a model may take the user's kernel timeout, plus these seconds, plus this multiple of
# its expected time. The margin is wide because that estimate leaves out the untuned kernels.
_MODEL_RUN_S, _MODEL_SLOWDOWN = 60.0, 20


class Measurer:
    """Builds, checks and times kernels, here or on a cluster and a fleet of devices.

    This is all that the tuning loop knows of workers. Each job returns a future of its outcome,
    which is None if the deadline came first.
    """

    def __init__(
        self,
        server: Forkserver,
        timing: Timing,
        target: Any,
        fleet: Fleet | None = None,
        executor: Executor | None = None,
    ) -> None:
        """The target must be resolved already. ``open_measurer`` resolves and checks it."""
        self.timing, self.target, self._fleet = timing, target, fleet
        self._server, self._names = server, itertools.count()
        self.threads = int(self.target.attrs.get("num-cores", 1))
        self._suffix = link.library_suffix(self.target)
        self._building = Pool(server, usable_cores(), "build", threads=1)
        self._running = self._fleet.pool if self._fleet else Pool(server, 1, "run", self.threads)
        self._running.threads = self.threads
        # Models get their own worker, so that a candidate's crash does not discard a built model.
        self._modelling = Pool(server, 1, "run", self.threads)
        self._cluster = None if executor is None else Cluster(executor, server, self._building)

    @property
    def is_remote(self) -> bool:
        return self._fleet is not None

    @property
    def times_on_host(self) -> bool:
        """Whether kernels run on this machine's CPU, which in-model and cold timing both need."""
        return not self.is_remote and backend_of(self.target).runs_on_host

    @property
    def builds_in_batches(self) -> bool:
        """Whether builds must end before races start: a cluster may share our cores, unpaused."""
        return self._cluster is not None and self._fleet is None

    @property
    def key(self) -> str | None:
        """The key of the remote devices."""
        return self._fleet.tracker.key if self._fleet else None

    @property
    def builders(self) -> int:
        return (self._cluster or self._building).size

    @property
    def devices(self) -> int:
        return self._fleet.size if self._fleet else 1

    @property
    def slots(self) -> int:
        """The races that may be under way at once."""
        return self._fleet.slots if self._fleet else 1

    @property
    def capacity(self) -> int:
        """The candidates that may be under way at once."""
        batch = _BUILDS_IN_A_BATCH * self.builders
        if self._fleet:
            return self.slots + min(batch, 2 * self.slots)
        return batch if self._cluster else _BUILDS_PER_WORKER * self.builders

    @property
    def warnings(self) -> list[str]:
        return [
            *(self._fleet.warnings if self._fleet else ()),
            *(self._cluster.warnings if self._cluster else ()),
        ]

    def new_path(self, suffix: str) -> str:
        return str(self._server.folder / f"{next(self._names)}{suffix}")

    def new_library(self) -> str:
        return self.new_path(self._suffix)

    def make_reference(self, job: MakeReference, deadline: float) -> Future[Outcome | None]:
        return self._building.submit(job, _REFERENCE_TIMEOUT_S, deadline)

    def require_room(self, outcome: Outcome | None) -> None:
        """Raise if a job failed because the disk is full."""
        self._server.require_room(outcome)

    def build(self, job: Build, deadline: float) -> Future[Outcome | None]:
        return (self._cluster or self._building).submit(job, self.timing.build_timeout_s, deadline)

    def probe(self, jobs: Sequence[Probe], deadline: float) -> list[Outcome | None]:
        """Run templates on this machine, and wait for the outcomes."""
        return self._building.run(jobs, self.timing.build_timeout_s, deadline)

    def race(self, job: Race, deadline: float) -> Future[Outcome | None]:
        if self._fleet:
            return self._fleet.submit(job, deadline)

        def in_turn() -> Outcome | None:
            with timing_turn(deadline), self._building.paused(), self._modelling.paused():
                return self._running.do(job, job.timing.run_timeout_s, deadline)

        return self._running.waiters.submit(in_turn)

    def save_model(self, prepared: Prepared, number: int) -> str:
        """Write a model for ``race_in_model``, and return its path."""
        saved_model.save(prepared, number, path := self.new_path(".model"))
        return path

    def prepare_model(self, job: PrepareModel, deadline: float) -> Future[Outcome | None]:
        return self._modelling.submit(job, _MODEL_TIMEOUT_S, deadline)

    def race_in_model(self, job: RaceInModel, expected_run_s: float) -> Outcome | None:
        """Race on this machine, and wait for the outcome."""
        timeout_s = self.timing.run_timeout_s + _MODEL_RUN_S + _MODEL_SLOWDOWN * expected_run_s
        with timing_turn(job.deadline), self._building.paused():
            return self._modelling.submit(job, timeout_s, job.deadline + job.grace_s).result()


def open_measurer(
    server: Forkserver,
    timing: Timing,
    target: targets.TargetLike = None,
    threads: int | None = None,
    tracker: Tracker | None = None,
    executor: Executor | None = None,
    deadline: float = math.inf,
) -> Measurer:
    """Resolve the target and its threads, and raise unless its kernels can be run."""
    resolved = targets.resolve(target, threads)
    fleet = None if tracker is None else Fleet(server, tracker)
    if fleet is None:
        machine.require_runs_here(resolved)
    elif backend_of(resolved).runs_on_host:
        most = fleet.threads(deadline)
        asked = int(targets.resolve(target, threads, most).attrs["num-cores"])
        resolved = targets.resolve(target, min(asked, most))
    return Measurer(server, timing, resolved, fleet, executor)
