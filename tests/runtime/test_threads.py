"""Counting the cores that a process may use."""

import math
import os

import pytest

from tunebook._runtime import threads

V2 = "cgroup2 cgroup2 rw"
V1 = "cgroup cgroup rw,cpu,cpuacct"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("group", "root", "system", "files", "expected"),
    [
        ("0::/", "/", V2, {"cpu.max": "200000 100000"}, 2),
        ("0::/a/b", "/", V2, {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("0::/a/b", "/", V2, {"a/cpu.max": "400000 100000", "a/b/cpu.max": "50000 50000"}, 1),
        ("0::/a", "/", V2, {"other/cpu.max": "100000 100000"}, math.inf),
        ("3:cpu,cpuacct:/docker/x", "/docker/x", V1, v1(".", "300000"), 3),
        ("3:cpu,cpuacct:/a/b", "/", V1, v1("a", "50000") | v1("a/b", "-1"), 0.5),
        ("3:cpuset:/", "/", "cgroup cgroup rw,cpuset", v1(".", "100000"), math.inf),
    ],
)
def test_the_tightest_quota_up_the_hierarchy_counts(tmp_path, group, root, system, files, expected):
    (tmp_path / "cgroup").write_text(f"{group}\n")
    (tmp_path / "mountinfo").write_text(f"30 25 0:26 {root} {tmp_path}/fs rw shared:4 - {system}\n")
    for name, text in files.items():
        (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "fs" / name).write_text(f"{text}\n")
    assert threads.cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(("quota", "expected"), [(math.inf, 8), (2.5, 2), (0.2, 1), (64, 8)])
def test_cores_are_limited_by_the_mask_and_the_quota(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    assert threads.usable_cores() == expected
