"""Times candidates inside their model, where the caches behave as they will in real use.

The model is built once, without the tuned kernels. The Relax virtual machine looks those up among
the global functions when it starts, so any choice of libraries makes a whole model with no rebuild.
To time each kernel, one more virtual machine has an instrument that intercepts its calls.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import fmean, median
from typing import Any

import tvm
from tvm import relax, tirx

from tunebook import _core
from tunebook._compiler.build import build, scheduled
from tunebook._compiler.kernels import Kernel
from tunebook._measure import saved_model
from tunebook._measure.jobs import Allow, InModel, PrepareModel, RaceInModel
from tunebook._measure.worker.devices import Report
from tunebook._runtime.inputs import random_inputs
from tunebook._runtime.limits import measure_rates
from tunebook._schedules.backends import default_schedule
from tunebook._tvm import targets

# An instrument's return values: the virtual machine makes the call, or skips it.
_GO_ON, _SKIP_THE_CALL = 0, 1
# The virtual machine's own functions, which allocate memory and check shapes.
_BUILTIN = "vm.builtin."
# The user's timeouts are for candidates, so building a model has its own.
_BUILDING_S = 1800.0
# Seconds reserved before the deadline: to send the samples back, and to measure memory bandwidth.
_ANSWERING_S, _PROBING_S = 0.05, 1.0

#: The function to call for each kernel, by its name.
_Mains = Mapping[str, Any]


class _HollowModel:
    """A model built without its ``tuned`` kernels. The other kernels use default schedules."""

    def __init__(self, path: str, tuned: frozenset[str], threads: int) -> None:
        saved, weights = saved_model.load(path)
        target = targets.resolve(saved.signature.target)
        self.inputs = [*map(tvm.runtime.tensor, random_inputs(saved.signature)), *weights]
        #: The kernel's name for each function of the model.
        self._kernel_of = {name: k.name for k in saved.kernels for name in k.functions[0]}

        def schedule(kernel: Kernel) -> Any:
            if kernel.name in tuned:
                return kernel.mod["main"].with_body(tirx.Evaluate(0))
            return default_schedule(kernel.mod, target).mod["main"]

        mod = scheduled(saved.mod, saved.kernels, target, saved.rewrite, schedule)
        self._left_out = {name for name, kernel in self._kernel_of.items() if kernel in tuned}
        self._executable = build(mod, target, self._left_out)

    def machine(self, mains: _Mains) -> Any:
        for name in self._left_out:
            tvm.register_global_func(name, mains[self._kernel_of[name]], override=True)
        return relax.VirtualMachine(self._executable, tvm.cpu())

    def time_calls(self, machine: Any, mains: _Mains) -> dict[str, list[float]]:
        """Run the model with these kernels, and return the seconds of each call, by kernel."""
        calls, start = defaultdict[str, list[float]](list), 0.0

        def catch(_: Any, name: str, is_before: bool, __: Any, *arguments: Any) -> int:
            nonlocal start
            if name.startswith(_BUILTIN):
                return _GO_ON
            kernel = self._kernel_of.get(name, name)
            if is_before:
                main, start = mains.get(kernel), time.perf_counter()
                if main is None:
                    return _GO_ON
                main(*arguments)
            calls[kernel].append(time.perf_counter() - start)
            return _SKIP_THE_CALL

        machine.set_instrument(catch)
        machine["main"](*self.inputs)
        return calls


_hollow_model = functools.lru_cache(maxsize=8)(_HollowModel)


def prepare(job: PrepareModel, threads: int) -> None:
    _hollow_model(job.model, job.tuned, threads)


def race(job: RaceInModel, threads: int, report: Report) -> InModel:
    report(Allow(_BUILDING_S))
    model = _hollow_model(job.model, frozenset(job.libraries), threads)
    loaded = {k: list(map(tvm.runtime.load_module, paths)) for k, paths in job.libraries.items()}
    mains = {kernel: [module["main"] for module in own] for kernel, own in loaded.items()}
    places = max(map(len, mains.values()))

    def of_turn(turn: int) -> _Mains:
        return {kernel: own[turn % len(own)] for kernel, own in mains.items()}

    caught = model.machine(of_turn(0))
    plain = [model.machine(of_turn(place))["main"] for place in range(places * job.times_whole)]
    samples: dict[str, list[list[float]]] = {k: [[] for _ in own] for k, own in mains.items()}
    others, counts = defaultdict[str, list[float]](list), dict[str, int]()
    runs = [functools.partial(main, *model.inputs) for main in plain]
    if job.other_graph:
        other = _hollow_model(job.other_graph.model, job.other_graph.tuned, threads)
        runs.append(functools.partial(other.machine(of_turn(0))["main"], *other.inputs))
    whole: list[list[float]] = [[] for _ in runs]
    turns_s, flops = [0.0], list[float]()
    # Each iteration runs the next library of every kernel. A library's first run is a warm-up.
    for turn in range(-places, places * job.samples):
        started = time.monotonic()
        if started + 2 * max(turns_s[-2:]) + _ANSWERING_S > job.deadline:
            break
        report(None)
        calls = model.time_calls(caught, of_turn(turn))
        whole_s = {turn % places: _time(runs[turn % places])} if runs else {}
        if job.other_graph and turn % places == places - 1:
            runs[-1]()  # warm its weights, as the preceding run does for the main graph
            whole_s[places] = _time(runs[-1])
        if job.working_set:
            flops.append(_core.flop_rate(0))
        turns_s.append(time.monotonic() - started)
        if turn < 0:
            continue
        for place, seconds in whole_s.items():
            whole[place].append(seconds)
        for kernel, times in calls.items():
            own = samples.get(kernel) or [others[kernel]]
            own[turn % len(own)].append(fmean(times))
            counts[kernel] = len(times)
    has_time = time.monotonic() + _PROBING_S < job.deadline + job.grace_s
    rates = None
    if flops and has_time:
        measured = measure_rates(threads, job.working_set, on_tvm_pool=True)
        rates = replace(measured, flops=median(flops))
    return InModel(samples, dict(others), counts, whole, median(turns_s[1:] or turns_s), rates)


def _time(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
