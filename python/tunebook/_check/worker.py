"""The process in which a library is checked. It reads a job, and leaves its results beside it."""

import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tunebook._check.inputs import Inputs, from_file, sizes_of
from tunebook._check.job import Job
from tunebook._check.reference import makes_nan, onnx_runtime, without_weights
from tunebook._check.traits import traits_of
from tunebook._check.verdict import Check, Engine, judge
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array
from tunebook._runtime.inputs import write_arrays
from tunebook._runtime.library import open_ours
from tunebook._runtime.model import Model

_ROUNDS, _TURN_S, _PAUSE_S = 5, 0.2, 0.1
_LOOP_TIMEOUT_S = 30
_VARIANTS = 3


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
    executable, signature = open_ours(Path(job.library), in_place=True)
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
    traits = traits_of(without_weights(job.model))
    # On made-up inputs, a loop may never meet its condition.
    timeout_s = _LOOP_TIMEOUT_S if traits.has_loop and given is None else None
    load = partial(onnx_runtime, job.model, loaded.threads, job.values, timeout_s=timeout_s)
    try:
        reference = load()
    except TunebookError as error:
        return Check("skipped", reason=f"ONNX Runtime cannot load the model: {error}")
    engines = _announced(job, "library", library), _announced(job, "reference", reference)
    signature = dataclasses.replace(signature, bounds=job.bounds)

    def variants() -> Iterator[Engine]:
        """One step that is rounded the other way can change a quantised model's whole answer."""
        for seed in range(_VARIANTS if traits.is_quantized else 0):
            yield load(nudge_seed=seed)

    has_nan = partial(makes_nan, job.model)
    check, inputs = judge(*engines, signature, traits, given, has_nan, variants)
    if inputs is not None and check.status == "failed":
        write_arrays(job.failing_inputs_path, inputs)
    if inputs is not None and job.is_timed and check.error is not None:
        fastest = onnx_runtime(job.model, loaded.threads, job.values, is_exact=False)
        ours, theirs = _speeds([library, fastest], inputs)
        check = dataclasses.replace(
            check, median_s=ours, reference_s=theirs, timed_at=sizes_of(inputs, signature)
        )
    return check


if __name__ == "__main__":
    asked = Job(**json.loads(sys.argv[1]))
    try:
        answer = dataclasses.asdict(work(asked))
    except TunebookError as refusal:
        answer = {"refusal": str(refusal)}
    asked.answer_path.write_text(json.dumps(answer), encoding="utf-8")
