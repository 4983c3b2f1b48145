"""One rule chooses records, from --db or --from, and every note names the true cause."""

import json
import random

import pytest
from tvm_support import commit_stock_record, commit_tiles

import tunebook
from tunebook._compiler.frontend.named import named_kernel
from tunebook._dispatch.lookup import Dispatch
from tunebook._tvm import targets

MATMUL = named_kernel("matmul:32x64x64")
X86 = "llvm -mtriple=x86_64-linux-gnu -mcpu="
HASWELL, SKYLAKE = (targets.resolve(X86 + cpu, 2) for cpu in ("haswell", "skylake"))
EIGHT_THREADS = targets.resolve(X86 + "haswell", 8)
ARM = targets.resolve("llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72", 2)
CUDA = targets.resolve("cuda -arch=sm_80")


@pytest.fixture(params=["--db", "--from"])
def ask(request, tmp_path):
    def answer(mod=MATMUL, borrows=True):
        db, sources = (tmp_path, ()) if request.param == "--db" else (None, [tmp_path])
        return Dispatch(db, sources, borrows).answer(mod, HASWELL)

    return answer


def edit_record(db, change):
    log = db / "database_tuning_record.json"
    record = json.loads(log.read_text())
    change(record[1])
    log.write_text(json.dumps(record) + "\n")


def test_a_record_for_another_architecture_only_lends(tmp_path, ask):
    commit_tiles(tmp_path, MATMUL, 1e-6, ARM)
    assert (ask().trial, ask().loan.donor.relation) == (None, "same")
    assert ask(borrows=False) == "each of its records is for another architecture"


def test_the_device_counts_first_then_the_threads_then_the_time(tmp_path, ask):
    ladder = [
        (1e-6, targets.resolve(X86 + "skylake", 1), "on another device (skylake) with 1 thread"),
        (1e-5, SKYLAKE, "on another device (skylake)"),
        (1e-4, EIGHT_THREADS, "with 8 threads"),
        (1e-2, HASWELL, ""),
        (1e-3, HASWELL, ""),
    ]
    for seconds, target, note in ladder:
        commit_tiles(tmp_path, MATMUL, seconds, target)
        assert (ask().trial.run_secs, ask().note) == ((seconds,), note and f"tuned {note}")
        record = tunebook.ApplyHistoryBest(tmp_path).query_tuning_record(MATMUL, HASWELL, "m")
        assert float(record.run_secs[0]) == seconds


def test_records_of_a_database_and_of_other_logs_compare_whatever_their_targets(tmp_path):
    commit_tiles(tmp_path / "db", MATMUL, 1e-3, HASWELL)
    commit_tiles(tmp_path / "arm", MATMUL, 1e-6, ARM)
    found = Dispatch(tmp_path / "db", [tmp_path / "arm"], True).answer(MATMUL, HASWELL)
    assert found.trial.run_secs == (1e-3,)


def test_with_no_borrowing_the_note_says_why_no_record_is_exact(tmp_path, ask):
    commit_tiles(tmp_path, MATMUL, 1e-3, HASWELL)
    assert ask(named_kernel("matmul:8x8x8"), borrows=False) == "no exact record"
    edit_record(tmp_path, lambda record: record[0][0].append(["Vectorize", ["l999"], [], []]))
    assert ask(borrows=False) == "each of its records has a trace that does not replay"
    vnni = ["Tensorize", ["b0"], ["dot_16x4_vnni", 1], []]
    edit_record(tmp_path, lambda record: record[0][0].append(vnni))
    assert ask(borrows=False) == "each of its records uses instructions that the target lacks"
    edit_record(tmp_path, lambda record: record.__setitem__(2, targets.as_json(CUDA)))
    assert ask(borrows=False) == "each of its records is for another kind of target"


@pytest.mark.parametrize(
    ("donor", "wanted", "cause"),
    [
        ("matmul:32x64x64", "matmul:2x2x64", "which this kernel does not have"),
        ("matmul:2x2x64", "matmul:64x64x64", "suits this kernel better"),
        ("stock softmax:16x64", "softmax:32x64", "and this kernel has no tiles"),
        ("stock matmul:2x2x64", "matmul:64x64x64", "for a kernel that is tiled in another way"),
    ],
)
def test_a_donor_that_does_not_fit_is_refused_for_its_own_cause(
    tmp_path, ask, donor, wanted, cause
):
    commit = commit_stock_record if donor.startswith("stock") else commit_tiles
    # A donor that is its own default lends no decisions, so nothing about it could be refused.
    options = {} if donor.startswith("stock") else {"rng": random.Random(0)}
    commit(tmp_path, named_kernel(donor.split()[-1]), 1e-3, HASWELL, **options)
    assert cause in ask(named_kernel(wanted))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record[0][1].pop(), "is of a sketch that this release does not have"),
        (lambda record: record[0][1].append([10**6, 0]), "has a damaged trace"),
        (lambda record: record[2].update(mattr=7), "has a target that this TVM cannot read"),
    ],
)
def test_a_donor_that_cannot_be_decoded_says_which_part_is_at_fault(tmp_path, ask, change, cause):
    commit_tiles(tmp_path, MATMUL, 1e-3, HASWELL)
    edit_record(tmp_path, change)
    assert cause in ask(named_kernel("matmul:64x64x64"))
