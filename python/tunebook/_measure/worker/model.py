"""Runs and times a compiled model on a remote device."""

from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tunebook._errors import TunebookError
from tunebook._measure.jobs import FIRST_CALL, Allow, RunModel, SetupError
from tunebook._measure.worker import devices
from tunebook._measure.worker.devices import Report
from tunebook._runtime.arguments import Array
from tunebook._runtime.inputs import choose_inputs
from tunebook._runtime.signature import FUNCTION, Signature, output_names
from tunebook._runtime.timing import FEWEST_RUNS, MOST_RUNS, TIMING_S, Run
from tunebook._tvm import targets
from tunebook._tvm.messages import reason


def on_device(job: RunModel, report: Report) -> Run:
    library = Path(job.library)
    try:
        with devices.borrowed(job.tracker, 0, report) as session:
            threads = devices.set_threads(session, job.threads)
            report(Allow(devices.transfer_s(library.stat().st_size)))
            session.upload(job.library)
            machine, device, signature = _load(library, session)
            arrays = choose_inputs(library, signature, job.inputs)
            try:
                outputs, samples = _measure(machine, device, arrays, job, report)
            except (RuntimeError, ValueError, TypeError, IndexError) as error:
                raise TunebookError(f"the model failed: {reason(error)}") from error
    except TunebookError as error:
        raise SetupError(str(error)) from None  # so that the user gets the full message
    names = output_names(signature.outputs if signature else (), len(outputs))
    return Run(dict(zip(names, outputs, strict=True)), samples, threads)


def _load(library: Path, session: Any) -> tuple[Any, Any, Signature | None]:
    """Return a virtual machine, its device, and the signature if tunebook compiled the library."""
    try:
        module = session.load_module(library.name)
        machine = relax.VirtualMachine(module, device := session.device("cpu"))
        machine["main"]
    except (RuntimeError, ValueError, AttributeError) as error:
        raise TunebookError(
            f"{library} is not a compiled model that the device can load: {reason(error)}"
        ) from error
    try:
        describe = machine[FUNCTION]
    except AttributeError:
        return machine, device, None
    signature = Signature.from_json(describe().numpy().tobytes())
    target = targets.resolve(signature.target)
    if not targets.is_cpu(target):
        device = session.device(targets.device_type(target))
        machine = relax.VirtualMachine(module, device)
    return machine, device, signature


def _measure(
    machine: Any, device: Any, arrays: list[Array], job: RunModel, report: Report
) -> tuple[list[Array], list[float]]:
    """Use the stateful API: RPC cannot return a tuple, and timing must exclude the network."""

    def timed(count: int, each_s: float) -> list[float]:
        report(Allow(job.timeout_s + 2 * count * each_s))
        timer = machine.time_evaluator("invoke_stateful", device, number=1, repeat=count)
        return list(timer("main").results)

    report(Allow(devices.transfer_s(sum(array.nbytes for array in arrays))))
    tensors = [tvm.runtime.tensor(array, device) for array in arrays]
    machine.set_input("main", *tensors)
    report(FIRST_CALL)
    machine.invoke_stateful("main")
    outputs = _flattened(machine.get_outputs("main"))
    each_s = max(timed(1, job.timeout_s)[0], TIMING_S / MOST_RUNS)
    return outputs, timed(job.repeat or max(FEWEST_RUNS, int(TIMING_S / each_s)), each_s)


def _flattened(result: Any) -> list[Array]:
    if isinstance(result, tvm.runtime.Tensor):
        return [result.numpy()]
    if isinstance(result, tvm.ir.Array | tuple):
        return [array for item in result for array in _flattened(item)]
    return [np.asarray(result)]
