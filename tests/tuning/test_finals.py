"""The finals, alone and inside a model."""

import math
from dataclasses import replace
from statistics import fmean

import pytest
from faulty_sketch import Aborting
from tvm_support import LaterIsFaster, Net, commit_stock_record, records, tune_with

from tunebook._compiler.frontend.named import named_kernel
from tunebook._records.database import UnparsedTrial
from tunebook._records.notes import TrialNotes
from tunebook._tuning.leaderboard import Candidate, Leaderboard, RaceResult

pytestmark = pytest.mark.usefixtures("shared_forkserver")


def test_the_finals_pick_the_steady_candidate_and_store_it_lowest():
    lucky, steady, unraced = (
        Candidate(UnparsedTrial(b"[]", (seconds,) * 2, None, None, TrialNotes()), is_ours=True)
        for seconds in (0.9, 1.1, 0.95)
    )
    board = Leaderboard([lucky, steady, unraced], pvalue=0.05)

    board.settle([lucky, steady], [[1.2] * 6, [1.0] * 5 + [9.0]])

    assert board.best is steady
    assert board.undercutting() == [steady, unraced]
    new_times = {trial.run_secs[0]: fmean(times) for trial, times in board.take_new_times()}
    assert new_times == pytest.approx({0.9: 1.2, 1.1: 1.0})
    assert board.take_new_times() == []


def test_drift_is_taken_out_and_disturbed_samples_count_for_little():
    rival = Candidate(UnparsedTrial(b"[]", (1.0,) * 3, None, None, TrialNotes()), is_ours=True)
    assert RaceResult("", [3.0] * 3, rival, [2.0] * 3).steady_samples == [1.5] * 3
    assert RaceResult("", [1.0] * 3, rival, [9.0, 9.0, 1.0]).steady_samples == [1.0] * 3
    assert RaceResult("", [1.0, 9.0], rival, [1.0] * 2).steady_samples == [1.0, 1.1]


@pytest.mark.parametrize("crashes", [False, True])
def test_finals_inside_the_model_run_in_a_worker_and_a_crash_there_costs_nothing(tmp_path, crashes):
    in_model, alone, jobs = [], [], []

    class Watching(LaterIsFaster):
        def build(self, job, deadline):
            jobs.append(job)
            return super().build(job, deadline)

        def race(self, job, deadline):
            alone.append(not job.is_challenge)
            return super().race(job, deadline)

        def race_in_model(self, job, expected_run_s):
            if crashes and in_model:  # the first is the profile
                fault = {"sketch": Aborting(), "point": {}, "known": frozenset()}
                aborting = replace(jobs[0], library=self.new_library(), **fault)
                assert self.build(aborting, math.inf).result().value is None
                job = replace(job, libraries=dict.fromkeys(job.libraries, (aborting.library,)))
            in_model.append(super().race_in_model(job, expected_run_s))
            return in_model[-1]

    net = Net(x=[24, 64])
    model = net.model(net.op("Softmax", net.op("MatMul", "x", net.weights(64, 64))))
    result = tune_with(Watching, model, tmp_path, trials=4, only="*matmul*")

    assert (result.trials, result.failed, len(records(tmp_path))) == (4, 0, 4)
    assert any(alone) == crashes
    if crashes:
        assert result.warnings == (
            "the winners were not timed inside the model: crash: the run worker ended with "
            "signal 6 (Aborted)",
        )
    else:
        (samples,) = in_model[1].value.samples.values()
        assert result.warnings == ()
        assert len(samples) > 1
        assert {len(own) for own in samples} == {15}


def test_another_tools_record_that_compile_would_wrongly_prefer_is_named(tmp_path):
    commit_stock_record(tmp_path, named_kernel("matmul:24x48x32"), 1e-9)
    result = tune_with(LaterIsFaster, "matmul:24x48x32", tmp_path, trials=2)
    (warning,) = result.warnings
    assert "is no faster than the best found here, but is stored with a lower time" in warning
