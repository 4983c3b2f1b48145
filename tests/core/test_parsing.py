"""The Rust reader against Python's own JSON parser."""

import json
import math
import warnings

import pytest
from core import logs, rules
from hypothesis import given, settings
from hypothesis import strategies as st

import tunebook
from tunebook import _core

FORMS = {
    logs.ansor: "ansor",
    logs.autotvm: "autotvm",
    logs.old_autotvm: "autotvm",
    logs.meta_schedule: "metaschedule",
}
forms = st.sampled_from(list(FORMS))
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=70),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=12,
)
SAMPLE = rules.Trial('["f", [8, 4], "int8"]', logs.DEVICES[4], [0.25, 1e-05], 0)


def spell(value, random):
    """Write JSON with any spacing, key order and escaping."""
    if isinstance(value, dict):
        pairs = random.sample(list(value.items()), len(value))
        inside = ",".join(f"{spell(key, random)}:{spell(item, random)}" for key, item in pairs)
        text = "{" + inside + "}"
    elif isinstance(value, list | tuple):
        text = "[" + (",".join(spell(item, random) for item in value) or " ") + "]"
    else:
        text = json.dumps(value, ensure_ascii=random.random() < 0.5)
    return random.choice(["", "", " ", "\t "]) + text + random.choice(["", "", "  "])


def is_json(line):
    try:
        json.loads(line.decode())
    except ValueError:
        return False
    return True


def carrying(record, payload):
    """Put a value where the reader only steps over it."""
    if isinstance(record, list):
        record[1][0][1].append([1, payload])
    elif "config" in record:
        record["config"]["entity"].append(["extra", "ot", payload])
    elif record["v"] == 0.1:
        record["i"][5]["e"].append(["extra", "ot", payload])
    else:
        record["i"][1][1].append(["PR", payload])
    return record


@given(
    st.lists(st.tuples(forms, logs.trials, json_values), min_size=1, max_size=6),
    st.randoms(use_true_random=True),
    st.sampled_from(["\n", "\r\n", "\n\n# a comment\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_spelling_of_a_log_gives_its_records(folder, entries, random, ending, encoding):
    texts = [
        spell(carrying(form(trial, stamp), payload), random)
        for stamp, (form, trial, payload) in enumerate(entries)
    ]
    (folder / "log").write_bytes(ending.join(texts).encode(encoding))

    records = tunebook.read(folder / "log", strict=True)

    assert [record.text.decode().strip(" \t") for record in records] == [
        t.strip(" \t") for t in texts
    ]
    for stamp, (record, (form, trial, _)) in enumerate(zip(records, entries, strict=True)):
        assert (record.format, record.line) == (FORMS[form], 1 + stamp * ending.count("\n"))
        assert record.target.split()[0] == trial.device.kind
        if form is logs.meta_schedule:
            trial = trial._replace(error_no=0)
        else:
            assert (rules.decode(record.workload), record.timestamp) == (
                rules.decode(trial.key),
                stamp,
            )
        assert record.cost_s == (trial.cost if trial.succeeded else None)


@given(forms, st.lists(st.floats(1e-9, 1e3), min_size=1, max_size=30), st.integers(1, 12))
def test_the_cost_is_numpys_mean_to_the_last_bit(folder, form, times, repeats):
    trial = SAMPLE._replace(times=times * repeats)
    [record] = tunebook.read(logs.write(folder / "log", [trial], form))
    assert record.cost_s == trial.cost


@settings(max_examples=200)
@given(forms, json_values, st.randoms(use_true_random=True))
def test_a_line_that_is_not_json_is_never_accepted(form, payload, random):
    clean = spell(carrying(form(SAMPLE), payload), random).encode()
    assert _core.check_line(clean) is None
    for _ in range(50):
        start = random.randrange(len(clean))
        noise = bytes(random.choices(b'[]{},:"\\ 01-.eEx\0\x1f\xc3\xff', k=random.randrange(3)))
        line = clean[:start] + noise + clean[start + random.choice([0, 1, 1, 2, 70]) :]
        assert is_json(line) or _core.check_line(line), line


@pytest.mark.parametrize("form", FORMS)
def test_damage_at_each_byte_is_reported_and_spares_the_neighbours(tmp_path, form):
    clean = json.dumps(form(SAMPLE)).encode()
    changed = (
        clean[:at] + byte + clean[at + 1 :]
        for at in range(len(clean))
        for byte in (b"", b'"', b",", b"]", b"{", b"x", b"0", b"\xff")
    )
    damaged = [line for line in changed if not is_json(line)]
    # A clean line comes before each, since the reader remembers parts that it has checked.
    pairs = b"".join(b"\n" + clean + b"\n" + line for line in damaged)
    (tmp_path / "log").write_bytes(logs.workload_line().encode() + pairs)

    with pytest.warns(UserWarning, match=f"{len(damaged)} damaged"):
        records = tunebook.read(tmp_path / "log")

    assert [record.line for record in records] == list(range(2, 2 * len(damaged) + 1, 2))
    assert [bad.line for bad in records.bad_lines] == [r.line + 1 for r in records][:1000]


@given(forms, json_values, st.data())
def test_json_of_the_wrong_shape_is_a_record_or_a_reported_line(folder, form, value, data):
    record = part = json.loads(json.dumps(form(SAMPLE)))
    while True:
        place = data.draw(st.sampled_from(list(part if type(part) is dict else range(len(part)))))
        if type(part[place]) not in (list, dict) or not part[place] or data.draw(st.booleans()):
            break
        part = part[place]
    part[place] = value
    (folder / "log").write_text(f"{json.dumps(form(SAMPLE))}\n{json.dumps(record)}\n")

    with warnings.catch_warnings(action="ignore"):
        records = tunebook.read(folder / "log")

    assert len(records) + records.bad_line_count == 2
    assert records[0].cost_s == SAMPLE.cost
    assert all(r.cost_s is None or 0 < r.cost_s < math.inf for r in records)
