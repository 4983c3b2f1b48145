"""Each reason that a run gives for ending, or for having no result, is the one that held."""

import contextlib
import time

import pytest
import tvm
from tvm import te
from tvm_support import HOST, QUICK, Pretending, done, notes, tvm_module

from tunebook import TunebookError
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import LOST, Failure, Scheduled
from tunebook._tuning.run import run_tuning
from tunebook._tuning.settings import Settings
from tunebook.search import Scheduler

SPEC = "matmul:32x32x32"


class FailingBuilds(Pretending):
    def build(self, job, deadline):
        return done(Failure("build", "no luck"))


@pytest.fixture(scope="module")
def server():
    with Forkserver() as running:
        yield running


@pytest.fixture
def tune(server, tmp_path):
    def run(kind=Pretending, model=SPEC, progress=None, **options):
        settings = Settings(tmp_path, **{"tuner": "random", **options})
        return run_tuning([model], settings, kind(server, QUICK, HOST), time.monotonic(), progress)

    return run


def stop(_):
    raise StopIteration


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"progress": stop}, "the progress callback ended the search"),
        ({"time_s": 1e-9}, "the time ran out"),
    ],
)
def test_a_run_with_no_trial_names_what_ended_it(tune, options, cause):
    with pytest.raises(TunebookError, match=f"^nothing was measured, as {cause}$"):
        tune(**options)


def test_the_time_limit_ends_a_run_that_has_trials(tune, monkeypatch):
    real, skipped_s = time.monotonic, [0]
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped_s[0])

    def skip_an_hour(result):
        skipped_s[0] = 3600 * (result.trials >= 3)

    assert 3 <= tune(time_s=1800, trials=500, progress=skip_an_hour).trials < 100


def test_earlier_failures_are_named_beside_the_limit_that_keeps_a_run_from_going_on(tune):
    with pytest.raises(TunebookError, match="all 3 trials failed:\n  3 x build: no luck"):
        tune(FailingBuilds, trials=3)
    with pytest.raises(TunebookError, match=r"asked for are used up\n  every trial failed"):
        tune(trials=3)


def test_a_stored_record_that_fails_is_not_called_a_failed_trial(tune):
    tune(trials=1)
    with contextlib.suppress(TunebookError):
        tune(FailingBuilds, trials=2, progress=(results := []).append)
    assert results[-1].kernels[0].note == "every stored record that was timed again failed"
    assert "database_tuning_record.json:1 fails: build: no luck" in results[-1].warnings[0]


def test_a_kernel_whose_unscheduled_form_fails_is_named(tune):
    class NoReference(Pretending):
        def make_reference(self, job, deadline):
            return done(Failure("crash", "signal 11"))

    with pytest.raises(TunebookError, match=r"as the unscheduled kernel fails.*\(crash: signal 11"):
        tune(NoReference, trials=3)


def test_trials_that_end_early_say_why(tune):
    result = tune(trials=50, scheduler=Scheduler(budget=4, round_trials=2))
    assert result.warnings == ("the trials ended early, as the scheduler picks no kernel",)


def test_a_kernel_that_is_given_up_is_not_said_to_have_no_candidates(tune):
    class FailingOrRepeating(Pretending):
        def build(self, job, deadline):
            if job.subject.reference.endswith("/0.reference"):
                return done(Failure("build", "no luck"))
            return done(None, Scheduled([[], []], [], "the only program"))

    result = tune(FailingOrRepeating, tvm_module([SPEC, "softmax:1x2"]), trials=100)

    assert result.warnings == (
        "the trials ended early, as a kernel is given up after 32 failures with no success; "
        "no candidate is left to try",
    )
    assert [kernel.note for kernel in result.kernels] == ["every trial failed", ""]


def test_a_candidate_whose_device_is_lost_is_neither_stored_nor_tried_again(tune, tmp_path):
    built = []

    class LosingOne(Pretending):
        def build(self, job, deadline):
            built.append(job)
            return super().build(job, deadline)

        def race(self, job, deadline):
            is_lost = job.entrants[0] == built[1].library
            return done(Failure(LOST, "gone")) if is_lost else super().race(job, deadline)

    result = tune(LosingOne, trials=4)

    assert (result.trials, result.failed, len(built)) == (4, 0, 5)
    assert built[1].point not in [note["point"] for note in notes(tmp_path)]


def test_a_kernel_that_cannot_be_timed_is_refused_for_its_own_reason(tune):
    def copy(shape, *scalars):
        x = te.placeholder(shape)
        func = te.create_prim_func([*scalars, x, te.compute(shape, lambda i: x[i])])
        return tvm.IRModule({"main": func})

    with pytest.raises(TunebookError, match="give the shapes of its inputs"):
        tune(model=copy((te.var("n"),)))
    with pytest.raises(TunebookError, match="it has a parameter that is no tensor"):
        tune(model=copy((4,), te.var("unused")))
