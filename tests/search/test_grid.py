"""Grid search on spaces that are mostly ruled out."""

from tunebook import search


def test_a_long_stretch_that_is_ruled_out_is_crossed_quickly():
    asked = []

    def allowed(point):
        asked.append(point)
        return point["a"] >= 900

    knobs = {name: range(1000) for name in "abc"}
    first, second = search.create("grid", knobs, allowed=allowed).ask(2)
    assert first["a"] >= 900
    assert tuple(first.values()) < tuple(second.values())
    assert len(asked) < 10_000


def test_no_allowed_point_is_missed_for_that():
    knobs = {"a": range(70), "b": range(70)}
    tuner = search.create("grid", knobs, allowed=lambda point: point["a"] % 20 == point["b"] == 19)
    assert sorted(point["a"] for point in tuner.ask(10)) == [19, 39, 59]
