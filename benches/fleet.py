"""How busy one tuner keeps many simulated devices.

    python benches/fleet.py [--devices 64] [--time 120] [--call-ms 250]

The tuner, its database, TVM's tracker and one RPC server for each device are real. A device is
simulated by a kernel that computes its result and then sleeps, and a cluster by an executor that
hands out ready-made libraries after a delay. A device counts as busy only while it is inside that
kernel: waiting, connecting, uploading and checking are all idle time.
"""

import argparse
import os
import pickle
import sys
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the command line does

import tvm_ffi
from common import HERE, fresh, row
from tvm import tirx

import tunebook
from tunebook._compiler import link
from tunebook._compiler.frontend.named import named_kernel
from tunebook._measure.jobs import Outcome, Scheduled
from tunebook._schedules import backends
from tunebook._tvm import meta_schedule, targets

sys.path.append(str(HERE.parent / "tests"))

import rpc_hosts

KERNEL, BUILD_S, SPEEDS = "matmul:96x128x64", 0.3, 16
CALLS = "calls"


def be_devices():
    calls = os.open(CALLS, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    @tvm_ffi.register_global_func("simulated.work")
    def work(milliseconds):
        started = time.monotonic()
        time.sleep(milliseconds / 1e3)
        os.write(calls, f"{started} {time.monotonic()}\n".encode())

    rpc_hosts.serve()


class Builders(ThreadPoolExecutor):
    def __init__(self, size, folder, call_ms):
        super().__init__(size)
        mod, target = named_kernel(KERNEL), targets.resolve()
        sch = backends.default_schedule(mod, target)
        self._trace, self._info = meta_schedule.trace_json(sch.trace), meta_schedule.args_info(mod)
        self._libraries = []
        for step in range(SPEEDS):
            sleep = tirx.call_packed("simulated.work", round(call_ms * (1 + step / SPEEDS)))
            func = mod["main"].with_body(tirx.SeqStmt([mod["main"].body, tirx.Evaluate(sleep)]))
            built = tirx.build(func.with_attr("global_symbol", "main"), target)
            link.link_kernel(built, target, folder / "kernel.so")
            self._libraries.append((folder / "kernel.so").read_bytes())

    def submit(self, _, *arguments):
        return super().submit(self._build, pickle.loads(arguments[2]))

    def _build(self, job):
        time.sleep(BUILD_S)
        program = zlib.crc32(f"{job.sketch and job.sketch.name} {job.point}".encode())
        scheduled = Scheduled(self._trace, self._info, f"{program:x}")
        return (Outcome(None, [scheduled], BUILD_S), self._libraries[program % SPEEDS]), None


def measure(devices, seconds, call_ms):
    with (
        tempfile.TemporaryDirectory() as folder,
        rpc_hosts.Hosts(folder, (__file__, "devices"), threads=1) as hosts,
        Builders(devices // 2 or 1, Path(folder), call_ms) as builders,
    ):
        hosts.add("simulated", devices)
        marks = []

        def watch(result):
            marks.append((time.monotonic(), result.new_trials, time.process_time()))
            if marks[-1][1] and marks[-1][0] > next(t for t, n, _ in marks if n) + seconds:
                raise KeyboardInterrupt

        where = {"rpc": hosts.address, "key": "simulated", "executor": builders}
        try:
            tunebook.tune(KERNEL, db=fresh("fleet"), trials=10**6, progress=watch, **where)
        except KeyboardInterrupt:
            lines = Path(folder, CALLS).read_text().splitlines()
    # From the first result, before which a kernel has no best to race against.
    start, _, cpu_before = next(mark for mark in marks if mark[1])
    end, trials, cpu_after = next(mark for mark in marks if mark[0] > start + seconds)
    spans = (map(float, line.split()) for line in lines)
    busy_s = sum(max(0, min(last, end) - max(first, start)) for first, last in spans)
    length_s = end - start
    row("Devices", "Trials a second", "Busy", "The tuner's share of one core")
    busy, cpu = busy_s / (devices * length_s), (cpu_after - cpu_before) / length_s
    row(devices, f"{trials / length_s:.1f}", f"{busy:.1%}", f"{cpu:.0%}")


if __name__ == "__main__":
    if sys.argv[1:] == ["devices"]:
        sys.exit(be_devices())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=64)
    parser.add_argument("--time", type=int, default=120)
    parser.add_argument("--call-ms", type=int, default=250)
    chosen = parser.parse_args()
    measure(chosen.devices, chosen.time, chosen.call_ms)
