"""Which stored choice answers a site, and what becomes of the file that holds them."""

from dataclasses import replace

import pytest
from tvm_support import HOST, commit_tiles, invoke

import tunebook
from tunebook._compiler.frontend.named import named_kernel
from tunebook._dispatch.graph_choices import GraphChoices
from tunebook._kernels.choices import Question, Site
from tunebook._records import choices
from tunebook._records.choices import StoredChoice
from tunebook._tvm import targets

NAME, EVEN = "tunebook_choices.jsonl", {"usual": 1.0, "other": 1.0}


def stored(length, chosen="other", ratio=0.8, target=HOST):
    seconds = {"usual": 1.0, "other": ratio} if ratio else {}
    fields = "attention", "heads", [length], chosen, "usual", seconds, EVEN if ratio else {}
    return StoredChoice(targets.as_json(target), *fields)


def database(folder, *entries):
    choices.add(folder, [entry.line() for entry in entries])
    return folder


def answer(db, length, costs=EVEN, form="heads", **options):
    question = Question(Site("attention", form, (length,)), costs, "usual", [])
    return GraphChoices(HOST, db, **options)(question)


def test_a_site_takes_its_own_choice_for_its_own_device_and_threads(tmp_path):
    elsewhere = targets.resolve(threads=1), targets.resolve("llvm -mcpu=nehalem", 2)
    db = database(tmp_path / "db", *(stored(8, target=target) for target in elsewhere))
    assert answer(db, 8) == "usual"
    source = database(tmp_path / "old/db", stored(8), stored(9, "an option that is gone"))
    assert [answer(db, n, sources=[source.parent], borrows=False) for n in (8, 9, 7)] == [
        "other",
        "usual",
        "usual",
    ]
    assert answer(database(db, stored(8, "usual", None)), 8, sources=[source]) == "usual"
    assert answer(database(db, stored(8), stored(8, "usual", 1.1)), 8) == "other"


def test_the_nearest_site_lends_only_a_win_that_should_hold_at_the_new_sizes(tmp_path):
    tie, narrow = stored(512, "usual", 0.97), stored(2**14, ratio=0.95)
    db = database(tmp_path, stored(32), stored(64, "usual", None), tie, narrow)
    assert [answer(db, n) for n in (16, 65, 300, 2**15, 2**20)] == [
        *("other", "other", "usual"),
        *("other", "usual"),
    ]
    assert answer(db, 16, {"usual": 1.0, "other": 1.3}) == "usual"
    assert answer(db, 16, form="larger heads") == "usual"


def test_damaged_lines_and_later_versions_are_passed_over_and_passed_on(tmp_path):
    good = stored(8)
    odd = [
        b"\xff{",
        b"[1]",
        good.line()[:-9],
        good.line().replace(b'"version":1', b'"version":2'),
        replace(good, sizes=[0]).line(),
        replace(good, chosen=["other"]).line(),
        replace(good, costs={}).line(),
        replace(good, seconds={"usual": 0, "other": float("nan")}).line(),
    ]
    (tmp_path / NAME).write_bytes(b"\r\n".join(odd))
    with pytest.warns(UserWarning, match=f"Skipped 8 line.s. of .*{NAME}"):
        assert answer(tmp_path, 8) == answer(tmp_path, 9) == "usual"
    with pytest.warns(UserWarning, match="Skipped 8"):
        assert answer(database(tmp_path, good, good), 8) == "other"
    assert (tmp_path / NAME).read_bytes().splitlines() == [*odd, good.line()]


def test_rewrites_keep_the_choices_and_no_output_replaces_them(tmp_path):
    for name, entry in (("a", stored(8)), ("b", stored(8, "usual", 1.2)), ("c", stored(99))):
        commit_tiles(database(tmp_path / name, entry), named_kernel("matmul:8x16x16"), 1e-3)
    a, b, c = (tmp_path / name for name in "abc")
    assert tunebook.merge(b, c, output=a).ignored == []
    tunebook.distill(a, output=tmp_path / "best")
    (part,) = tunebook.split(a, output=tmp_path / "parts").outputs
    for db in (a, tmp_path / "best", tmp_path / part):
        assert [answer(db, n, borrows=False) for n in (8, 99)] == ["other", "other"]

    (copy := tmp_path / "copy.html").write_bytes((a / NAME).read_bytes())
    for output in (a / NAME, copy):
        assert "a part of a database" in invoke("report", a, "-o", output, status=1).stderr
    with pytest.raises(tunebook.TunebookError, match="holds no tuning record"):
        tunebook.merge(b, output=a / NAME)
