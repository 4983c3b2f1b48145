"""Real tuning processes that are killed, share a database, or lose their disk."""

import resource
import shutil
import subprocess
import sys
import time
from collections import Counter

import psutil
import pytest
from processes import assert_all_end
from tvm_support import commit_stock_record, invoke, notes, records, stock_database

import tunebook
from tunebook._compiler.frontend.named import named_kernel

KERNEL, OTHER = "matmul:32x32x32", "matmul:16x32x48"
TUNE = [sys.executable, "-m", "tunebook", "tune"]


def start(kernel, db, *options):
    command = [*TUNE, kernel, "--db", db, *map(str, options)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def whole_lines(db):
    log = db / "database_tuning_record.json"
    return log.read_bytes().split(b"\n")[:-1] if log.exists() else []


def wait_for(tuner, db, count):
    while len(whole_lines(db)) < count:
        assert tuner.poll() is None, tuner.stderr.read()
        time.sleep(0.002)


def test_kill_9_at_any_moment_loses_no_trial_and_leaves_no_worker(tmp_path):
    # While importing, between two timings of a batch, and while building the next batch.
    for count, delay_s in ((0, 1.0), (2, 0.0), (8, 0.15)):
        with start(KERNEL, tmp_path, "--time", "5m") as tuner:
            wait_for(tuner, tmp_path, count)
            time.sleep(delay_s)
            finished, workers = whole_lines(tmp_path), psutil.Process(tuner.pid).children(True)
            tuner.kill()
        assert_all_end(workers)
        assert whole_lines(tmp_path)[: len(finished)] == finished

    kept = len(whole_lines(tmp_path))
    for name in ("database_tuning_record.json", "tunebook_notes.jsonl"):
        with (tmp_path / name).open("r+b") as file:  # as if it had died inside a write
            file.write(file.read()[:90])
    repaired = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-repaired"))
    invoke("repair", repaired)
    assert len(stock_database(repaired)) == kept

    with pytest.warns(UserWarning, match="damaged"):
        result = tunebook.tune(KERNEL, db=tmp_path, trials=kept + 3)
    assert result.new_trials == 3
    assert len({str(trace) for trace, *_ in records(tmp_path)}) == kept + 3
    assert len(stock_database(tmp_path)) == kept + 3


def test_runs_share_a_database_while_a_reader_watches(tmp_path):
    tuners = [
        start(kernel, tmp_path, "--trials", 8, "--seed", seed, "--tuner", "random")
        for seed, kernel in enumerate((KERNEL, KERNEL, OTHER))
    ]
    counts = [0]
    while any(tuner.poll() is None for tuner in tuners):
        if whole_lines(tmp_path):
            counts.append(tunebook.stats(tmp_path).records)
        time.sleep(0.05)

    assert [tuner.communicate()[1].count("Error") + tuner.returncode for tuner in tuners] == [0] * 3
    assert counts == sorted(counts)
    assert len(set(counts)) > 2
    stats = tunebook.stats(tmp_path, strict=True)
    assert stats.workloads == 2
    assert min(Counter(note["kernel"] for note in notes(tmp_path)).values()) == 8
    assert stats.records + sum(stats.unrecorded.values()) == len(notes(tmp_path))
    assert len(stock_database(tmp_path)) == stats.records


def test_a_database_that_cannot_grow_ends_the_run_and_stays_whole(tmp_path):
    with start(KERNEL, tmp_path, "--time", "5m") as tuner:
        wait_for(tuner, tmp_path, 2)
        size = (tmp_path / "database_tuning_record.json").stat().st_size
        psutil.Process(tuner.pid).rlimit(resource.RLIMIT_FSIZE, (size + 100, size + 100))
        errors = tuner.communicate()[1]

    assert tuner.returncode == 1
    assert "File too large" in errors
    assert "Traceback" not in errors
    assert len(stock_database(tmp_path)) == len(notes(tmp_path)) >= 2


@pytest.mark.parametrize(
    ("options", "variable", "message"),
    [("ro", "DB", "read-only"), ("size=24k", "TMPDIR", "is full; set TMPDIR")],
)
def test_a_read_only_or_full_disk_is_named_and_blames_no_schedule(
    tmp_path, options, variable, message
):
    (disk := tmp_path / "disk").mkdir()
    # The mount exists for this one command alone.
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o {options} none "$0" && exec "$@"']
    if not shutil.which("unshare") or subprocess.run([*mount, disk, "true"]).returncode:
        pytest.skip("a private mount is not allowed here")
    db = (disk if variable == "DB" else tmp_path) / "db"
    command = ["env", f"{variable}={disk}", *TUNE, KERNEL, "--db", db, "--trials", "3"]
    done = subprocess.run([*mount, disk, *command], capture_output=True, text=True)

    assert done.returncode == 1
    assert message in done.stderr
    assert not whole_lines(db)


@pytest.mark.usefixtures("shared_forkserver")
def test_stocks_appends_and_a_stale_or_lost_side_file_lose_no_record(tmp_path):
    side_file = tmp_path / "tunebook_notes.jsonl"
    tunebook.tune(KERNEL, db=tmp_path, trials=2)
    stale = side_file.read_bytes()
    commit_stock_record(tmp_path, named_kernel(OTHER), 1.0)
    commit_stock_record(tmp_path, named_kernel(KERNEL), 1.0)
    assert tunebook.tune(KERNEL, db=tmp_path, trials=4).new_trials == 2

    side_file.write_bytes(stale)
    assert tunebook.tune(KERNEL, db=tmp_path, trials=3).new_trials == 1
    side_file.unlink()
    assert tunebook.tune(KERNEL, db=tmp_path, trials=1).new_trials == 1

    assert len(stock_database(tmp_path)) == 8
    assert len({str(trace) for trace, *_ in records(tmp_path)}) == 8
