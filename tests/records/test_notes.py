"""Typed notes, and the quick way from a record to the name that its note knows it by."""

import json
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from tunebook._records import notes
from tunebook._records.notes import KernelInModel, ModelTimes, TrialNotes
from tunebook._records.record_parts import record_parts
from tunebook._records.sources import find_sources

awkward_text = st.sampled_from(["C", "],{", ",[", '"', "\\", "é", "a, b", "{}]]", "\x7f"])
values = st.recursive(
    st.integers(-9, 9) | st.floats(0, 1) | awkward_text | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward_text, inner, max_size=2),
    max_leaves=6,
)
traces = st.lists(st.lists(values, max_size=3), min_size=2, max_size=2)
targets = st.none() | st.dictionaries(st.sampled_from(["kind", "host", "mcpu"]), values)


@given(traces, st.lists(st.floats(0, 9), max_size=3), targets, values, st.booleans())
def test_a_records_parts_are_those_that_parsing_all_of_it_gives(trace, times, target, info, tight):
    separators = (",", ":") if tight else None
    line = json.dumps([3, [trace, times, target, info]], separators=separators, ensure_ascii=False)

    parts = record_parts(line.encode())

    assert parts == (notes.trace_text(trace), times, target, info, notes.record_id(line.encode()))


def test_notes_are_stored_under_the_keys_of_version_1():
    stored = {"origin": "borrowed", "from": "a.json:3", "point": {"rows": 4}, "vector_math": False}
    read = TrialNotes.from_json(stored)
    assert (read.source, read.rank, read.to_json()) == ("a.json:3", None, stored)


def test_a_value_of_the_wrong_kind_is_dropped_and_the_rest_is_kept():
    stored = {"round": "2", "rank": True, "build_s": float("nan"), "point": [], "new": 1}
    assert TrialNotes.from_json(stored | {"steady_s": 2}) == TrialNotes(steady_s=2)


def test_the_latest_whole_times_of_each_model_are_read_and_no_trial_is_made_of_them(tmp_path):
    kernels = (KernelInModel("dense", 12, 1e-3, 2e-3, 5e-4, "key"), KernelInModel("rest", 1, 1, 1))
    new = ModelTimes("net", 0.02, 0.03, 1.5, 9, kernels, threads=2, date="2026-02-01")
    old, other = replace(new, speedup=1.1, date="2026-01-01"), replace(new, name="other")
    damaged = [notes.encode_finals(model=bad) for bad in (3, {"kernels": [1]}, {"kernels": []})]
    mistyped = notes.encode_model(replace(new, name="mistyped", tuned_s="fast"))
    content = b"\n".join([*map(notes.encode_model, (new, old, other)), *damaged, mistyped, b"{"])
    for name in ("database_workload.json", "database_tuning_record.json"):
        (tmp_path / name).touch()
    (tmp_path / "tunebook_notes.jsonl").write_bytes(content)

    assert notes.read_model_times(find_sources([tmp_path])) == [new, other]
    assert list(notes.parse(content)) == []
