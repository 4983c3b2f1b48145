"""A kernel in the form that MetaSchedule stores it."""

import json

import tvm
from tvm import tirx
from tvm.s_tir import meta_schedule as ms


def normalize(func: tirx.PrimFunc | tvm.IRModule) -> tvm.IRModule:
    return ms.tune_context._normalize_mod(func)


def workload_line(mod: tvm.IRModule) -> str:
    """Return the kernel as a line of ``database_workload.json``."""
    return json.dumps(ms.database.Workload(mod).as_json(), separators=(",", ":"))


def workload_module(line: str) -> tvm.IRModule:
    return ms.database.Workload.from_json(json.loads(line)).mod
