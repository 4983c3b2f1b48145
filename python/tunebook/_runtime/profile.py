"""Says where the time of a model's run goes, and how much of it each kernel loses to its limit."""

import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from tunebook._runtime.arguments import Array
from tunebook._runtime.formulas import value_of
from tunebook._runtime.limits import measure_rates, own_caches
from tunebook._runtime.model import Model, trace
from tunebook._runtime.signature import WEIGHT_FUNCTION, KernelInfo, Signature
from tunebook._runtime.timing import timed
from tunebook._units import duration, some

# The virtual machine's own functions, which allocate memory and check shapes.
_BUILTIN, _SHAPES = "vm.builtin.", "shape_func"
# A kernel is worth a warning if it takes this many times its limit, and loses this much by that.
_FAR, _LOST_SHARE, _LOST_S = 6, 0.15, 1e-3
_NODES_SHOWN = _FEW_RUNS = 3


@dataclass(frozen=True)
class KernelTime:
    name: str
    #: In one run of the model.
    calls: int
    #: Of all those calls.
    time_s: float
    share: float
    gflop_per_s: float | None = None
    #: Where its schedule came from, if the library says.
    source: str | None = None
    nodes: Sequence[str] = ()
    #: The number format of its arithmetic, if the library says.
    format: str | None = None
    #: The least that those calls could take, and what they take beyond it, if the library says.
    limit_s: float | None = None
    lost_s: float | None = None


@dataclass(frozen=True)
class Profile:
    #: The kernels and the overhead together.
    total_s: float
    #: What the virtual machine spends on allocating and on checking shapes.
    overhead_s: float
    runs: int
    threads: int
    #: The slowest first.
    kernels: list[KernelTime]


def profile_of(
    model: Model,
    signature: Signature,
    arrays: Sequence[Array],
    repeat: int | None,
    summary: Callable[[list[float]], float] = median,
) -> Profile:
    """``summary`` makes one time of a kernel's times in the runs."""
    known = {function: kernel for kernel in signature.kernels for function in kernel.functions}

    def name_of(function: str) -> str:
        if function.startswith((_BUILTIN, WEIGHT_FUNCTION)) or _SHAPES in function:
            return _BUILTIN
        return known[function].name if function in known else function

    calls, works = Counter[str](), defaultdict[str, list[dict[str, int]]](list)
    for function, _, sizes in trace(model, arrays):  # a warm-up too
        calls[name_of(function)] += 1
        if function in known and known[function].work:
            works[name_of(function)].append(_work_at(known[function], sizes))
    samples: dict[str, list[float]] = defaultdict(list)
    for _, events in timed(lambda: trace(model, arrays), repeat):
        spent: dict[str, float] = defaultdict(float)
        for function, seconds, _ in events:
            spent[name_of(function)] += seconds
        for name in calls:
            samples[name].append(spent[name])
    times = {name: summary(seconds) for name, seconds in samples.items()}
    total_s, overhead_s = sum(times.values()), times.pop(_BUILTIN, 0.0)
    limits, by_name = _limits(works, model.threads), {k.name: k for k in signature.kernels}

    def row(name: str) -> KernelTime:
        time_s, info, limit_s = times[name], by_name.get(name), limits.get(name)
        if info is None:
            return KernelTime(name, calls[name], time_s, time_s / total_s)
        # A kernel may do less than its formulas say, as when a mask hides keys.
        limit_s = limit_s and min(limit_s, time_s)
        flops = calls[name] * (info.flops or 0) or sum(work["flops"] for work in works[name])
        return KernelTime(
            *(name, calls[name], time_s, time_s / total_s),
            flops / time_s / 1e9 if flops and time_s else None,
            *(info.source, info.nodes, info.format, limit_s),
            None if limit_s is None else time_s - limit_s,
        )

    kernels = [row(name) for name in sorted(times, key=times.__getitem__, reverse=True)]
    runs = max(map(len, samples.values()), default=0)
    return Profile(total_s, overhead_s, runs, model.threads, kernels)


def _work_at(kernel: KernelInfo, sizes: list[int]) -> dict[str, int]:
    def value(formula: int | str) -> int:
        if isinstance(formula, int):
            return formula
        return int(value_of(formula, lambda name: sizes[int(name[1:])]))

    return {name: value(formula) for name, formula in kernel.work.items()}


def _limits(works: dict[str, list[dict[str, int]]], threads: int) -> dict[str, float]:
    """Weights come from as far as all of the model's, and other tensors as all of a call's."""
    every = [work for own in works.values() for work in own]
    if not every:
        return {}
    working_set = sum(work["weight_bytes"] for work in every) + max(w["bytes"] for w in every)
    rates_at = functools.cache(lambda size: measure_rates(threads, size))
    rates = rates_at(working_set)

    def limit_s(work: dict[str, int]) -> float:
        # A few working sets are measured, each four times the last.
        size = own_caches(threads)
        while 4 * size <= work["bytes"]:
            size *= 4
        near_bytes = work["bytes"] * rates.near_bytes / rates_at(size).far_bytes
        return rates.limit_s(work["float32_flops"], work["weight_bytes"], near_bytes)

    return {name: sum(map(limit_s, own)) for name, own in works.items()}


def find_cliffs(model: Model, signature: Signature, arrays: Sequence[Array]) -> list[str]:
    """Profile a few runs. The fastest is the one that other work on the machine disturbed least."""
    wall_s, processor_s = time.perf_counter(), time.process_time()
    profile = profile_of(model, signature, arrays, _FEW_RUNS, min)
    waiting = (time.perf_counter() - wall_s) / (time.process_time() - processor_s)
    return cliffs(profile, max(waiting, 1) ** 2)


def cliffs(profile: Profile, slack: float = 1) -> list[str]:
    """Describe each kernel that is far from its limit, and takes much of the time.

    On a busy machine, where threads wait for a core and then for each other, give more ``slack``.
    """
    least_s, far = max(_LOST_S, _LOST_SHARE * profile.total_s), _FAR * slack
    return [
        f"the kernel {kernel.name} takes {kernel.share:.0%} of a run: {duration(kernel.time_s)}, "
        f"where its arithmetic and its bytes need {duration(kernel.limit_s)}."
        + (f" It computes {some(kernel.nodes, _NODES_SHOWN)}." if kernel.nodes else "")
        for kernel in profile.kernels
        if kernel.limit_s and kernel.time_s > max(far * kernel.limit_s, kernel.limit_s + least_s)
    ]
