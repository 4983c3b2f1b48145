"""A worker's loop, and the job of building."""

import functools
import hashlib
import json
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tunebook._kernels import stock
from tunebook._kernels.linking import link_kernel
from tunebook._kernels.messages import reason
from tunebook._kernels.tasks import workload_module
from tunebook._kernels.upgrade import upgrade_trace
from tunebook._kernels.vector_math import with_vector_math
from tunebook._measure import cases, timer
from tunebook._measure.jobs import Build, Duplicate, Failure, MakeCase, Race, Scheduled, Upgrade

_module = functools.lru_cache(maxsize=256)(workload_module)


def serve(connection: Connection) -> None:
    def report(value: Any) -> None:
        connection.send((False, value))

    while True:
        job, threads = connection.recv()
        os.environ["TVM_NUM_THREADS"] = str(threads)
        try:
            value = _do(job, report)
        except Exception as error:  # whatever it was, it is this job's result
            value = Failure("run" if isinstance(job, Race) else "build", reason(error))
        connection.send((True, value))


def _upgrade(job: Upgrade, report: Callable[[Any], None]) -> None:
    mod = workload_module(job.workload)
    for trace, target in job.records:
        try:
            stock.replay(trace, mod, tvm.target.Target(target))
            report(upgrade_trace(trace))
        except Exception as error:
            report(Failure("invalid", reason(error)))


def _do(job: MakeCase | Build | Race | Upgrade, report: Callable[[Any], None]) -> Any:
    if isinstance(job, Upgrade):
        _upgrade(job, report)
        return None
    if isinstance(job, Race):
        return timer.race(job, report)
    mod, target = _module(job.subject.workload), tvm.target.Target(job.subject.target)
    if isinstance(job, MakeCase):
        return cases.make(mod, target).save(job.subject.case)
    try:
        if job.sketch is None or job.point is None:
            sch = stock.replay(job.trace, mod, target)
        else:
            sch = job.sketch.apply(mod, target, job.point)
    except Exception as error:
        return Failure("invalid", reason(error))
    trace, program = stock.trace_json(sch.trace), f"{tvm_ffi.structural_hash(sch.mod):x}"
    for digest in job.known & {program, trace_digest(trace)}:
        return Duplicate(digest)
    report(Scheduled(trace, stock.args_info(sch.mod), program))
    func = with_vector_math(sch.mod["main"]) if job.subject.vector_math else sch.mod["main"]
    link_kernel(tvm.tirx.build(func.with_attr("global_symbol", "main"), target), Path(job.library))
    return None


def trace_digest(trace: Any) -> str:
    return hashlib.sha256(json.dumps(trace).encode()).hexdigest()[:16]
