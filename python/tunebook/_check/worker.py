"""The process in which a library is checked. It reads a job, and leaves its results beside it."""

import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

from tunebook._check.inputs import Inputs, from_file
from tunebook._check.job import Job
from tunebook._check.traits import traits_of
from tunebook._check.verdict import Check, Engine, judge
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array
from tunebook._runtime.inputs import write_arrays
from tunebook._runtime.library import open_ours
from tunebook._runtime.model import Model

_ROUNDS, _TURN_S, _PAUSE_S = 5, 0.2, 0.1


def _reference(job: Job, model: Any, threads: int, is_exact: bool) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if is_exact:
        # Without VNNI, its faster 8-bit kernels saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
    assert job.model is not None
    source: Any = job.model
    if model is not None:
        folder = str(Path(job.model).parent.absolute())
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
        source = model.SerializeToString()
    session = _attempt(
        onnxruntime.InferenceSession,
        source,
        options,
        ["CPUExecutionProvider"],
        enable_fallback=False,
    )

    return lambda inputs: list(_attempt(session.run, None, inputs))


def _attempt(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return call(*arguments, **options)
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise TunebookError(" ".join(str(error).split())[-300:].rstrip(".")) from error


def _announced(job: Job, name: str, engine: Engine) -> Engine:
    def run(inputs: Inputs) -> list[Array]:
        job.running_path.write_text(name, encoding="utf-8")
        return engine(inputs)

    return run


def _turn(engine: Engine, inputs: Inputs) -> float:
    time.sleep(_PAUSE_S)  # the other engine's threads spin for a while
    engine(inputs)
    times, end = list[float](), time.perf_counter() + _TURN_S
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        engine(inputs)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _speeds(engines: list[Engine], inputs: Inputs) -> list[float]:
    rounds = [[_turn(engine, inputs) for engine in engines] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def work(job: Job) -> Check:
    job.running_path.write_text("library", encoding="utf-8")
    executable, signature = open_ours(Path(job.library))
    loaded, given = Model(executable, signature, job.threads), from_file(job.inputs, signature)

    def library(inputs: Inputs) -> list[Array]:
        outputs = loaded(inputs)
        if job.keeps_outputs:
            write_arrays(job.outputs_path, outputs)
        return list(outputs.values())

    if job.model is None:
        assert given is not None
        library(given)
        return Check("skipped", median_s=_speeds([library], given)[0] if job.is_timed else None)

    job.running_path.write_text("reference", encoding="utf-8")
    model = onnx.load(job.model, format="protobuf", load_external_data=False)
    traits = traits_of(model)
    if job.values is not None:
        del model.graph.output[:]
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, job.values))
    model = model if job.values is not None else None
    try:
        reference = _reference(job, model, loaded.threads, is_exact=True)
    except TunebookError as error:
        return Check("skipped", reason=f"ONNX Runtime cannot load the model: {error}")
    engines = _announced(job, "library", library), _announced(job, "reference", reference)
    signature = dataclasses.replace(signature, bounds=job.bounds)
    check, inputs = judge(*engines, signature, traits, given)
    if inputs is not None and check.status == "failed":
        write_arrays(job.failing_inputs_path, inputs)
    if inputs is not None and job.is_timed and check.error is not None:
        ours, theirs = _speeds([library, _reference(job, model, loaded.threads, False)], inputs)
        check = dataclasses.replace(check, median_s=ours, reference_s=theirs)
    return check


if __name__ == "__main__":
    asked = Job(**json.loads(sys.argv[1]))
    try:
        answer = dataclasses.asdict(work(asked))
    except TunebookError as refusal:
        answer = {"refusal": str(refusal)}
    asked.answer_path.write_text(json.dumps(answer), encoding="utf-8")
