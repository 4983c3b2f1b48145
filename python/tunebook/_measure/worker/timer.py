"""The job of checking a challenger, and timing it beside its rivals."""

import math
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import tvm
from tvm.target import Target

from tunebook._measure.jobs import FIRST_CALL, Allow, Checked, Failure, KernelCalls, Race, Subject
from tunebook._measure.worker import devices
from tunebook._measure.worker.devices import Local, Remote, Report
from tunebook._measure.worker.entrants import Entrant
from tunebook._measure.worker.reference import ReferenceData
from tunebook._runtime.inputs import random_array

# A challenger is dropped if, after 1, 2 or 3 samples, each is over this many times its rival's.
_CLEAR_LOSS = {1: 1.25, 2: 1.04, 3: 1.0}
# A first call this long, and this many times the rival's, is too slow to blame on a cold start.
_COLD_START_S, _HOPELESS = 0.005, 4
# Longer calls are timed from Python, since TVM's timer adds a warm-up call to every sample.
_LONG_CALL_S = 2e-4
# Two ways to compute a part of a graph may differ by this share of the largest value. Winograd's
# method errs by about a hundredth of that.
_GRAPH_TOLERANCE = 1e-3

Samples = list[list[float]]


def reference_of(calls: KernelCalls, subject: Subject) -> ReferenceData:
    """Run calls on seeded inputs, so that their challengers can be checked against them."""
    rng, views = np.random.default_rng(0), (*calls.inputs, *calls.outputs)
    arguments = [random_array(rng, view.shape, view.dtype) for view in views]
    tensors = list(map(tvm.runtime.tensor, arguments))
    Entrant(calls, replace(subject, working_set=0), Local(Target(subject.target)), tensors).run(
        is_cold=False
    )
    expected = {place: tensors[place].numpy() for place in range(len(calls.inputs), len(views))}
    return ReferenceData(arguments, expected, _GRAPH_TOLERANCE)


def race(job: Race, threads: int, report: Report) -> Samples | Failure:
    """Return each entrant's samples in seconds. A report after each sample restarts the timeout."""
    target = Target(job.subject.target)
    if job.tracker is None:
        return _race(job, Local(target), report)
    # Limit the session's length, since only its end frees a device from a kernel that hangs.
    size = sum(Path(str(path)).stat().st_size for path in (job.subject.reference, *job.entrants))
    length_s = devices.transfer_s(size) + 2 * len(job.entrants) * job.timing.run_timeout_s
    with devices.remote(job.tracker, target, threads, length_s, report) as site:
        return _race(job, site, report)


def _race(job: Race, site: Local | Remote, report: Report) -> Samples | Failure:
    data, tensors = site.data(job.subject.reference)
    entrants = [Entrant(entry, job.subject, site, tensors) for entry in job.entrants]
    challenger, rival = entrants[0], entrants[-1]

    def once(entrant: Entrant) -> float:
        report(None)
        return entrant.run(is_cold=True) if site.is_direct else max(1e-9, entrant.time_on_device(1))

    started = time.perf_counter()
    for place in data.expected if isinstance(site, Local) else ():  # earlier races wrote there
        tensors[place].copyfrom(data.arguments[place])
    report(FIRST_CALL)
    first = challenger.run(is_cold=False)
    if job.is_challenge:
        report(Allow(devices.transfer_s(sum(array.nbytes for array in data.expected.values()))))
        for place in data.expected:
            if mismatch := data.mismatch(place, tensors[place].numpy()):
                return Failure("wrong output", mismatch)
        report(Checked(time.perf_counter() - started))
    for arena in {arena for entrant in entrants for arena in entrant.arenas}:
        arena.rewind()
    if site.is_direct:
        pilot = min(once(rival) for _ in range(2))
    else:
        first, pilot = once(challenger), once(rival)
    if job.is_challenge and len(entrants) > 1 and first > max(_COLD_START_S, _HOPELESS * pilot):
        again = once(challenger) if first < 0.1 else first
        if again > _HOPELESS * pilot:
            return [[again], [pilot]]

    def runs_per_sample(entrant: Entrant) -> int:
        # A slow challenger gets fewer runs than its rival, or its samples would take too long.
        seconds = once(entrant) if entrant is challenger and first > 2 * pilot else pilot
        return max(job.timing.number, math.ceil(job.timing.min_repeat_ms / 1e3 / seconds))

    def sample(entrant: Entrant) -> float:
        report(None)
        if is_timed_in_python:
            return fmean([entrant.run(is_cold=True) for _ in range(runs[entrant])])
        return entrant.time_on_device(runs[entrant])

    is_timed_in_python = any(e.arenas for e in entrants) or (
        site.is_direct and pilot > _LONG_CALL_S
    )
    runs = {entrant: runs_per_sample(entrant) for entrant in entrants}
    samples: Samples = [[] for _ in entrants]
    for count in range(1, job.timing.repeat + 1):
        started = time.monotonic()
        for entrant, own in list(zip(entrants, samples, strict=True))[:: 1 if count % 2 else -1]:
            own.append(sample(entrant))
        limit = _CLEAR_LOSS.get(count, math.inf) if job.drops_losers else math.inf
        if len(samples) == 2 and all(a > limit * b for a, b in zip(*samples, strict=True)):
            break
        if time.monotonic() + 2 * (time.monotonic() - started) > site.ends:
            break
    return samples
