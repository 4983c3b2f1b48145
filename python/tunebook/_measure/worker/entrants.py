"""An entrant of a race: kernel calls in order, with their arguments. A lone kernel is one call."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import tvm

from tunebook._measure.jobs import KernelCalls, Subject
from tunebook._measure.worker.cold import Arena, arena_of
from tunebook._measure.worker.devices import Local, Remote


class Entrant:
    """``tensors`` are the subject's arguments, which all the entrants of a race share."""

    def __init__(
        self, entry: str | KernelCalls, subject: Subject, site: Local | Remote, tensors: list[Any]
    ) -> None:
        self._device = site.device
        if isinstance(entry, str):
            calls = [(entry, tensors, subject.cold_arguments)]
        else:
            calls = _with_tensors(entry, tensors)
        #: Each call's library, its arguments, and the arena of each argument that is timed cold.
        self._calls: list[tuple[Any, list[Any], dict[int, Arena]]] = []
        for path, arguments, cold in calls:
            arenas = {at: arena_of(str(arguments[at].dtype), subject.working_set) for at in cold}
            self._calls.append((site.load(path), arguments, arenas))
        self.arenas = {arena for _, _, arenas in self._calls for arena in arenas.values()}
        self._timers: dict[int, list[Any]] = {}

    def run(self, *, is_cold: bool) -> float:
        """Return the seconds of one run. A cold run has made-up weights, and so wrong outputs."""
        seconds = 0.0
        for library, tensors, arenas in self._calls:
            main, arguments = library["main"], list(tensors)
            for place, arena in arenas.items() if is_cold else ():
                arguments[place] = arena.take(tensors[place].shape)
            start = time.perf_counter()
            main(*arguments)
            self._device.sync()
            seconds += time.perf_counter() - start
        return seconds

    def time_on_device(self, runs: int) -> float:
        """Return the mean of warm runs by TVM's timer, which leaves out Python and the network."""
        if runs not in self._timers:  # making a remote one takes a round trip
            self._timers[runs] = [
                partial(library.time_evaluator("main", self._device, runs), *tensors)
                for library, tensors, _ in self._calls
            ]
        return sum(float(timer().mean) for timer in self._timers[runs])


def _with_tensors(
    entry: KernelCalls, shared: Sequence[Any]
) -> list[tuple[str, list[Any], tuple[int, ...]]]:
    """Allocate the weights and the intermediates, and give each call its views of the buffers."""
    buffers = {number: tvm.runtime.tensor(array) for number, array in entry.weights.items()}
    for view, tensor in zip((*entry.inputs, *entry.outputs), shared, strict=True):
        buffers.setdefault(view.buffer, tensor)
    for view in (view for call in entry.calls for view in call.arguments):
        if view.buffer not in buffers:
            buffers[view.buffer] = tvm.runtime.empty(view.shape, view.dtype)
    return [
        (
            c.library,
            [buffers[v.buffer]._create_view(v.shape) for v in c.arguments],
            c.cold_arguments,
        )
        for c in entry.calls
    ]
