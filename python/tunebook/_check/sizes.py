"""Chooses the sizes at which a library for ranges is checked."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from tunebook._check.open_sizes import modest_sizes
from tunebook._runtime.formulas import is_formula, terms_of, with_formulas
from tunebook._runtime.signature import Signature
from tunebook._runtime.sizes import Bounds, is_open

Sizes = dict[str, int]
#: Runs the reference at some sizes. Returns the bytes of its outputs, or None if it cannot run.
Probe = Callable[[Sizes], int | None]

# Sizes stop doubling once a run takes this much more than at the lowest. The last doubling may
# have overshot, by four times for attention.
_MEMORY_BYTES, _PROCESSOR_S = 2**28, 2.0
# Comparing outputs takes several times their memory.
_COPIES = 8
_SAMPLE_S = 0.002
# While open dimensions are tried, the others stay this near their lowest sizes.
_MODEST = 64
_MOST_SPELLED = 6


@dataclass(frozen=True)
class Plan:
    #: Sizes inside the ranges come first. They include each formula's.
    points: list[Sizes]
    #: Those of the points at which each dimension is at an end of its range.
    ends: list[Sizes]
    #: Says which sizes are left out, if any are.
    note: str = ""
    #: Those of the points that are so small that a library may refuse them, as a pool does.
    tiny: Sequence[Sizes] = ()


def plan(signature: Signature, probe: Probe) -> Plan:
    """Return the sizes to check at: the ends of ranges, and modest sizes of open dimensions."""
    ranges = {name: ends for name, ends in signature.bounds.items() if not is_open(ends)}
    if len(ranges) == len(signature.bounds):
        return _plan_ranges(ranges, probe)
    inside = {name: _awkward(low, min(high, low + _MODEST)) for name, (low, high) in ranges.items()}
    first, *others = modest_sizes(signature, lambda sizes: probe(with_formulas(inside | sizes)))
    ranged = _plan_ranges(ranges, lambda sizes: probe(with_formulas(first | sizes)))
    points = [*(first | sizes for sizes in ranged.points), *(inside | sizes for sizes in others)]
    tiny = [with_formulas(inside | s) for s in others if sum(s.values()) < sum(first.values())]
    return Plan(list(map(with_formulas, points)), [], ranged.note, tiny)


def _plan_ranges(bounds: Bounds, probe: Probe) -> Plan:
    """Return awkward sizes, the lowest and the highest, as far as memory and time allow."""
    lowest, highest = ({name: ends[side] for name, ends in bounds.items()} for side in (0, 1))
    derived = {name for name in filter(is_formula, bounds) if bounds.keys() >= {*terms_of(name)}}
    varying = [name for name in bounds if name not in derived and lowest[name] < highest[name]]
    reached, working = _climb(lowest, highest, varying, probe)
    tops, note = [reached], ""
    if any(reached[name] < highest[name] for name in varying):
        if len(varying) > 1:
            tops = [_climb(lowest, highest, [name], probe, reached)[0] for name in varying]
        tried = "; ".join(spelled({name: top[name] for name in varying}) for top in tops)
        note = f"To save memory and time, the largest sizes that it was checked at are {tried}"
    awkward = {name: _awkward(lowest[name], working[name]) for name in bounds}
    ends = [s for s in (lowest, *tops) if all(s[name] in bounds[name] for name in varying)]
    points: list[Sizes] = []
    for sizes in map(with_formulas, (awkward, lowest, *tops)):
        if sizes not in points:
            points.append(sizes)
    return Plan(points, list(map(with_formulas, ends)), note)


def spelled(sizes: Sizes) -> str:
    shown = [f"{name}={size}" for name, size in sizes.items()]
    return ", ".join(shown[:_MOST_SPELLED]) + " and so on" * (len(shown) > _MOST_SPELLED)


def _awkward(low: int, high: int) -> int:
    """Return a prime inside a range, since no tile divides one, or else its middle."""
    for size in range(max(low + 1 + (high - low) // 5, 3), high):
        if all(size % factor for factor in range(2, math.isqrt(size) + 1)):
            return size
    return (low + high) // 2


def _climb(
    lowest: Sizes, highest: Sizes, names: list[str], probe: Probe, tried: Sizes | None = None
) -> tuple[Sizes, Sizes]:
    """Double these dimensions in turn. Return the last sizes, and the last at which it ran.

    A dimension leaps to half the size that was ``tried`` before, which is known to cost little.
    """
    if not names:
        return lowest, lowest
    sizes, working, least = lowest, None, None
    # The allocator may keep what one run frees for the next, so memory is counted from here.
    start = psutil.Process().memory_info().rss
    while True:
        has_run, memory, seconds = _cost(probe, sizes, start)
        working, least = sizes if has_run else working, least or (memory, seconds)
        growing = [name for name in names if sizes[name] < highest[name]]
        is_costly = memory > least[0] + _MEMORY_BYTES or seconds > least[1] + _PROCESSOR_S
        if is_costly or not growing:
            return sizes, working or sizes
        name = min(growing, key=sizes.__getitem__)
        leap = tried[name] // 2 if tried else 0
        sizes = sizes | {name: min(max(2 * sizes[name], 1, leap), highest[name])}


def _cost(probe: Probe, sizes: Sizes, start: int) -> tuple[bool, int, float]:
    """Return whether the reference runs, its peak memory above ``start``, and its CPU time."""
    process, done = psutil.Process(), threading.Event()
    samples = [start]

    def sample() -> None:
        while not done.wait(_SAMPLE_S):
            samples.append(process.memory_info().rss)

    (sampler := threading.Thread(target=sample)).start()
    started = time.thread_time()
    try:
        output_bytes = probe(with_formulas(sizes))
    finally:
        done.set()
        sampler.join()
    memory = max(max(samples) - start, _COPIES * (output_bytes or 0))
    return output_bytes is not None, memory, time.thread_time() - started
