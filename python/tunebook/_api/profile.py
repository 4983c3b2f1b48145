"""Says where the time of a model's run goes."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tunebook._errors import TunebookError
from tunebook._measure.timing_lock import timing_turn
from tunebook._runtime import processor
from tunebook._runtime.inputs import choose_inputs, read_arrays
from tunebook._runtime.library import open_ours
from tunebook._runtime.model import Model, trace
from tunebook._runtime.signature import WEIGHT_FUNCTION, KernelInfo
from tunebook._runtime.timing import timed

# The virtual machine's own functions, which allocate memory and check shapes.
_BUILTIN = "vm.builtin."


@dataclass(frozen=True)
class KernelTime:
    name: str
    #: In one run of the model.
    calls: int
    #: Of all those calls.
    time_s: float
    share: float
    gflop_per_s: float | None
    #: Where its schedule came from, if the library says.
    source: str | None
    nodes: list[str]
    #: The number format of its arithmetic, if the library says.
    format: str | None = None


@dataclass(frozen=True)
class Profile:
    """Each time is a median over the runs."""

    #: The kernels and the overhead together.
    total_s: float
    #: What the virtual machine spends on allocating and on checking shapes.
    overhead_s: float
    runs: int
    threads: int
    #: The slowest first.
    kernels: list[KernelTime]


def profile(library: Path, inputs: Path | None, repeat: int | None, threads: int | None) -> Profile:
    executable, signature = open_ours(library)
    if processor.device_of(signature) != processor.CPU:
        raise TunebookError(
            "only a library for a CPU can be profiled. `tunebook run` times any library as a whole."
        )
    model = Model(executable, signature, threads)
    arrays = choose_inputs(library, signature, None if inputs is None else read_arrays(inputs))
    known = {function: kernel for kernel in signature.kernels for function in kernel.functions}

    def name_of(function: str) -> str:
        if function.startswith(_BUILTIN) or function == WEIGHT_FUNCTION:
            return _BUILTIN
        return known[function].name if function in known else function

    samples: dict[str, list[float]] = defaultdict(list)
    with timing_turn():
        calls = Counter(name_of(function) for function, _ in trace(model, arrays))  # a warm-up too
        for _, events in timed(lambda: trace(model, arrays), repeat):
            spent: dict[str, float] = defaultdict(float)
            for function, seconds in events:
                spent[name_of(function)] += seconds
            for name in calls:
                samples[name].append(spent[name])

    times = {name: median(seconds) for name, seconds in samples.items()}
    total_s, overhead_s = sum(times.values()), times.pop(_BUILTIN, 0.0)
    by_name = {kernel.name: kernel for kernel in signature.kernels}
    kernels = [
        _row(name, calls[name], times[name], total_s, by_name.get(name))
        for name in sorted(times, key=times.__getitem__, reverse=True)
    ]
    runs = max(map(len, samples.values()), default=0)
    return Profile(total_s, overhead_s, runs, model.threads, kernels)


def _row(
    name: str, calls: int, time_s: float, total_s: float, info: KernelInfo | None
) -> KernelTime:
    if info is None:
        return KernelTime(name, calls, time_s, time_s / total_s, None, None, [])
    rate = calls * info.flops / time_s / 1e9 if info.flops and time_s else None
    return KernelTime(
        name, calls, time_s, time_s / total_s, rate, info.source, info.nodes, info.format
    )
