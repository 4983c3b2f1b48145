"""The jobs of building one option of a choice about a graph, and of racing the options.

A library takes its weights as arguments. The race has many copies of them and passes each in turn,
so that weights are as cold as in the model while inputs and scratch memory stay as warm.
"""

import functools
import itertools
import math
import pickle
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from tvm.target import Target

from tunebook._comparing import compare
from tunebook._compiler import link, pipeline
from tunebook._compiler.build import build, substitute
from tunebook._compiler.kernels import kernels_of
from tunebook._compiler.lifting import with_weights, without_weights
from tunebook._dispatch.lookup import Dispatch
from tunebook._kernels.choices import Asked
from tunebook._measure.cutout_jobs import BuildCutout, RaceCutouts, weights_file
from tunebook._measure.jobs import Failure
from tunebook._measure.worker.devices import Report
from tunebook._runtime.arguments import Array
from tunebook._runtime.inputs import random_array, read_arrays
from tunebook._runtime.library import open_library
from tunebook._runtime.model import Model, trace
from tunebook._schedules.backends import default_schedule

# A race has this many turns at least, and goes on while it has lasted less than so many seconds.
_FEWEST_TURNS, _MOST_TURNS, _RACE_S = 9, 41, 0.3
# While a challenger usually takes less than this share of the incumbent's time, it may last longer.
_PROMISING, _LONG_RACE_S = 0.97, 2.0
# A challenger that has lost this many turns and won none is dropped.
_HOPELESS_TURNS = 5
# No cache keeps more than this for one process.
_MOST_BYTES, _MOST_COPIES = 96 * 2**20, 64
# Winograd's method errs by about a hundredth of this share of the largest value.
_TOLERANCE = 1e-3
_ALIGNMENT = 64

_dispatch = functools.lru_cache(maxsize=1)(lambda logs: Dispatch(None, logs, True))


def build_cutout(job: BuildCutout) -> bool:
    target, asked = Target(job.target), list[Asked]()
    mod = pipeline.prepare(
        with_weights(*pickle.loads(Path(job.cutout).read_bytes())),
        target,
        True,
        lambda q: option if (option := job.answers.get(q.site, "")) in q.costs else q.default,
        asked,
        job.first_pass,
    )
    if (job.site, job.answers[job.site]) not in [(a.question.site, a.answer) for a in asked]:
        return False
    mod, weights = without_weights(mod)
    for kernel in kernels_of([mod], ["main"]):
        answer = _dispatch(job.logs).answer(kernel.mod, target)
        sch = default_schedule(kernel.mod, target) if isinstance(answer, str) else answer.schedule
        substitute(mod, kernel.functions[0], pipeline.finish_kernel(sch.mod["main"], target, True))
    link.export(build(mod, target), target, Path(job.library))
    np.savez(weights_file(job.library), *weights)
    return True


class _Entrant:
    def __init__(self, library: str, threads: int) -> None:
        self._model = Model(*open_library(Path(library), in_place=True), threads)
        self.weights = list(read_arrays(Path(weights_file(library))).values())
        self._copies = itertools.cycle([self.weights])
        self.samples: list[float] = []

    def outputs(self, inputs: list[Array]) -> list[Array]:
        return list(self._model(*inputs, *self.weights).values())

    def spread(self, copies: int) -> None:
        self._copies = itertools.cycle([list(map(_aligned, self.weights)) for _ in range(copies)])

    def seconds(self, inputs: list[Array]) -> float:
        """The first of two runs brings its scratch memory back into the cache."""
        for _ in range(2):
            calls = trace(self._model, [*inputs, *next(self._copies)])
        return max(1e-9, sum(seconds for name, seconds in calls if not name.startswith("vm.")))


def race_cutouts(job: RaceCutouts, threads: int, report: Report) -> list[list[float] | Failure]:
    rng = np.random.default_rng(0)
    inputs = [[_aligned(random_array(rng, *entry)) for entry in own] for own in job.inputs]
    incumbent, *challengers = entrants = [_Entrant(library, threads) for library in job.libraries]
    failures: dict[_Entrant, Failure] = {}
    for arrays in inputs:
        expected = incumbent.outputs(arrays)
        for challenger in challengers:
            report(None)
            if mismatch := _mismatch(challenger.outputs(arrays), expected):
                failures[challenger] = Failure("wrong output", mismatch)
    challengers = [challenger for challenger in challengers if challenger not in failures]

    started = time.monotonic()
    for entrant in (incumbent, *challengers):
        # Once the losers are dropped, two entrants must still fill the caches between them.
        own_bytes = 2 * sum(array.nbytes for array in entrant.weights)
        copies = math.ceil(min(job.model_bytes, _MOST_BYTES) / own_bytes) if own_bytes else 1
        entrant.spread(min(max(copies, 1), _MOST_COPIES))
    for turn in range(_MOST_TURNS):
        if not challengers:
            break
        if turn >= _FEWEST_TURNS:
            best = min(np.median(np.divide(c.samples, incumbent.samples)) for c in challengers)
            if time.monotonic() - started > (_LONG_RACE_S if best < _PROMISING else _RACE_S):
                break
        for entrant in [incumbent, *challengers][:: 1 if turn % 2 else -1]:
            report(None)
            entrant.samples.append(geometric_mean(map(entrant.seconds, inputs)))
        if turn + 1 == _HOPELESS_TURNS:
            challengers = [c for c in challengers if np.less(c.samples, incumbent.samples).any()]
    return [failures.get(entrant, entrant.samples) for entrant in entrants]


def _aligned(array: Array) -> Array:
    """Return a copy that the runtime takes as it is, where it would copy another for each call."""
    memory = np.empty(array.nbytes + _ALIGNMENT, "uint8")
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _mismatch(outputs: list[Array], expected: list[Array]) -> str:
    for number, (got, wanted) in enumerate(zip(outputs, expected, strict=True)):
        if cause := compare(got, wanted, _TOLERANCE, least_scale=1).mismatch:
            return f"against the incumbent's, its result {number} {cause}"
    return ""
