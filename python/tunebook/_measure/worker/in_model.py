"""The job of timing candidates inside their model, where caches hold what they will in real use.

The model is built once with empty kernels. Each call to one is then caught, and handed to the
library of whichever candidate is having its turn.
"""

import functools
import time
from collections import defaultdict
from typing import Any

import tvm
from tvm import relax, tirx

from tunebook._compiler.build import build, substitute
from tunebook._compiler.pipeline import finish_kernel
from tunebook._measure import saved_model
from tunebook._measure.jobs import Allow, RaceInModel
from tunebook._measure.worker.devices import Report
from tunebook._runtime.inputs import random_inputs
from tunebook._schedules.backends import default_schedule
from tunebook._tvm import targets

# What the virtual machine does with a call, after its instrument has seen it.
_GO_ON, _SKIP_THE_CALL = 0, 1
# Building a model is no candidate's work, so the user's limits do not apply to it.
_BUILDING_S = 1800.0
# Left before the deadline for sending the samples back.
_ANSWERING_S = 0.05


class _HollowModel:
    """A model whose ``tuned`` kernels are empty, and whose others have their defaults."""

    def __init__(self, path: str, tuned: frozenset[str]) -> None:
        saved, weights = saved_model.load(path)
        target, mod = targets.resolve(saved.signature.target), saved.mod
        self.inputs = [*map(tvm.runtime.tensor, random_inputs(saved.signature)), *weights]
        #: The name of the kernel that each empty function stands for.
        self.kernel_of: dict[str, str] = {}
        for kernel, names in saved.kernels:
            if kernel.name in tuned:
                self.kernel_of |= dict.fromkeys(names, kernel.name)
                substitute(mod, names, kernel.mod["main"].with_body(tirx.Evaluate(0)))
            else:
                func = default_schedule(kernel.mod, target).mod["main"]
                substitute(mod, names, finish_kernel(func, target, saved.rewrite))
        self.machine = relax.VirtualMachine(build(mod, target), tvm.cpu())


_hollow_model = functools.lru_cache(maxsize=8)(_HollowModel)


def race(job: RaceInModel, report: Report) -> dict[str, list[list[float]]]:
    """Return, for each kernel and each of its libraries, samples of the seconds of one call."""
    report(Allow(_BUILDING_S))
    model = _hollow_model(job.model, frozenset(job.libraries))
    loaded = {k: list(map(tvm.runtime.load_module, paths)) for k, paths in job.libraries.items()}
    mains = {kernel: [module["main"] for module in own] for kernel, own in loaded.items()}
    samples: dict[str, list[list[float]]] = {k: [[] for _ in own] for k, own in mains.items()}
    turn, calls = 0, defaultdict[str, list[float]](list)

    def catch(_: Any, name: str, is_before: bool, __: Any, *arguments: Any) -> int:
        kernel = model.kernel_of.get(name)
        if kernel is None or not is_before:
            return _GO_ON
        main = mains[kernel][turn % len(mains[kernel])]
        start = time.perf_counter()
        main(*arguments)
        calls[kernel].append(time.perf_counter() - start)
        return _SKIP_THE_CALL

    model.machine.set_instrument(catch)
    # The first turn of each library only warms it up.
    warm_up, last_turn_s = max(map(len, mains.values())), 0.0
    for turn in range(warm_up * (1 + job.samples)):
        started = time.monotonic()
        if started + 2 * last_turn_s + _ANSWERING_S > job.deadline:
            break
        report(None)
        calls.clear()
        model.machine["main"](*model.inputs)
        if turn >= warm_up:
            for kernel, times in calls.items():
                samples[kernel][turn % len(mains[kernel])].append(sum(times) / len(times))
        last_turn_s = time.monotonic() - started
    return samples
