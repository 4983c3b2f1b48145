"""Droplet's descent, and the faults of TVM's version that it must not have."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunebook import _core, search
from tunebook._schedules.traced import tilings
from tunebook.search._significance import p_value


def droplet(knobs, start, **options):
    tuner = search.create("droplet", knobs, start=[start], **options)
    assert tuner.ask(8) == [start]
    return tuner


@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=5),
    st.integers(1, 9),
)
def test_it_reaches_the_bottom_of_any_bowl_from_anywhere(ends, batch):
    knobs = {f"k{i}": range(7) for i in range(len(ends))}
    start, bottom = (dict(zip(knobs, side, strict=True)) for side in zip(*ends, strict=True))
    tuner = search.create("droplet", knobs, start=[start], restarts=False)
    while points := tuner.ask(batch):
        tuner.tell(points, [sum((p[k] - bottom[k]) ** 2 for k in knobs) for p in points])
    assert tuner.best.point == bottom


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_neighbours_are_the_unvisited_points_in_line_nearest_first(sizes, data):
    points = st.tuples(*(st.integers(0, size - 1) for size in sizes))
    centre, visited = data.draw(points), data.draw(st.sets(points))
    walk = _core.Walk(sizes)
    for point in visited:
        assert walk.visit(point)

    def steps(point):
        return [abs(a - b) for a, b in zip(point, centre, strict=True) if a != b]

    found = [tuple(point) for point in walk.neighbours(centre, 999, 0)]
    in_line = {p for p in itertools.product(*map(range, sizes)) if len(steps(p)) == 1}
    assert sorted(found) == sorted(in_line - visited)
    assert found == sorted(found, key=steps)


@given(st.sampled_from([12, 56, 77, 96, 210]), st.integers(2, 4), st.data())
def test_the_nearest_tilings_are_one_prime_away(size, levels, data):
    start = data.draw(st.sampled_from(tilings(size, levels)))
    expected = set()
    for source, sink in itertools.permutations(range(levels), 2):
        for prime in (p for p in (2, 3, 5, 7, 11) if start[source] % p == 0):
            moved = list(start)
            moved[source] //= prime
            moved[sink] *= prime
            expected.add(tuple(moved))
    tuner = droplet({"tile": tilings(size, levels)}, {"tile": start})
    tuner.tell([{"tile": start}], [1.0])
    assert {point["tile"] for point in tuner.ask(len(expected))} == expected


@pytest.mark.parametrize(
    ("samples", "options", "moves"),
    [
        ([0.7, 1.2, 0.95], {}, False),
        ([0.7, 1.2, 0.95], {"pvalue": 0.9}, True),
        ([0.80, 0.81, 0.79], {}, True),
        ([0.99], {}, True),
    ],
)
def test_a_move_needs_a_significant_gain(samples, options, moves):
    tuner = droplet({"x": range(9), "y": range(9)}, {"x": 4, "y": 4}, **options)
    tuner.tell([{"x": 4, "y": 4}], [[1.0, 1.02, 0.98]])
    assert tuner.ask(1) == [{"x": 5, "y": 4}]
    tuner.tell([{"x": 5, "y": 4}], [samples])
    assert {point["x"] for point in tuner.ask(3) if point["y"] != 4} == {5 if moves else 4}


def test_small_batches_starve_no_knob():
    start = {f"k{i}": 2 for i in range(6)}
    tuner, changed = droplet(dict.fromkeys(start, range(5)), start), []
    tuner.tell([start], [1.0])
    for _ in range(3):
        points = tuner.ask(2)
        changed += [knob for point in points for knob in point if point[knob] != 2]
        tuner.tell(points, [2.0, None])
    assert sorted(changed) == sorted(start)


def test_speculation_crosses_a_ridge():
    costs = [5, 9, 9, 9, 1]
    found = search.minimize(
        lambda p: costs[p["x"]], {"x": range(5)}, tuner="droplet", start=[{"x": 0}], restarts=False
    )
    assert found.point == {"x": 4}


def test_restarts_leave_a_local_minimum_and_can_be_switched_off():
    def cost(point):
        return {(0, 0): 2, (3, 3): 1}.get((point["x"], point["y"]), 5)

    knobs, start = {"x": range(4), "y": range(4)}, [{"x": 0, "y": 0}]
    stuck = search.minimize(cost, knobs, tuner="droplet", start=start, restarts=False)
    assert (stuck.cost, stuck.trials) == (2, 7)
    assert search.minimize(cost, knobs, tuner="droplet", start=start).cost == 1


def test_with_no_start_the_opening_uses_every_value_of_every_knob():
    knobs = dict.fromkeys("abc", range(9))
    for seed in range(5):
        opening = search.create("droplet", knobs, trials=100, seed=seed).ask(18)
        assert all({point[knob] for point in opening} == set(range(9)) for knob in knobs)


def test_a_restart_combines_values_that_were_good_apart():
    """Each of two changes costs a little alone, and together they gain."""

    def cost(point):
        return {(0, 0): 2, (17, 0): 2.1, (0, 23): 2.1, (17, 23): 1}.get(tuple(point.values()))

    knobs, start = dict.fromkeys("xy", range(30)), [{"x": 0, "y": 0}]
    assert search.minimize(cost, knobs, tuner="droplet", start=start, trials=60).cost == 1


def test_a_space_may_have_more_points_than_64_bits_count():
    knobs = {f"k{i}": range(8) for i in range(30)}
    found = search.minimize(lambda p: sum(p.values()), knobs, tuner="droplet", trials=3000)
    assert found.cost == 0


@pytest.mark.parametrize(
    ("sizes", "critical"), [((2, 2), 4.303), ((2, 3), 3.182), ((5, 5), 2.306), ((6, 7), 2.201)]
)
def test_p_values_match_the_printed_t_table(sizes, critical):
    a, b = ([i - (n - 1) / 2 for i in range(n)] for n in sizes)
    variance = sum(x * x for x in a + b) / (sum(sizes) - 2)
    gap = critical * math.sqrt(variance * (1 / sizes[0] + 1 / sizes[1]))
    assert p_value(a, [x + gap for x in b]) == pytest.approx(0.05, abs=1e-4)
