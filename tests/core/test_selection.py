"""Our selection rule and TVM's, each against its plain statement."""

import itertools
import json

import pytest
from core import logs, rules
from hypothesis import given
from hypothesis import strategies as st

import tunebook
from tunebook.compat import auto_scheduler, autotvm

BOTH = (False, True)


def position_of(state):
    return None if state is None else state.transform_steps[1][1]


@given(logs.logs, st.none() | logs.devices)
def test_our_rule_ranks_as_stated(folder, log, device):
    records = tunebook.read(logs.write(folder / "log", log, logs.ansor))
    target = device and device.text
    for key, compatible, any_kind in itertools.product(logs.KEYS, BOTH, BOTH):
        expected = rules.our_ranking(log, key, device, compatible, any_kind)
        top = records.top(4, key, target, compatible=compatible, any_kind=any_kind)
        assert [(hit.line - 1, hit.factor) for hit in top] == expected[:4]
        best = records.best(key, target, compatible=compatible, any_kind=any_kind)
        assert best == (top[0] if top else None)


@given(logs.logs, st.none() | logs.keys, st.none() | logs.devices)
def test_load_best_record_follows_tvm(folder, log, key, device):
    path = logs.write(folder / "log", log, logs.ansor)
    for compatible in BOTH:
        inp, _ = auto_scheduler.load_best_record(path, key, device and device.text, compatible)
        expected = rules.tvm_best_record(log, key, device, compatible)
        assert position_of(inp and inp.state) == expected


@pytest.mark.parametrize("compatible", BOTH)
@given(log=logs.logs, cut=st.integers(0, 30), n_lines=st.none() | st.integers(0, 30))
def test_ansors_history_follows_tvm_from_files_and_pairs(folder, compatible, log, cut, n_lines):
    lines = logs.lines(log, logs.ansor)
    (folder / "log").write_text("".join(lines[:cut]))
    sources = [folder / "log", *map(auto_scheduler.load_record_from_string, lines[cut:])]
    history = auto_scheduler.ApplyHistoryBest(sources, n_lines, compatible)
    for key, device in itertools.product(logs.KEYS, logs.DEVICES[2:]):
        expected = rules.tvm_history(log[:n_lines], key, device, compatible)
        assert position_of(history.query(device.text, key, True, None, "main")) == expected


@given(logs.logs, st.sampled_from([logs.autotvm, logs.old_autotvm]))
def test_autotvms_history_follows_tvm(folder, log, form):
    log = [trial._replace(config=position) for position, trial in enumerate(log)]
    history = autotvm.ApplyHistoryBest(logs.write(folder / "log", log, form))
    for key, device in itertools.product(logs.KEYS, logs.DEVICES[2:]):
        config = history._query_inside(device.text, json.loads(key))
        expected = rules.tvm_history(log, key, device, False, rules.unflattened)
        assert (config and config.index) == expected


@pytest.mark.parametrize(
    ("form", "keep_best", "rule"),
    [
        (logs.ansor, auto_scheduler.distill_record_file, rules.tvm_distilled),
        (logs.autotvm, autotvm.pick_best, rules.tvm_picked),
    ],
)
@given(log=logs.logs, cut=st.integers(0, 30))
def test_distilling_keeps_tvms_lines_in_tvms_order(folder, form, keep_best, rule, log, cut):
    lines = logs.lines(log, form)
    (folder / "in").write_text("".join(lines[:cut]))
    (folder / "out").write_text("".join(lines[cut:]))
    keep_best(folder / "in", folder / "out")
    assert (folder / "out").read_text() == "".join(lines[position] for position in rule(log))
