"""How many threads kernels may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tunebook._errors import TunebookError


def usable_cores() -> int:
    """Count the cores that the affinity mask and the cgroup's CPU quota leave to this process."""
    has_mask = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_mask else os.cpu_count() or 1
    # Rounding down, since a process that spends its quota early is stopped until the next period.
    return max(1, math.floor(min(cores, cpu_quota())))


def thread_count(threads: int | None = None) -> int:
    """Return the threads that kernels run on: as asked, else ``TVM_NUM_THREADS``, else all."""
    if threads is None:
        setting = os.environ.get("TVM_NUM_THREADS", "")
        return int(setting) if setting.isdigit() and int(setting) else usable_cores()
    if threads < 1:
        raise TunebookError(f"threads must be at least 1, not {threads}")
    return threads


def tvm_pool_settings(threads: int) -> dict[str, str]:
    """Return the environment for TVM's own pool, which reads it when a thread first uses it.

    Left alone, that pool pins its threads to the first processors, whatever the affinity mask.
    """
    return {"TVM_NUM_THREADS": str(threads), "TVM_BIND_THREADS": "0"}


def cpu_quota(process: Path = Path("/proc/self")) -> float:
    """Return the tightest quota, in cores, of the process's cgroup and those above it."""
    try:
        return min(map(_quota, _cgroup_folders(process)), default=math.inf)
    except OSError:  # a system with no cgroups
        return math.inf


def _cgroup_folders(process: Path) -> Iterator[Path]:
    groups = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(group)
        elif "cpu" in controllers.split(","):
            groups["cgroup"] = PurePosixPath(group)
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        mount, _, system = line.partition(" - ")
        kind, options = system.split(" ")[0], system.split(" ")[-1].split(",")
        if kind not in groups or (kind == "cgroup" and "cpu" not in options):
            continue
        # A container often sees only its own part of the hierarchy, which starts at `root`.
        root, folder = mount.split(" ")[3:5]
        if groups[kind].is_relative_to(root):
            inside = groups[kind].relative_to(root)
            yield from (Path(folder, part) for part in (inside, *inside.parents))


def _quota(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
        if (folder / names[0]).exists():
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            return int(quota) / int(period) if quota.isdigit() else math.inf
    return math.inf
