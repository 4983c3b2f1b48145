"""A worker's loop: takes a job, does it, and sends back the result."""

import contextlib
import os
import pickle
import signal
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tunebook._measure.jobs import (
    Build,
    CountThreads,
    MakeReference,
    PackedBuild,
    PrepareModel,
    Probe,
    Race,
    RaceInModel,
    RunModel,
    SetupError,
    Upgrade,
)
from tunebook._measure.worker import devices, reference, timer
from tunebook._measure.worker.build import build, probe, upgrade
from tunebook._measure.worker.devices import Report
from tunebook._measure.worker.failures import failure_of
from tunebook._runtime.threads import tvm_pool_settings
from tunebook._tvm.workloads import workload_module


def serve(connection: Connection) -> None:
    # If memory runs out, Linux should kill a worker and not the tuner.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")

    def report(value: Any) -> None:
        if signal.SIGTERM in signal.sigpending():  # held back while a remote device is in use
            raise SystemExit
        connection.send((False, value))

    while True:
        job, threads = connection.recv()
        os.environ.update(tvm_pool_settings(threads))
        try:
            value = _do(job, threads, report)
        except SetupError as error:
            value = error
        except Exception as error:  # whatever it was, it is this job's result
            is_run = isinstance(job, Race | RaceInModel | CountThreads | RunModel)
            kind = "run" if is_run else "upgrade" if isinstance(job, Upgrade) else "build"
            value = failure_of(error, kind)
        connection.send((True, value))


def _do(job: Any, threads: int, report: Report) -> Any:
    match job:
        case Race():
            return timer.race(job, threads, report)
        case Build():
            return build(job, report)
        case Probe():
            return probe(job, report)
        case PackedBuild():
            return build(replace(pickle.loads(job.content), library=job.library), report)
        case MakeReference() if job.calls:
            return timer.reference_of(job.calls, job.subject).save(job.subject.reference)
        case MakeReference():
            return reference.make(workload_module(job.subject.workload)).save(job.subject.reference)
        case Upgrade():
            return upgrade(job, report)
        case RunModel():
            from tunebook._measure.worker import model  # slow to import, and rarely needed

            return model.on_device(job, report)
        case PrepareModel():
            from tunebook._measure.worker import in_model  # likewise

            return in_model.prepare(job, threads)
        case RaceInModel():
            from tunebook._measure.worker import in_model  # likewise

            return in_model.race(job, threads, report)
        case CountThreads():
            with devices.borrowed(job.tracker, 0, report) as session:
                return devices.set_threads(session, None)
    raise TypeError(f"{job!r} is no job")
