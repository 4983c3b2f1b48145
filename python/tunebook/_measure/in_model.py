"""Times candidates inside their model, where caches hold what they will hold in real use.

The model is built once with empty kernels. Each call to one is then caught, and handed to the
library of whichever candidate is having its turn.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from tunebook._compiler.build import build, finished, substitute
from tunebook._compiler.prepared import Prepared
from tunebook._compiler.signature import signature_of
from tunebook._measure.threads import kernel_thread
from tunebook._measure.timing_lock import timing_turn
from tunebook._runtime.inputs import random_inputs
from tunebook._schedules.backends import default_schedule

_GO_ON, _SKIP_THE_CALL = 0, 1


class ModelTimer:
    def __init__(self, prepared: Prepared, number: int, tuned: Sequence[str]) -> None:
        """Build model ``number``. Its kernels that are not ``tuned`` get their defaults."""
        model = prepared.models[number]
        self._inputs = random_inputs(signature_of(model, prepared.target))
        mod = model.mod.clone()
        self._kernel_of: dict[str, str] = {}
        for kernel in prepared.kernels:
            names = kernel.functions.get(number, [])
            if kernel.name in tuned:
                self._kernel_of |= dict.fromkeys(names, kernel.name)
                substitute(mod, names, kernel.mod["main"].with_body(tirx.Evaluate(0)))
            elif names:
                func = default_schedule(kernel.mod, prepared.target).mod["main"]
                substitute(mod, names, finished(func, prepared))
        self._machine = relax.VirtualMachine(build(mod, prepared.target), tvm.cpu())

    def race(
        self, libraries: Mapping[str, Sequence[str]], rounds: int, threads: int, deadline: float
    ) -> dict[str, list[list[float]]]:
        """Return, for each kernel and each of its libraries, the seconds of one call per round."""
        loaded = {k: [tvm.runtime.load_module(p) for p in paths] for k, paths in libraries.items()}
        mains = {kernel: [module["main"] for module in own] for kernel, own in loaded.items()}
        samples: dict[str, list[list[float]]] = {k: [[] for _ in mains[k]] for k in mains}
        turn, calls = 0, defaultdict[str, list[float]](list)

        def catch(_: Any, name: str, is_before: bool, __: Any, *arguments: Any) -> int:
            kernel = self._kernel_of.get(name)
            if kernel is None or not is_before:
                return _GO_ON
            main = mains[kernel][turn % len(mains[kernel])]
            start = time.perf_counter()
            main(*arguments)
            calls[kernel].append(time.perf_counter() - start)
            return _SKIP_THE_CALL

        tensors = [tvm.runtime.tensor(array) for array in self._inputs]
        self._machine.set_instrument(catch)
        turns = max(map(len, mains.values()))
        with timing_turn(deadline), kernel_thread(threads) as thread:
            for turn in range(turns * (1 + rounds)):
                if time.monotonic() > deadline:
                    break
                calls.clear()
                thread.submit(self._machine["main"], *tensors).result()
                for kernel, times in calls.items() if turn >= turns else ():  # once all are warm
                    samples[kernel][turn % len(mains[kernel])].append(sum(times) / len(times))
        return samples
