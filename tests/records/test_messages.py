"""Each message of a log command that gives a cause, tested by making that cause happen."""

import os
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from records.samples import ADD, MATMUL_32, ansor, database, meta, run, write

import tunebook
from tunebook._records.sources import damage


def test_damage_that_a_rewrite_set_aside_is_not_sent_to_repair(tmp_path):
    log, other = write(tmp_path / "log", ansor(), "{"), tmp_path / "other"
    assert "`tunebook repair` mends a log" in run("merge", log, "-o", other).stderr
    in_place = run("merge", log, "-o", log).stderr
    assert f"is now in {log}.rejected" in in_place
    assert "repair" not in in_place


def test_a_file_that_was_not_read_to_its_end_is_not_said_to_hold_no_record(tmp_path):
    late = write(tmp_path / "late", *["\1\0\0" * 1000] * 200, ansor())
    assert "at its start, and was read no further" in run("stats", late).stderr
    assert "no tuning record. It looks" in run("stats", write(tmp_path / "prose", "Hi")).stderr
    write(tmp_path / "log", ansor())
    assert "2 files in which no tuning record was found" in run("stats", tmp_path).stderr


@pytest.mark.parametrize("record", [ansor(), meta()])
def test_the_end_of_a_torn_record_is_not_taken_for_a_workload(tmp_path, record):
    log = write(tmp_path / "log", '["SP", 2, 0], ["PR", 2]]', record)
    assert [bad.line for bad in tunebook.stats(log).skipped] == [1]
    assert tunebook.repair(log)[0].records == 1


def test_repair_refuses_to_misnumber_the_workloads_of_a_lone_file(tmp_path):
    for damaged in (ADD[:99], "\0" * 99):
        log = write(tmp_path / "log", damaged, MATMUL_32)
        assert "damage where a workload may have been" in run("repair", log).stderr
        assert [path.name for path in tmp_path.iterdir()] == ["log"]


def test_each_record_that_lacks_its_workload_says_why(tmp_path):
    skipped = tunebook.stats(database(tmp_path, [ADD[:99]], [meta(0), meta(1)])).skipped
    assert [bad.reason for bad in skipped[1:]] == [
        "its workload, number 0, is damaged",
        "its workload, number 1, is not in the workload file",
    ]
    assert damage(1, skipped)[0].startswith("1 damaged line was skipped")


def test_a_broken_pool_is_named_once_and_costs_nothing(tmp_path):
    logs = [write(tmp_path / name, ansor(), "{") for name in "abc"]
    with ProcessPoolExecutor(1) as pool:
        pool.submit(os._exit, 1).exception()
        with pytest.warns(UserWarning, match=r"failed on .*a \(BrokenProcessPool") as said:
            written = tunebook.distill(*logs, output=logs[0], executor=pool)
    assert (len(said), written.records, written.written) == (1, 3, 1)
    assert (tmp_path / "a.rejected").read_text() == "{\n"


def test_a_call_that_the_executor_gave_up_on_is_not_submitted_again(tmp_path):
    class Losing(Executor):
        submitted = 0

        def submit(self, *arguments):
            self.submitted += 1
            future = Future()
            future.set_exception(RuntimeError("4 workers died"))
            return future

    executor = Losing()
    with pytest.warns(UserWarning, match="4 workers died.* is read here"):
        assert tunebook.stats(write(tmp_path / "log", ansor()), executor=executor).records == 1
    assert executor.submitted == 1


def test_a_cluster_with_no_worker_is_said_to_be_waited_for(tmp_path, monkeypatch):
    import distributed

    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    local |= {"worker_dashboard_address": "127.0.0.1:0", "processes": False, "silence_logs": 50}
    logs, said = [write(tmp_path / name, ansor()) for name in "ab"], []
    with distributed.LocalCluster(n_workers=0, **local) as cluster:

        def add_a_worker(message):
            said.append(message)
            cluster.scale(1)

        monkeypatch.setattr("tunebook._spreading._ASK_S", 0.01)
        monkeypatch.setattr("tunebook._cli.output.warn", add_a_worker)
        assert "2 records" in run("stats", *logs, "--cluster", cluster.scheduler_address).stdout
    assert said.count("The cluster has no worker. Waiting for one to join.") == 1


def test_a_worker_that_lacks_the_log_is_named_as_the_cause(tmp_path):
    log = write(tmp_path / "log", ansor())

    class Elsewhere(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            hidden = log.rename(tmp_path / "hidden")
            future = super().submit(function, *arguments)
            future.result()
            hidden.rename(log)
            return future

    with Elsewhere() as executor, pytest.raises(tunebook.TunebookError, match="worker has no file"):
        tunebook.stats(log, executor=executor)
