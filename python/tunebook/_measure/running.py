"""Runs and times a compiled model, with its inputs and outputs in ``.npz`` files."""

import functools
import time
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tunebook._compiler.inputs import Array, numpy_dtype, random_array
from tunebook._compiler.signature import Input, Signature
from tunebook._errors import TunebookError
from tunebook._measure.fleet import Fleet
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import FIRST_CALL, Allow, Failure, RunModel, SetupError
from tunebook._measure.threads import kernel_thread
from tunebook._measure.timing_lock import timing_turn
from tunebook._measure.tracker import Tracker
from tunebook._measure.worker import devices
from tunebook._measure.worker.devices import Report
from tunebook._runtime.threads import thread_count
from tunebook._schedules.backends import backend_of
from tunebook._tvm import targets
from tunebook._tvm.messages import reason

_TIMING_S, _FEWEST_RUNS, _MOST_RUNS = 1.0, 5, 10_000

#: A model's outputs, and the time of each run.
Measured = tuple[list[Array], list[float]]


@dataclass(frozen=True)
class Run:
    outputs: dict[str, Array]
    samples_s: list[float]
    threads: int


def run(
    library: Path,
    inputs: Path | None,
    repeat: int | None,
    threads: int | None,
    tracker: Tracker | None,
    device_timeout_s: float,
) -> Run:
    """Run a model once for its outputs, then ``repeat`` times, or else for about a second."""
    given = None if inputs is None else read_arrays(inputs)
    if tracker is None:
        threads = thread_count(threads)
        with timing_turn(), kernel_thread(threads) as thread:
            done = thread.submit(_run, library, None, given, repeat, _measure_here)
            return Run(*done.result(), threads)
    # TVM's client waits for ever for a silent device, and only a worker can be stopped.
    with Forkserver() as server:
        job = RunModel(tracker, str(library), given, repeat, threads, device_timeout_s)
        result: Run | Failure = Fleet(server, tracker).run(job).value
    if not isinstance(result, Failure):
        return result
    messages = {
        "run timeout": f"the device gave no answer for {result.detail}. If the model is that "
        "slow, raise --run-timeout.",
        "crash": f"the model crashed: {result.detail}",
    }
    raise TunebookError(messages.get(result.kind, f"the model failed: {result.detail}"))


def on_device(job: RunModel, report: Report) -> Run:
    library = Path(job.library)
    measure = functools.partial(_measure_remotely, job.timeout_s, report)
    try:
        with devices.borrowed(job.tracker, 0, report) as session:
            threads = devices.set_threads(session, job.threads)
            report(Allow(devices.transfer_s(library.stat().st_size)))
            session.upload(job.library)
            return Run(*_run(library, session, job.inputs, job.repeat, measure), threads)
    except TunebookError as error:
        raise SetupError(str(error)) from None  # which reaches the user whole


def _run(
    library: Path,
    session: Any,
    given: dict[str, Array] | None,
    repeat: int | None,
    measure: Callable[[Any, Any, list[Array], int | None], Measured],
) -> tuple[dict[str, Array], list[float]]:
    place = session.device if session else tvm.device
    try:
        if session:
            module = session.load_module(library.name)
        else:
            module = tvm.runtime.load_module(str(library.resolve()))
        machine = relax.VirtualMachine(module, device := place("cpu"))
        machine["main"]
    except (RuntimeError, ValueError, AttributeError) as error:
        where = "the device" if session else "this machine"
        raise TunebookError(
            f"{library} is not a compiled model that {where} can load: {reason(error)}"
        ) from error
    signature = Signature.read(machine)
    if signature is not None:
        target = targets.resolve(signature.target)
        if not session:
            machine.require_runs_here(target)
        if not backend_of(target).runs_on_host:
            machine = relax.VirtualMachine(module, device := place(targets.device_type(target)))
        arrays = random_inputs(signature) if given is None else _arranged(given, signature)
    elif given is not None:
        arrays = list(given.values())
    else:
        raise TunebookError(f"tunebook did not compile {library}, so give --inputs, in order")
    try:
        outputs, samples = measure(machine, device, arrays, repeat)
    except (RuntimeError, ValueError, TypeError) as error:
        raise TunebookError(f"the model failed: {reason(error)}") from error
    names = signature.outputs if signature else []
    if len(names) != len(outputs):
        names = [f"output_{number}" for number in range(len(outputs))]
    return dict(zip(names, outputs, strict=True)), samples


def _measure_remotely(
    timeout_s: float,
    report: Report,
    machine: Any,
    device: Any,
    arrays: list[Array],
    repeat: int | None,
) -> Measured:
    """A tuple cannot be returned over RPC, and a call's time would include the network's."""

    def timed(count: int, each_s: float) -> list[float]:
        report(Allow(timeout_s + 2 * count * each_s))
        timer = machine.time_evaluator("invoke_stateful", device, number=1, repeat=count)
        return list(timer("main").results)

    report(Allow(devices.transfer_s(sum(array.nbytes for array in arrays))))
    tensors = [tvm.runtime.tensor(array, device) for array in arrays]
    machine.set_input("main", *tensors)
    report(FIRST_CALL)
    machine.invoke_stateful("main")
    outputs = _flattened(machine.get_outputs("main"))
    each_s = max(timed(1, timeout_s)[0], _TIMING_S / _MOST_RUNS)
    return outputs, timed(repeat or max(_FEWEST_RUNS, int(_TIMING_S / each_s)), each_s)


def _measure_here(machine: Any, device: Any, arrays: list[Array], repeat: int | None) -> Measured:
    tensors, main = [tvm.runtime.tensor(array, device) for array in arrays], machine["main"]
    outputs, samples = _flattened(main(*tensors)), list[float]()
    end = time.perf_counter() + _TIMING_S
    while len(samples) < (repeat or _MOST_RUNS):
        start = time.perf_counter()
        if repeat is None and start > end and len(samples) >= _FEWEST_RUNS:
            break
        main(*tensors)
        device.sync()
        samples.append(time.perf_counter() - start)
    return outputs, samples


def _flattened(result: Any) -> list[Array]:
    if isinstance(result, tvm.runtime.Tensor):
        return [result.numpy()]
    if isinstance(result, tvm.ir.Array | tuple):
        return [array for item in result for array in _flattened(item)]
    return [np.asarray(result)]


def random_inputs(signature: Signature) -> list[Array]:
    rng, arrays = np.random.default_rng(0), []
    for entry in signature.inputs:
        if entry.shape is None or entry.dtype is None or None in entry.shape:
            raise TunebookError(f"input {entry.name!r} has no fixed shape, so give --inputs")
        shape = [size or 0 for size in entry.shape]
        arrays.append(random_array(rng, shape, entry.dtype, signature.index_limit))
    return arrays


def _arranged(given: dict[str, Array], signature: Signature) -> list[Array]:
    names = [entry.name for entry in signature.inputs]
    if list(given) == [f"arr_{number}" for number in range(len(names))]:
        given = dict(zip(names, given.values(), strict=True))  # saved without names
    if given.keys() != set(names):
        raise TunebookError(f"the model takes {', '.join(names)}; the file has {', '.join(given)}")
    return [_converted(given[entry.name], entry) for entry in signature.inputs]


def _converted(array: Array, entry: Input) -> Array:
    if entry.shape is not None:
        fits = all(size in (None, n) for size, n in zip(entry.shape, array.shape, strict=False))
        if array.ndim != len(entry.shape) or not fits:
            found = list(array.shape)
            raise TunebookError(f"input {entry.name!r} must have shape {entry.shape}, not {found}")
    dtype = array.dtype if entry.dtype is None else np.dtype(numpy_dtype(entry.dtype))
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TunebookError(f"input {entry.name!r} must be {dtype}, not {array.dtype}")
    converted = array.astype(dtype, order="C")
    if dtype.kind in "iu" and not np.array_equal(converted, array):
        raise TunebookError(f"input {entry.name!r} has values that do not fit {dtype}")
    return converted


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            return dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise TunebookError(f"{path} is not an .npz file of plain arrays") from error


def write_arrays(path: Path, arrays: dict[str, Array]) -> None:
    # np.savez would add a suffix to the path, and cannot take an array named "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
