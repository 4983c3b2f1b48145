"""Trials a second on the same candidates: stock's builder and runner, and ours.

    python benches/trial_rate.py [KERNEL...]

The candidates are every eighth of stock's own 512, which is one of its batches. Each side measures
them as it does when tuning, with its default settings and its workers' start-up. Stock's time for
searching is left out. Only ours checks the outputs.
"""

import json
import math
import os
import sys
import time

from common import HERE, THREADS, row, stock_database

os.environ["TVM_NUM_THREADS"] = str(THREADS)
os.environ["PYTHONPATH"] = str(HERE)  # stock's workers import its initializer

from stock_tune import skip_intrinsics
from tvm.s_tir import meta_schedule as ms

from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import Build, Failure, MakeReference, Race, Subject, Timing
from tunebook._measure.measurer import open_measurer
from tunebook._tvm import meta_schedule, targets
from tunebook._tvm.workloads import workload_module

TARGET = targets.resolve()


def theirs(workload, traces):
    mod = workload_module(workload)
    mods = [meta_schedule.replay(trace, mod, TARGET).mod for trace in traces]
    info = ms.arg_info.ArgInfo.from_prim_func(mod["main"])
    builder, runner = ms.builder.LocalBuilder(initializer=skip_intrinsics), ms.runner.LocalRunner()
    started = time.perf_counter()
    built = builder.build([ms.builder.BuilderInput(scheduled, TARGET) for scheduled in mods])
    paths = [result.artifact_path for result in built if result.artifact_path]
    runs = runner.run([ms.runner.RunnerInput(path, "cpu", info) for path in paths])
    timed = sum(bool(run.result().run_secs) for run in runs)
    seconds = time.perf_counter() - started
    for path in paths:
        ms.utils.remove_build_dir(path)
    return timed, seconds


def ours(workload, traces):
    started, timed, best = time.perf_counter(), 0, ()
    with Forkserver() as server:
        measurer = open_measurer(server, Timing(), threads=THREADS)
        subject = Subject(workload, str(TARGET), True, measurer.new_path(".reference"))
        measurer.make_references([MakeReference(subject)], math.inf)
        for first in range(0, len(traces), measurer.capacity):
            batch = traces[first : first + measurer.capacity]
            jobs = [Build(subject, measurer.new_library(), trace=trace) for trace in batch]
            builds = [measurer.build(job, math.inf) for job in jobs]
            for job, built in zip(jobs, [build.result() for build in builds], strict=True):
                if isinstance(built.value, Failure):
                    continue
                race = Race(subject, (job.library, *best), measurer.timing, is_challenge=True)
                samples = measurer.race(race, math.inf).result().value
                if not isinstance(samples, Failure):
                    timed += 1
                    best = (job.library,) if sum(samples[0]) <= sum(samples[-1]) else best
        return timed, time.perf_counter() - started


if __name__ == "__main__":
    row("Kernel", "Stock: timed, per second", "Ours: timed, per second", "Ratio")
    for spec in sys.argv[1:] or ["matmul:512x512x512", "conv2d:1x64x56x64x3x1"]:
        folder, _ = stock_database(spec)
        line = (folder / "database_workload.json").read_text().strip()
        records = (folder / "database_tuning_record.json").read_text().splitlines()
        candidates = [json.loads(record)[1][0] for record in records[::8]]
        results = [measure(line, candidates) for measure in (theirs, ours)]
        rates = [count / seconds for count, seconds in results]
        cells = (f"{count}, {rate:.2f}" for (count, _), rate in zip(results, rates, strict=True))
        row(f"`{spec}`", *cells, f"{rates[1] / rates[0]:.1f}")
