"""Typed notes, and the quick way from a record to the name that its note knows it by."""

import json

from hypothesis import given
from hypothesis import strategies as st

from tunebook._records import notes
from tunebook._records.notes import TrialNotes
from tunebook._records.record_parts import record_parts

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
