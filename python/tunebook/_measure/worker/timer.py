"""The job of checking a built kernel and timing it beside its rivals."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

from tvm.target import Target

from tunebook._measure.jobs import FIRST_CALL, Allow, Checked, Failure, Race
from tunebook._measure.worker import devices
from tunebook._measure.worker.cold import cold_arguments
from tunebook._measure.worker.devices import Local, Remote, Report

# A challenger is dropped once every sample so far is this many times its rival's.
_CLEAR_LOSS = {1: 1.25, 2: 1.04, 3: 1.0}
# A first call this long, and this many times the rival's, is not just a cold start.
_COLD_START_S, _HOPELESS = 0.005, 4
# Python can time a call this long. TVM's own timer would spend a further call on every sample.
_LONG_CALL_S = 2e-4

Samples = list[list[float]]


def race(job: Race, threads: int, report: Report) -> Samples | Failure:
    """Return each library's samples in seconds. Reporting after each one shows that we live."""
    target = Target(job.subject.target)
    if job.tracker is None:
        return _race(job, Local(target), report)
    # Only the end of its session frees a device from a kernel that hangs.
    size = sum(Path(path).stat().st_size for path in (job.subject.reference, *job.libraries))
    length_s = devices.transfer_s(size) + 2 * len(job.libraries) * job.timing.run_timeout_s
    with devices.remote(job.tracker, target, threads, length_s, report) as site:
        return _race(job, site, report)


def _race(job: Race, site: Local | Remote, report: Report) -> Samples | Failure:
    data, tensors = site.data(job.subject.reference)
    libraries = [site.load(path) for path in job.libraries]

    def call(library: Any, arguments: list[Any]) -> float:
        main = library["main"]
        start = time.perf_counter()
        main(*arguments)
        site.device.sync()
        return time.perf_counter() - start

    def once(library: Any) -> float:
        report(None)
        if site.is_direct:
            return call(library, next_arguments())
        return max(1e-9, float(library.time_evaluator("main", site.device, 1)(*tensors).mean))

    started = time.perf_counter()
    for place in data.expected if isinstance(site, Local) else ():  # earlier races wrote there
        tensors[place].copyfrom(data.arguments[place])
    report(FIRST_CALL)
    first = call(libraries[0], tensors)
    if job.is_challenge:
        report(Allow(devices.transfer_s(sum(array.nbytes for array in data.expected.values()))))
        for place in data.expected:
            if mismatch := data.mismatch(place, tensors[place].numpy()):
                return Failure("wrong output", mismatch)
        report(Checked(time.perf_counter() - started))
    next_arguments = cold_arguments(job.subject, data.arguments, tensors)
    if site.is_direct:
        pilot = min(once(libraries[-1]) for _ in range(2))
    else:
        first, pilot = once(libraries[0]), once(libraries[-1])
    if job.is_challenge and len(libraries) > 1 and first > max(_COLD_START_S, _HOPELESS * pilot):
        again = once(libraries[0]) if first < 0.1 else first
        if again > _HOPELESS * pilot:
            return [[again], [pilot]]

    def runs(library: Any) -> int:
        # A slow challenger would take long over the count of runs that suits its rival.
        is_slow = library is libraries[0] and first > 2 * pilot
        seconds = once(library) if is_slow else pilot
        return max(job.timing.number, math.ceil(job.timing.min_repeat_ms / 1e3 / seconds))

    def timer_of(library: Any, count: int) -> Callable[[], float]:
        if job.subject.cold_arguments or (site.is_direct and pilot > _LONG_CALL_S):
            return lambda: fmean([call(library, next_arguments()) for _ in range(count)])
        evaluate = library.time_evaluator("main", site.device, count, repeat=1)
        return lambda: float(evaluate(*tensors).mean)

    timers = [timer_of(library, runs(library)) for library in libraries]
    samples: Samples = [[] for _ in libraries]
    for count in range(1, job.timing.repeat + 1):
        started = time.monotonic()
        for timer, own in list(zip(timers, samples, strict=True))[:: 1 if count % 2 else -1]:
            report(None)
            own.append(timer())
        limit = _CLEAR_LOSS.get(count, math.inf) if job.drops_losers else math.inf
        if len(samples) == 2 and all(a > limit * b for a, b in zip(*samples, strict=True)):
            break
        if time.monotonic() + 2 * (time.monotonic() - started) > site.ends:
            break
    return samples
