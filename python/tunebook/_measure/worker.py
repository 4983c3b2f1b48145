"""A worker's loop, and the job of building."""

import contextlib
import functools
import hashlib
import json
import os
import pickle
import signal
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tunebook._compiler import link
from tunebook._compiler.passes.vector_math import with_vector_math
from tunebook._measure import cases, devices, timer
from tunebook._measure.devices import Report
from tunebook._measure.jobs import (
    LOST,
    Allow,
    Build,
    CountThreads,
    Duplicate,
    Failure,
    MakeCase,
    PackedBuild,
    Race,
    RunModel,
    Scheduled,
    SetupError,
    Upgrade,
)
from tunebook._runtime.threads import tvm_pool_settings
from tunebook._tvm import meta_schedule, targets
from tunebook._tvm.messages import reason
from tunebook._tvm.upgrade import upgrade_trace
from tunebook._tvm.workloads import workload_module

_module = functools.lru_cache(maxsize=256)(workload_module)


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
            is_run = isinstance(job, Race | CountThreads | RunModel)
            value = _failure(error, "run" if is_run else "build")
        connection.send((True, value))


def _failure(error: Exception, usual_kind: str) -> Failure:
    text = reason(error)
    if isinstance(error, MemoryError) or "bad_alloc" in text or "out of memory" in text:
        return Failure("out of memory", text)
    kinds: dict[type, str] = {devices.DeviceLostError: LOST, TimeoutError: "run timeout"}
    return Failure(kinds.get(type(error), usual_kind), text)


def _do(job: Any, threads: int, report: Report) -> Any:
    match job:
        case Race():
            return timer.race(job, threads, report)
        case Build():
            return _build(job, report)
        case PackedBuild():
            return _build(replace(pickle.loads(job.content), library=job.library), report)
        case MakeCase():
            return cases.make(_module(job.subject.workload)).save(job.subject.case)
        case Upgrade():
            return _upgrade(job, report)
        case RunModel():
            from tunebook._measure import running  # or every tuning run would wait for it

            return running.on_device(job, report)
        case CountThreads():
            with devices.borrowed(job.tracker, 0, report) as session:
                return devices.set_threads(session, None)
    raise TypeError(f"{job!r} is no job")


def _upgrade(job: Upgrade, report: Report) -> None:
    mod = workload_module(job.workload)
    for trace, target in job.records:
        try:
            meta_schedule.replay(trace, mod, tvm.target.Target(target))
            report(upgrade_trace(trace))
        except Exception as error:
            report(Failure("invalid", reason(error)))


def _build(job: Build, report: Report) -> Duplicate | Failure | None:
    mod, target = _module(job.subject.workload), tvm.target.Target(job.subject.target)
    if meta_schedule.may_use_tensor_cores(mod, target):
        report(Allow(float("inf")))
        meta_schedule.load_intrinsics(target)
        report(None)
    try:
        if job.sketch is None or job.point is None:
            sch = meta_schedule.replay(job.trace, mod, target)
        else:
            sch = job.sketch.apply(mod, target, job.point)
    except Exception as error:
        return _failure(error, "invalid")
    trace, program = meta_schedule.trace_json(sch.trace), f"{tvm_ffi.structural_hash(sch.mod):x}"
    for digest in job.known & {program, trace_digest(trace)}:
        return Duplicate(digest)
    report(Scheduled(trace, meta_schedule.args_info(sch.mod), program))
    func = sch.mod["main"]
    if job.subject.vector_math and targets.is_cpu(target):
        func = with_vector_math(func)
    built = tvm.tirx.build(func.with_attr("global_symbol", "main"), target)
    try:
        link.link_kernel(built, target, Path(job.library))
    except link.NoLinkerError as error:
        raise SetupError(str(error)) from None
    return None


def trace_digest(trace: Any) -> str:
    return hashlib.sha256(json.dumps(trace).encode()).hexdigest()[:16]
