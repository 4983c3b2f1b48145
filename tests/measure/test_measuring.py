"""Real workers, given candidates that go wrong in every way."""

import math
import os
import signal
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tvm
from faulty_sketch import Faulty
from sabotage import tune_with_faults
from tvm import te
from tvm_support import records, stock_database

from tunebook._compiler.frontend.named import named_kernel
from tunebook._compiler.inputs import index_limit
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import Failure
from tunebook._measure.pool import Pool
from tunebook._measure.worker import reference


def test_each_fault_is_recorded_against_its_own_candidate_and_the_run_goes_on(tmp_path):
    others = set(psutil.Process().children(recursive=True))  # such as multiprocessing's tracker
    result, reasons = tune_with_faults(Faulty.FAULTS, tmp_path)

    assert reasons.pop("writes nothing").startswith("wrong output: argument 2 is off by")
    assert reasons == {
        "none": None,
        "raises": "invalid: no such loop",
        "hangs building": "build timeout: over 1 s",
        "dies building": "crash: the build worker ended with signal 9 (Killed)",
        "fills memory": "out of memory: MemoryError",
        "hangs running": "run timeout: over 1 s",
        "dies running": "crash: the run worker ended with signal 6 (Aborted)",
        "none again": None,
    }
    assert (result.trials, result.failed) == (9, 7)
    assert sorted(times[0] == 1e10 for _, times, _, _ in records(tmp_path)) == [0, 0, 1, 1, 1]
    assert len(stock_database(tmp_path)) == 5
    assert set(psutil.Process().children(recursive=True)) <= others


def test_workers_live_across_jobs_and_one_that_died_idle_costs_nothing():
    from faulty_sketch import pid_job

    def pid(pool):
        (outcome,) = pool.run([pid_job()], 60, math.inf)
        assert isinstance(outcome.value, Failure)
        return int(outcome.value.detail)

    with Forkserver() as server:
        pool = Pool(server, 1, "build", 1)
        first = pid(pool)
        assert pid(pool) == first != os.getpid()
        psutil.Process(first).kill()
        while psutil.Process(first).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        assert pid(pool) != first
    assert not server.folder.exists()


def test_a_paused_worker_is_stopped_and_its_time_limit_waits_for_it(monkeypatch):
    from faulty_sketch import pid_job

    clock = SimpleNamespace(skipped_s=0)
    skipping = SimpleNamespace(monotonic=lambda: time.monotonic() + clock.skipped_s)
    monkeypatch.setattr("tunebook._measure.pool.time", skipping)
    with Forkserver() as server:
        pool = Pool(server, 1, "build", 1)
        worker = psutil.Process(int(pool.do(pid_job(), 60, math.inf).value.detail))
        hanging = pool.submit(replace(pid_job(), point={"fault": "hangs building"}), 3000, math.inf)
        while not pool._busy:
            time.sleep(0.01)
        with pool.paused():
            clock.skipped_s += 5000
            while worker.status() != psutil.STATUS_STOPPED:
                time.sleep(0.01)
        while worker.status() == psutil.STATUS_STOPPED:
            time.sleep(0.01)
        # A worker that dies before it has the job is replaced, so the next one is ended too.
        while not hanging.done():
            for busy in list(pool._busy):
                busy.signal(signal.SIGKILL)
            time.sleep(0.05)
        outcome = hanging.result()
    assert outcome.value.kind == "crash"
    assert outcome.wall_s < 3000


def module_of(*tensors):
    return tvm.IRModule({"main": te.create_prim_func(tensors)})


def test_indices_stay_in_range_and_logarithms_get_positive_inputs():
    table, ids = te.placeholder((5, 4)), te.placeholder((300,), "int64")
    mod = module_of(table, ids, te.compute((300, 4), lambda i, j: te.log(table[ids[i], j])))
    data = reference.make(mod)
    assert index_limit(mod["main"]) == 5
    assert set(data.arguments[1]) == {0, 1, 2, 3, 4}
    np.testing.assert_allclose(data.expected[2], np.log(data.arguments[0][data.arguments[1]]), 1e-5)


def test_the_tolerance_grows_with_the_sum_but_catches_one_dropped_term():
    short, long = (reference.make(named_kernel(f"matmul:8x8x{k}")) for k in (4, 4096))
    a, b, _ = long.arguments
    assert short.tolerance < long.tolerance
    assert long.mismatch(2, a @ b) is None
    assert long.mismatch(2, a[:, 1:] @ b[1:]) is not None
    assert long.mismatch(2, np.full((8, 8), np.nan, "float32")) is not None


@pytest.mark.parametrize("spec", ["matmul:9x16x33", "conv2d:1x4x8x8x3x1"])
def test_the_quick_reference_gives_the_unscheduled_kernels_values(spec, monkeypatch):
    plain = reference.make(named_kernel(spec))
    monkeypatch.setattr(reference, "_SLOW_STEPS", 0)
    np.testing.assert_array_equal(reference.make(named_kernel(spec)).expected[2], plain.expected[2])
