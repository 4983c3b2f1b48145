"""Where a run's trials go, when it stops, and what it starts a kernel from."""

import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from tvm_support import HOST, Pretending, done, notes, tune_with, tvm_module

from tunebook._cli.progress import print_summary
from tunebook._compiler.frontend.named import named_kernel
from tunebook._schedules.backends import own_sketches
from tunebook._tuning import task_scheduler, warm_start
from tunebook._tuning.settings import Settings
from tunebook._tuning.sketch_search import SketchSearch

pytestmark = pytest.mark.usefixtures("shared_forkserver")

SPECS = ["matmul:64x64x64", "matmul:64x64x128", "matmul:64x64x192"]


def flat(*seconds):
    """Return a measurer for which no schedule of a kernel is faster than another."""

    class Flat(Pretending):
        def race(self, job, deadline):
            kernel = int(job.subject.reference.rpartition("/")[2].partition(".")[0])
            return done([[seconds[kernel]] * 5 for _ in job.entrants])

    return Flat


def test_a_run_drops_a_negligible_kernel_and_stops_when_the_rest_gain_nothing(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(task_scheduler, "_MOST_FRUITLESS", 40)
    measurer = flat(1e-4, 1, 0.006)
    result = tune_with(measurer, tvm_module(SPECS), tmp_path, time_s=3600, tuner="random")

    tiny, large, small = (kernel.trials for kernel in result.kernels)
    assert tiny == 1
    assert 32 < small < 64
    assert 40 < large < 64
    assert (result.stopped_early, result.warnings) == (task_scheduler.NOTHING_MORE, ())
    print_summary(result)
    assert f"Stopped early, as {task_scheduler.NOTHING_MORE}." in capsys.readouterr().out


def test_trials_that_were_asked_for_are_all_made(tmp_path, monkeypatch):
    monkeypatch.setattr(task_scheduler, "_MOST_FRUITLESS", 4)
    result = tune_with(flat(1), SPECS[0], tmp_path, trials=30, tuner="random")
    assert (result.trials, result.stopped_early) == (30, "")


def test_a_slow_build_holds_up_no_other_build(tmp_path):
    slow, builds = Future(), []

    class OneSlow(Pretending):
        def build(self, job, deadline):
            builds.append(super().build(job, deadline))
            if len(builds) == 20:
                slow.set_result(builds[1].result())
            return slow if len(builds) == 2 else builds[-1]

    assert tune_with(OneSlow, SPECS[0], tmp_path, trials=24, tuner="random").trials == 24


def test_what_is_built_when_the_search_ends_is_still_timed(tmp_path, monkeypatch):
    clock, built = SimpleNamespace(now=time.monotonic()), []
    monkeypatch.setattr("tunebook._tuning.run.time", SimpleNamespace(monotonic=lambda: clock.now))

    class JustInTime(Pretending):
        def build(self, job, deadline):
            built.append(job)
            clock.now = deadline
            return super().build(job, deadline)

        def race(self, job, deadline):
            if job.is_challenge and clock.now >= deadline:
                (late := Future()).set_result(None)
                return late
            return super().race(job, deadline)

    tune_with(JustInTime, SPECS[0], tmp_path, time_s=3600, tuner="random")
    assert len(notes(tmp_path)) == len(built) > 1


def test_a_donor_lends_what_it_changed_and_the_kernel_keeps_the_rest_of_its_default():
    donor, sketch = (
        own_sketches(named_kernel(spec), HOST)[0]
        for spec in ("matmul:512x512x512", "matmul:21x1024x256")
    )
    task = SimpleNamespace(search=SimpleNamespace(leading_sketches=[sketch]))
    theirs, ours = donor.guesses()[0], sketch.guesses()[0]
    assert theirs != ours
    unroll = next(value for value in sketch.knobs["unroll"] if value != theirs["unroll"])

    assert warm_start._changed(task, donor, theirs, "log") == []
    assert warm_start._changed(task, donor, theirs | {"unroll": unroll}, "log") == [
        (sketch, ours | {"unroll": unroll}, "log")
    ]


@pytest.mark.parametrize("tuner", ["auto", "droplet", "random"])
def test_a_tuner_proposes_no_two_points_that_settle_to_one(tuner):
    settings = Settings(db="unused", tuner=tuner)
    search = SketchSearch(named_kernel("depthwise:1x8x16x3x1"), HOST, settings, 0, 100, {})
    programs = []
    for number in range(40):
        proposal = search.ask()
        search.tell(proposal, [2 - number / 40])
        programs.append((proposal.sketch.name, str(proposal.sketch.settled(proposal.point))))
    assert len(set(programs)) == 40
