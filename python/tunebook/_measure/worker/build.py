"""The jobs that apply schedules: probing a template, building a candidate, upgrading traces."""

import functools
from pathlib import Path

import tvm
import tvm_ffi
from tvm.s_tir import SBlock, Schedule

from tunebook._compiler import link
from tunebook._compiler.pipeline import finish_kernel
from tunebook._ir.analysis import find
from tunebook._ir.lowering import build_kernels
from tunebook._measure.jobs import (
    LINKING,
    Allow,
    Build,
    Duplicate,
    Failure,
    Probe,
    Probed,
    Scheduled,
    SetupError,
    Subject,
    Traceback,
    Upgrade,
)
from tunebook._measure.worker.devices import Report
from tunebook._measure.worker.failures import failure_of
from tunebook._records.notes import trace_digest, trace_text
from tunebook._schedules.backends import default_schedule
from tunebook._schedules.templates import Templated, TemplateError
from tunebook._tvm import meta_schedule, targets
from tunebook._tvm.messages import reason
from tunebook._tvm.upgrade import upgrade_trace
from tunebook._tvm.workloads import workload_module

_module = functools.lru_cache(maxsize=256)(workload_module)


def upgrade(job: Upgrade, report: Report) -> None:
    mod = workload_module(job.workload)
    for trace, target in job.records:
        try:
            meta_schedule.replay(trace, mod, tvm.target.Target(target))
            report(upgrade_trace(trace))
        except Exception as error:
            report(Failure("invalid", reason(error)))


def probe(job: Probe, report: Report) -> Probed | Failure:
    mod, target = _load(job.subject, report)
    try:
        sch, knobs, branches = job.template.run(mod, target, job.point, job.branch, report)
    except Exception as error:
        if isinstance(error, TemplateError):
            names = ", ".join(b.name_hint for b in find(mod["main"].body.block.body, SBlock))
            report(Traceback(f"{error.details}\nThe kernel's blocks are: {names}"))
        return failure_of(error, "invalid")
    return Probed(knobs, branches, _program(sch))


def _program(sch: Schedule) -> str:
    return f"{tvm_ffi.structural_hash(sch.mod):x}"


def _load(subject: Subject, report: Report) -> tuple[tvm.IRModule, tvm.target.Target]:
    mod, target = _module(subject.workload), tvm.target.Target(subject.target)
    if meta_schedule.may_use_tensor_cores(mod, target):
        report(Allow(float("inf")))
        meta_schedule.load_intrinsics(target)
        report(None)
    return mod, target


def build(job: Build, report: Report) -> Duplicate | Failure | None:
    (mod, target), knobs = _load(job.subject, report), None
    try:
        if isinstance(job.sketch, Templated) and job.point is not None:
            sch, taken, _ = job.sketch.run(mod, target, job.point)
            knobs = None if taken == job.point else taken
        elif job.sketch is not None and job.point is not None:
            sch = job.sketch.apply(mod, target, job.point)
        elif job.trace is not None:
            sch = meta_schedule.replay(job.trace, mod, target)
        else:
            sch = default_schedule(mod, target)
    except Exception as error:
        return failure_of(error, "invalid")
    trace, program = meta_schedule.trace_json(sch.trace), _program(sch)
    for digest in job.known & {program, trace_digest(trace_text(trace))}:
        return Duplicate(digest)
    report(Scheduled(trace, meta_schedule.args_info(sch.mod), program, knobs))
    func = finish_kernel(sch.mod["main"], target, job.subject.vector_math)
    targets.load_runtime(target)
    alone = tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
    # We pass valid arguments ourselves, and compiling the checks takes a seventh of a build.
    built = build_kernels(alone, target, checks_arguments=not targets.is_cpu(target))
    report(LINKING)
    try:
        link.link_kernel(built, target, Path(job.library))
    except link.NoLinkerError as error:
        raise SetupError(str(error)) from None
    return None
