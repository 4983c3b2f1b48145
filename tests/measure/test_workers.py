"""What a worker process takes from its surroundings."""

import math
import os

import psutil
import pytest
from faulty_sketch import pid_job

import tunebook
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.pool import Pool


def test_a_worker_does_not_import_pytorch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with Forkserver() as server:
        (outcome,) = Pool(server, 1, "build", 1).run([pid_job()], 60, math.inf)
        assert psutil.pid_exists(int(outcome.value.detail))


@pytest.fixture
def last_cpu():
    if not hasattr(os, "sched_setaffinity") or len(before := os.sched_getaffinity(0)) < 2:
        pytest.skip("this needs an affinity mask with two processors")
    os.sched_setaffinity(0, {max(before)})
    yield max(before)
    os.sched_setaffinity(0, before)


def test_workers_and_their_threads_stay_within_the_affinity_mask(tmp_path, last_cpu):
    others, masks = set(psutil.Process().children(recursive=True)), {}

    def look(_):
        for child in set(psutil.Process().children(recursive=True)) - others:
            masks[child] = [os.sched_getaffinity(thread.id) for thread in child.threads()]

    options = {"trials": 2, "threads": 2, "repeat": 1, "min_repeat_ms": 0, "progress": look}
    tunebook.tune("matmul:64x64x64", db=tmp_path, **options)

    assert len(masks) == 3  # the fork server, one builder and the runner
    assert max(map(len, masks.values())) > 1
    assert all(mask == {last_cpu} for own in masks.values() for mask in own)
