"""Runs and times a library, here or on a device, with its inputs from an ``.npz`` file."""

from pathlib import Path

from tunebook._errors import TunebookError
from tunebook._measure.fleet import Fleet
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import Failure, RunModel
from tunebook._measure.timing_lock import timing_turn
from tunebook._measure.tracker import Tracker
from tunebook._runtime.inputs import choose_inputs, read_arrays
from tunebook._runtime.library import open_library, require_undamaged
from tunebook._runtime.model import Model
from tunebook._runtime.timing import Run, timed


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
    if tracker is not None:
        require_undamaged(library)
        return _on_device(RunModel(tracker, str(library), given, repeat, threads, device_timeout_s))
    if library.suffix == ".tar":
        from tunebook._compiler.executable import open_archive  # imports TVM, to link it

        executable, signature = open_archive(library)
    else:
        executable, signature = open_library(library)
    model = Model(executable, signature, threads)
    arrays = choose_inputs(library, signature, given)
    with timing_turn():
        outputs = model(*arrays)
        samples = [seconds for seconds, _ in timed(lambda: model(*arrays), repeat)]
    return Run(outputs, samples, model.threads)


def _on_device(job: RunModel) -> Run:
    # TVM's client waits for ever for a silent device, and only a worker can be stopped.
    with Forkserver() as server:
        result: Run | Failure = Fleet(server, job.tracker).run(job).value
    if not isinstance(result, Failure):
        return result
    messages = {
        "run timeout": f"the device gave no answer for {result.detail}. If the model is that "
        "slow, raise --run-timeout.",
        "crash": f"the model crashed: {result.detail}",
    }
    raise TunebookError(messages.get(result.kind, f"the model failed: {result.detail}"))
