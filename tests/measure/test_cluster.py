"""Builds and log work on a real Dask cluster, and on Python's own executors."""

import contextlib
import json
import os
import socket
import threading
import time
import warnings
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import distributed
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import assert_all_end
from tvm_support import SHARED, invoke, stock_database

import tunebook

OLD_DATABASES = Path(__file__).parents[1] / "api/data"


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": True, "silence_logs": 50}
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        **options, **local, worker_dashboard_address="127.0.0.1:0"
    ) as own:
        yield own


def ansor(key, target, cost_s, mark):
    record = {"i": [[json.dumps(["f", key]), target], [[], []]], "r": [[cost_s], 0, mark, 1]}
    return json.dumps(record)


def answers(paths, output, top, executor):
    stats = tunebook.stats(*paths, executor=executor)
    with (
        pytest.warns(UserWarning, match="damaged") if stats.bad_lines else contextlib.nullcontext()
    ):
        records = tunebook.read(*paths, top=top, executor=executor)
    written = tunebook.distill(*paths, output=output, top=top, executor=executor)
    files = {path.name: path.read_bytes() for path in [output, *output.glob("*")] if path.is_file()}
    best = records.top(top), records.top(top, ["f", 12], "llvm", compatible=True)
    return stats, best, replace(written, outputs=[]), list(dict(sorted(files.items())).values())


# Few costs, so that ties are the rule.
lines = st.builds(
    ansor,
    st.sampled_from([2, 3, 4, [4], 12]),
    st.sampled_from(["llvm", "llvm -mcpu=skylake", "cuda"]),
    st.sampled_from([1.0, 2.0, 1e10]),
    st.integers(0, 2),
)
logs = st.tuples(lines, st.lists(lines | st.sampled_from(["", "# note", '{"i": [[']), max_size=12))


@settings(max_examples=40)
@given(st.lists(logs, min_size=1, max_size=4), st.integers(1, 3))
def test_spread_logs_give_the_answers_of_one_machine(tmp_path_factory, contents, top):
    folder = tmp_path_factory.mktemp("logs")
    paths = [folder / f"{number}.json" for number in range(len(contents))]
    for path, (first, rest) in zip(paths, contents, strict=True):
        path.write_text("\n".join([first, *rest]))
    with ThreadPoolExecutor(3) as executor:
        spread = answers(paths, folder / "spread", top, executor)
    assert spread == answers(paths, folder / "alone", top, None)


@pytest.mark.parametrize("logs", [OLD_DATABASES, SHARED / "corpus"], ids=["own", "corpus"])
def test_real_logs_give_the_same_on_dask_by_relative_paths(cluster, tmp_path, monkeypatch, logs):
    if not logs.exists():
        pytest.skip("the corpus is not here")
    monkeypatch.chdir(logs.parent)
    with distributed.Client(cluster) as client:
        spread = answers([logs.name], tmp_path / "spread", 2, client.get_executor())
    assert spread == answers([logs.name], tmp_path / "alone", 2, None)
    for command in ("stats", "best"):
        on_cluster = invoke(command, logs.name, "--json", "--cluster", cluster.scheduler_address)
        assert on_cluster.stdout == invoke(command, logs.name, "--json").stdout


def test_a_workers_error_names_its_line(tmp_path):
    log = tmp_path / "log.json"
    log.write_text(ansor(1, "llvm", 1.0, 0) + "\n{\n")
    with ProcessPoolExecutor(1) as pool, pytest.raises(tunebook.RecordError, match=r"log\.json:2"):
        tunebook.stats(log, strict=True, executor=pool)


def test_a_dask_worker_that_is_killed_while_building_costs_no_trial(cluster, tmp_path):
    with distributed.Client(cluster) as client:
        workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
    orphans = []

    def kill_in_mid_build():
        while not any(len(worker.children(recursive=True)) > 1 for worker in workers):
            time.sleep(0.01)
        victim = max(workers, key=lambda worker: len(worker.children(recursive=True)))
        orphans.extend(victim.children(recursive=True))
        victim.kill()

    threading.Thread(target=kill_in_mid_build, daemon=True).start()
    options = "--trials", 12, "--cluster", cluster.scheduler_address, "--json"
    result = json.loads(invoke("tune", "matmul:32x32x32", "--db", tmp_path, *options).stdout)

    assert (result["trials"], result["failed"], result["warnings"]) == (12, 0, [])
    assert len(stock_database(tmp_path)) == 12
    assert orphans
    assert_all_end(orphans)


@pytest.mark.usefixtures("shared_forkserver")
def test_a_build_that_the_cluster_gives_up_on_is_not_sent_again_but_done_here(tmp_path):
    sent = []

    class GivingUp(Executor):
        def submit(self, *call):
            sent.append(call)
            future = Future()
            future.set_exception(RuntimeError("it killed three workers"))
            return future

    with pytest.warns(UserWarning, match="the cluster failed, .*killed three") as caught:
        result = tunebook.tune("matmul:32x32x32", db=tmp_path, trials=2, executor=GivingUp())
    assert (result.trials, result.failed) == (2, 0)
    # A repeat, or a finalist that lost its library, is a further build. None is sent twice.
    assert len(set(sent)) == len(sent) >= 2
    assert any(f"so {len(sent)} builds ran here" in str(warning.message) for warning in caught)


@pytest.mark.usefixtures("shared_forkserver")
def test_tuning_says_that_it_waits_for_a_cluster_with_no_worker(tmp_path):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=0, **local) as empty,
        distributed.Client(empty) as client,
    ):
        options = {"db": tmp_path, "trials": 1, "executor": client.get_executor()}
        with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="no worker"):
            tunebook.tune("softmax:8x8", **options)


def test_an_absent_scheduler_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        refused = invoke("stats", OLD_DATABASES, "--cluster", address, status=1)
    assert f"cannot reach a Dask scheduler at {address}" in refused.stderr
