"""The published rule on its worked example, and what the default rule adds."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunebook.search import Scheduler, TaskHistory

EXAMPLE = [
    TaskHistory("A", [10, 8, 8, 8, 8], 4),
    TaskHistory("B", [6, 6, 7, 5, 5], 2),
    TaskHistory("C", [20] * 5, 1),
    TaskHistory("D", [9, 9, 4, 4, 4], 1),
    TaskHistory("E", [3] * 5, 8),
]
PUBLISHED = Scheduler("published")


def picked(scheduler, *models):
    return [pick.name for pick in scheduler.plan(*models)]


@pytest.mark.parametrize(
    ("spent", "names"), [(1600, "BD"), (19616, "BD"), (19617, "B"), (19680, "B"), (19681, "")]
)
def test_the_worked_example_and_its_quota(spent, names):
    picks = PUBLISHED.plan([replace(EXAMPLE[0], trials=spent), *EXAMPLE[1:]])
    expected = [("B", 2, 3), ("D", 5, 4)][: len(names)]
    assert [(pick.name, pick.score, pick.window) for pick in picks] == expected


def test_the_worked_example_with_short_and_with_flat_histories():
    short = [replace(task, history=[20, 20]) if task.name == "C" else task for task in EXAMPLE]
    assert [(pick.name, pick.score) for pick in PUBLISHED.plan(short)] == [("C", 20), ("B", 2)]
    flat = [replace(task, history=task.history[-1:] * 5) for task in EXAMPLE]
    assert [(p.name, p.score, p.window) for p in PUBLISHED.plan(flat)] == [
        ("A", 32, 6),
        ("E", 24, 6),
    ]


@pytest.mark.parametrize("rule", ["default", "published", "round-robin"])
@given(st.lists(st.lists(st.none() | st.integers(1, 9), max_size=7), min_size=1, max_size=9))
def test_models_are_planned_apart_and_each_fills_its_quota(rule, histories):
    scheduler = Scheduler(rule)
    tasks = [TaskHistory(f"t{at}", history) for at, history in enumerate(histories)]
    first, second = picked(scheduler, tasks), picked(scheduler, tasks[::-2])
    assert len(set(first)) == -(-len(tasks) // 4)
    assert picked(scheduler, tasks, tasks[::-2]) == list(dict.fromkeys(first + second))
    assert [task.history for task in tasks] == histories


@pytest.mark.parametrize(
    "change", [{"weight": 2}, {"trial_s": 0.5}, {"history": [20, 20]}, {"history": [14, 10]}]
)
def test_the_default_prefers_a_larger_share_a_cheaper_trial_and_a_recent_gain(change):
    plain = TaskHistory("plain", [10, 10])
    assert picked(Scheduler(), [plain, replace(plain, name="other", **change)]) == ["other"]


def test_the_default_prefers_a_smaller_task_that_is_further_from_its_limit():
    near, far = TaskHistory("near", [10], limit=9.5), TaskHistory("far", [3], limit=1)
    assert picked(Scheduler(), [near, far]) == ["far"]
    assert picked(Scheduler(), [replace(near, limit=0), far]) == ["near"]


def test_the_default_retires_converged_and_failing_tasks():
    tasks = [TaskHistory("flat", [9] * 9), TaskHistory("broken", [None] * 8)]
    assert picked(Scheduler(fraction=1), [*tasks, TaskHistory("small", [0.1] * 8)]) == ["small"]
    assert picked(Scheduler(fraction=1, patience=9), tasks) == ["flat", "broken"]


def test_the_default_starves_no_task_beside_one_that_keeps_gaining():
    tasks = {
        name: TaskHistory(name, [time]) for name, time in {"a": 1e3, "b": 9, "c": 1e-6}.items()
    }
    turns = Counter()
    for _ in range(60):
        (name,) = picked(Scheduler(), list(tasks.values()))
        turns[name] += 1
        tasks = {n: replace(task, waited=task.waited + 1) for n, task in tasks.items()}
        history = tasks[name].history
        tasks[name] = TaskHistory(name, [*history, history[-1] * 0.97])
    assert turns == {"a": 55, "b": 4, "c": 1}


def test_the_budget_is_for_each_model():
    scheduler = Scheduler(budget=100, round_trials=10)
    assert picked(
        scheduler, [TaskHistory("a", [1], trials=91)], [TaskHistory("b", [1], trials=90)]
    ) == ["b"]
