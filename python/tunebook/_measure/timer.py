"""The job of checking a built kernel and timing it beside its rivals."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import tvm

from tunebook._measure.cases import Case
from tunebook._measure.jobs import Failure, Race

# A challenger is dropped once every sample so far is this many times its rival's.
_CLEAR_LOSS = {1: 1.3, 2: 1.08, 3: 1.02}
# A first call this long, and this many times the rival's, is not just a cold start.
_COLD_START_S, _HOPELESS = 0.005, 4


@functools.lru_cache(maxsize=64)
def _case(path: str) -> tuple[Case, list[Any]]:
    case = Case.load(path)
    return case, [tvm.runtime.tensor(argument) for argument in case.arguments]


@functools.lru_cache(maxsize=64)
def _library(path: str) -> Any:
    return tvm.runtime.load_module(path)


def _once(library: Any, tensors: list[Any]) -> float:
    main = library["main"]
    start = time.perf_counter()
    main(*tensors)
    return time.perf_counter() - start


def race(job: Race, report: Callable[[Any], None]) -> list[list[float]] | Failure:
    """Return each library's samples in seconds. Reporting after each one shows that we live."""
    case, tensors = _case(job.subject.case)
    libraries = [_library(path) for path in job.libraries]
    for place in case.expected:
        tensors[place].copyfrom(case.arguments[place])
    first = _once(libraries[0], tensors)
    if job.is_challenge:
        for place in case.expected:
            if mismatch := case.mismatch(place, tensors[place].numpy()):
                return Failure("wrong output", mismatch)
    report(None)
    pilot = min(_once(libraries[-1], tensors) for _ in range(2))
    if job.is_challenge and len(libraries) > 1 and first > max(_COLD_START_S, _HOPELESS * pilot):
        again = _once(libraries[0], tensors) if first < 0.1 else first
        if again > _HOPELESS * pilot:
            return [[again], [pilot]]

    def runs(library: Any) -> int:
        # A slow challenger would take long over the count of runs that suits its rival.
        is_slow = library is libraries[0] and first > 2 * pilot
        once = _once(library, tensors) if is_slow else pilot
        return max(job.timing.number, math.ceil(job.timing.min_repeat_ms / 1e3 / once))

    timers = [lib.time_evaluator("main", tvm.cpu(), runs(lib), repeat=1) for lib in libraries]
    samples: list[list[float]] = [[] for _ in libraries]
    for count in range(1, job.timing.repeat + 1):
        for timer, own in list(zip(timers, samples, strict=True))[:: 1 if count % 2 else -1]:
            report(None)
            own.append(float(timer(*tensors).mean))
        limit = _CLEAR_LOSS.get(count, math.inf) if job.drops_losers else math.inf
        if len(samples) == 2 and all(a > limit * b for a, b in zip(*samples, strict=True)):
            break
    return samples
