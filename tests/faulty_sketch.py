"""A sketch whose points misbehave. Workers import it from here."""

import json
import os
import resource
import signal
import time
from types import SimpleNamespace

import tvm
from tvm import tirx

from tunebook._compiler.frontend.named import named_kernel
from tunebook._measure.jobs import Build, Subject
from tunebook._schedules.backends import Sketch
from tunebook._tvm.workloads import workload_line


class Faulty(Sketch):
    FAULTS = (
        "none",
        "raises",
        "hangs building",
        "dies building",
        "fills memory",
        "writes nothing",
        "hangs running",
        "dies running",
        "none again",
    )
    name = "faulty"

    def __init__(self, faults=FAULTS):
        self.knobs = {"fault": faults}

    def guesses(self):
        return [{"fault": "none"}]

    def apply(self, mod, target, point):
        fault = point["fault"]
        if fault in ("raises", "names its process"):
            raise ValueError("no such loop" if fault == "raises" else os.getpid())
        if fault == "hangs building":
            time.sleep(600)
        if fault == "dies building":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "fills memory":
            resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33))
            bytearray(2**34)
        sch = tvm.s_tir.Schedule(mod)
        sch.split(sch.get_loops("C")[0], [None, 1 + self.FAULTS.index(fault)])
        bodies = {
            "writes nothing": tirx.const(0),
            "hangs running": tirx.call_extern("int32", "sleep", 600),
            "dies running": tirx.call_extern("int32", "abort"),
        }
        if fault not in bodies:
            return sch
        func = mod["main"].with_body(tirx.Evaluate(bodies[fault]))
        return SimpleNamespace(trace=sch.trace, mod=tvm.IRModule({"main": func}))


class Aborting(Faulty):
    """Makes any kernel end its process."""

    def apply(self, mod, target, point):
        func = mod["main"].with_body(tirx.Evaluate(tirx.call_extern("int32", "abort")))
        trace = tvm.s_tir.Schedule(mod).trace
        return SimpleNamespace(trace=trace, mod=tvm.IRModule({"main": func}))


def pid_job():
    subject = Subject(
        workload_line(named_kernel("matmul:2x2x2")), json.dumps({"kind": "llvm"}), False, ""
    )
    return Build(subject, "", Faulty(), {"fault": "names its process"})
