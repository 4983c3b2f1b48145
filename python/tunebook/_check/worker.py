"""The process in which a library is checked. It reads a job, and leaves its results beside it."""

import contextlib
import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tunebook._check.inputs import Engine, Inputs, sizes_of
from tunebook._check.job import Job
from tunebook._check.reference import (
    doubts_of,
    fastest,
    onnx_runtime,
    outputs_of,
    rivals_of,
    without_weights,
)
from tunebook._check.samples import fitted, read_samples
from tunebook._check.traits import traits_of
from tunebook._check.trial import Pair
from tunebook._check.verdict import Check, judge
from tunebook._errors import TunebookError
from tunebook._runtime import processor
from tunebook._runtime.arguments import Array
from tunebook._runtime.inputs import write_arrays
from tunebook._runtime.library import open_ours
from tunebook._runtime.model import Model
from tunebook._runtime.profile import find_cliffs

_ROUNDS, _TURN_S, _PAUSE_S = 5, 0.2, 0.1
_LOOP_TIMEOUT_S = 30
_VARIANTS = 3


def _answer(job: Job, answer: dict[str, object]) -> None:
    (draft := job.answer_path.with_suffix(".draft")).write_text(json.dumps(answer), "utf-8")
    draft.replace(job.answer_path)


@contextlib.contextmanager
def _in_library(job: Job) -> Iterator[None]:
    job.running_path.write_text("library", encoding="utf-8")
    try:
        yield
    finally:
        job.running_path.write_text("reference", encoding="utf-8")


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
    with _in_library(job):
        executable, signature = open_ours(Path(job.library), in_place=True)
        loaded = Model(executable, signature, job.threads)
    given = list(fitted(read_samples(job.inputs), signature).values())

    def library(inputs: Inputs) -> list[Array]:
        with _in_library(job):
            outputs = loaded(inputs)
        if job.keeps_outputs:
            write_arrays(job.outputs_path, outputs)
        return list(outputs.values())

    def timed(inputs: Inputs) -> list[Array]:
        return list(loaded(inputs).values())

    def with_cliffs(check: Check, inputs: Inputs) -> Check:
        _answer(job, dataclasses.asdict(check))  # the verdict stands if timing takes too long
        if not job.finds_cliffs or processor.device_of(signature) != processor.CPU:
            return check
        found = find_cliffs(loaded, signature, list(inputs.values()))
        return dataclasses.replace(check, cliffs=found)

    if job.model is None:
        library(given[0])
        if job.finds_cliffs:
            return with_cliffs(Check("skipped"), given[0])
        return Check("skipped", median_s=_speeds([timed], given[0])[0] if job.is_timed else None)

    model = without_weights(job.model)
    outputs = job.values or outputs_of(model)
    traits = traits_of(model, outputs, finds_joins=signature.precision is not None)
    del model
    # On made-up inputs, a loop may never meet its condition.
    timeout_s = _LOOP_TIMEOUT_S if traits.has_loop and not given else None
    load = partial(onnx_runtime, job.model, loaded.threads, outputs, timeout_s)
    try:
        reference = load()
    except TunebookError as error:
        return Check("skipped", reason=f"ONNX Runtime cannot load the model: {error}")
    signature = dataclasses.replace(signature, bounds=job.bounds)

    def variants() -> Iterator[Engine]:
        """Whole numbers cannot be nudged, and coarse numbers round a nudge of the inputs away."""
        takes_floats = all("float" in (entry.dtype or "") for entry in signature.inputs)
        if not takes_floats or any(output.is_coarse for output in traits.outputs):
            yield from map(load, range(_VARIANTS))

    doubts = partial(doubts_of, job.model, outputs)
    pair = Pair(library, reference, traits, doubts, variants, rivals_of(load))
    check, inputs = judge(pair, signature, given)
    del pair, reference
    if inputs is not None and check.status == "failed":
        write_arrays(job.failing_inputs_path, inputs)
    elif inputs is not None:
        check = with_cliffs(check, inputs)
    if inputs is not None and job.is_timed and check.error is not None:
        _answer(job, dataclasses.asdict(check))
        with contextlib.suppress(TunebookError):  # its optimiser breaks some valid models
            ours, theirs = _speeds([timed, fastest(job.model, loaded.threads)], inputs)
            check = dataclasses.replace(
                check, median_s=ours, reference_s=theirs, timed_at=sizes_of(inputs, signature)
            )
    return check


if __name__ == "__main__":
    asked = Job(**json.loads(sys.argv[1]))
    try:
        _answer(asked, dataclasses.asdict(work(asked)))
    except TunebookError as refusal:
        _answer(asked, {"refusal": str(refusal)})
