"""Tuning real kernels from Python."""

import json
from statistics import fmean

import numpy as np
import pytest
import tvm_ffi
from tvm_support import (
    HOST,
    commit_stock_record,
    notes,
    records,
    run_executable,
    stock_database,
    tvm_module,
)

import tunebook
from tunebook._compiler.frontend.named import named_kernel
from tunebook._records.database import Trial
from tunebook._records.notes import TrialNotes
from tunebook._schedules import backends
from tunebook._tvm import meta_schedule

pytestmark = pytest.mark.usefixtures("shared_forkserver")

SPEC = "matmul:24x48x32"
MOD = named_kernel(SPEC)


def tune(db, model=SPEC, threads=2, **options):
    return tunebook.tune(model, db=db, threads=threads, min_repeat_ms=0.2, **options)


def test_a_second_run_goes_on_and_tries_nothing_twice(tmp_path):
    assert tune(tmp_path, MOD["main"], trials=5).trials == 5
    first = [trace for trace, *_ in records(tmp_path)]

    result = tune(tmp_path, trials=11)

    traces = [trace for trace, *_ in records(tmp_path)]
    assert (result.trials, result.new_trials, len(traces)) == (11, 6, 11)
    assert traces[:5] == first
    assert (
        len({tvm_ffi.structural_hash(meta_schedule.replay(t, MOD, HOST).mod) for t in traces}) == 11
    )
    assert {note["threads"] for note in notes(tmp_path)} == {2}
    assert tune(tmp_path, trials=11).new_trials == 0

    (tmp_path / "tunebook_notes.jsonl").unlink()
    tune(tmp_path, trials=4)
    traces = [json.dumps(trace) for trace, *_ in records(tmp_path)]
    assert len(traces) == len(set(traces)) == 15


@pytest.mark.parametrize("tuner", ["auto", "droplet", "ga-dqn", "xgb", "ga", "random", "grid"])
def test_stock_and_we_pick_the_same_record_and_it_is_right(tmp_path, tuner):
    result = tune(tmp_path, trials=11, tuner=tuner)

    assert (result.trials, result.failed) == (11, 0)
    assert tuner in {note["origin"] for note in notes(tmp_path)}
    assert result.kernels[0].best_s <= result.kernels[0].default_s
    theirs = stock_database(tmp_path).query_ir_module(MOD, HOST, "main")
    ours = tunebook.ApplyHistoryBest(tmp_path).query_ir_module(MOD, HOST, "main")
    assert tvm_ffi.structural_equal(ours, theirs)
    a, b = (np.random.default_rng(0).random(shape, "float32") for shape in ((24, 32), (32, 48)))
    found = run_executable(tunebook.compile(SPEC, db=tmp_path), a, b)
    np.testing.assert_allclose(found[0], a @ b, rtol=1e-5)


def test_early_stopping_and_a_callback_each_end_a_run(tmp_path):
    def stop(result):
        if result.trials:
            raise StopIteration

    assert tune(tmp_path / "a", trials=500, progress=stop).trials < 100
    assert tune(tmp_path / "b", trials=500, early_stopping=2).trials < 100


@pytest.mark.parametrize("rule", ["default", "published", "round-robin"])
def test_a_run_follows_the_scheduler_and_plan_goes_on_from_its_rounds(tmp_path, rule):
    # Picks follow measured times, so these differ a thousandfold and no second thread can stall.
    specs = ["softmax:4x16", "matmul:256x768x768", "softmax:4x32"]
    scheduler = tunebook.search.Scheduler(rule, round_trials=2)
    result = tune(tmp_path, tvm_module(specs), threads=1, trials=9, scheduler=scheduler)

    rounds = [note["round"] for note in notes(tmp_path)]
    assert rounds == sorted(rounds)
    assert [rounds.count(number) for number in (0, 1)] == [0, 3]
    assert max(map(rounds.count, rounds[3:])) == 2
    small, large, other = (kernel.trials for kernel in result.kernels)
    assert large > 1
    if rule == "round-robin":
        assert min(small, other) > 1
    if rule == "default":
        (task,) = tunebook.plan(tmp_path, models=[tvm_module(specs)], scheduler=scheduler).tasks
        assert (task.name, task.trials, task.rounds) == ("k1", 7, len(set(rounds)))


def test_droplet_polishes_stocks_best_record(tmp_path):
    commit_stock_record(tmp_path, MOD, 0.5, seed=1)
    best = commit_stock_record(tmp_path, MOD, 0.1, seed=2)
    before = records(tmp_path)
    sketch = backends.Traced(meta_schedule.trace_json(best.trace))

    result = tune(tmp_path, trials=4, tuner="droplet")

    assert result.trials == 4
    assert records(tmp_path)[:2] == before
    steps = [note for note in notes(tmp_path) if note["origin"] != "default"]
    assert [note["sketch"] for note in steps] == [sketch.name] * 3
    start = json.loads(json.dumps(sketch.guesses()[0]))
    assert sum(steps[0]["point"][knob] != value for knob, value in start.items()) == 1


def test_a_record_stored_with_a_lucky_time_loses_its_place(tmp_path):
    from tunebook._dispatch.history import History

    spec = "matmul:96x96x96"
    tune(tmp_path, spec, trials=1, threads=1)  # two threads can stall on a busy machine
    history, mod = History(tmp_path), named_kernel(spec)
    number, _ = history.add(mod)
    serial = backends.own_sketches(mod, HOST)[-1]
    trace = meta_schedule.trace_json(serial.apply(mod, HOST, {"vectors": 1, "parallel": 0}).trace)
    target = history.database.trials(number)[0].target
    history.database.append(
        number, Trial(trace, (1e-9, 1e-9), target, None, TrialNotes(origin="auto"))
    )

    tune(tmp_path, spec, trials=4, threads=1)

    best = min(records(tmp_path), key=lambda record: fmean(record[1]))
    assert best[0] != trace


def test_every_kernel_gets_a_trial_before_any_gets_two_or_the_shortfall_is_stated(tmp_path):
    specs = [f"softmax:4x{columns}" for columns in (16, 24, 32)]
    with pytest.warns(UserWarning, match="1 of 3 kernels got no trial, as the trials .* used up"):
        tune(tmp_path, specs, trials=2)
    assert [kernel.trials for kernel in tune(tmp_path, specs, trials=3).kernels] == [1, 1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tuner": "best"}, "no tuner 'best'"),
        ({"tuner": "round"}, "a rank model go together"),
        ({"tuner_options": {"restart": False}}, "auto has no option 'restart'"),
        ({"tuner_options": {"trials": 3}}, "on kernels, auto has no option"),
        ({"scheduler": "fair"}, "no rule 'fair'"),
        ({"trials": 0}, "trials must be positive"),
        ({"repeat": 0}, "repeat must be positive"),
        ({"target": "llvm -mtriple=riscv64-linux-gnu"}, "does not run riscv64"),
        ({"time_s": 0.01}, "the time ran out"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    with pytest.raises(tunebook.TunebookError, match=message):
        tune(tmp_path, **options)
