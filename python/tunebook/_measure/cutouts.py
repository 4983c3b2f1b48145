"""Builds each option of a graph choice as a list of kernel calls, so that options can race.

A *cut-out* is the part of the graph that the choice affects. It is prepared once for each option,
and its kernels are built with the schedules that ``compile`` would give them.
"""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi

from tunebook._compiler import pipeline
from tunebook._compiler.cutout import cut_out
from tunebook._compiler.frontend.model import Model
from tunebook._compiler.kernels import Kernel, kernels_of
from tunebook._compiler.prepared import Prepared, at_sample_sizes
from tunebook._compiler.ranges import Wanted
from tunebook._dispatch.lookup import Dispatch
from tunebook._errors import TunebookError
from tunebook._kernels.choices import Answers, Asked, Question
from tunebook._measure.footprint import weight_bytes
from tunebook._measure.graph_calls import kernel_calls
from tunebook._measure.jobs import Build, KernelCalls, Outcome, SetupError, Subject, value_of
from tunebook._measure.measurer import Measurer
from tunebook._tvm import meta_schedule, targets
from tunebook._tvm.lock import tvm_lock
from tunebook._tvm.workloads import workload_line

#: An option for each of a cut-out's questions, in their order.
Options = tuple[str, ...]


@dataclass(frozen=True)
class Cutout:
    """A part of a model, and the questions about it that are decided together."""

    model: Model
    #: The pass at which preparing the cut-out resumes.
    first_pass: str
    questions: Sequence[Question]
    #: The answers that the model has now.
    answers: Answers
    #: The bytes of the whole model's weights, which decide if the cut-out's stay in the caches.
    model_bytes: int


def cutout_of(model: Model, asked: Sequence[Asked], answers: Answers) -> Cutout | None:
    """Cut out the subgraph that some questions of one pass affect, or return None."""
    questions = [each.question for each in asked]
    with tvm_lock:
        mod = cut_out(asked[0].graph, [var for q in questions for var in q.variables])
    if mod is None:
        return None
    part = replace(model, mod=mod, inputs=None, outputs=None, branch_inputs={})
    return Cutout(part, asked[0].pass_name, questions, answers, weight_bytes(model.mod))


class CutoutBuilder:
    """Builds the options of cut-outs. A kernel that several have in common is built only once."""

    def __init__(self, measurer: Measurer, dispatch: Dispatch, sizes: Wanted) -> None:
        self.measurer, self._dispatch, self._sizes = measurer, dispatch, sizes
        self._target = json.dumps(targets.as_json(measurer.target))
        #: The library of each kernel, and the job that builds it.
        self._builds: dict[Any, tuple[str, Future[Outcome | None]]] = {}
        self.warnings: list[str] = []

    def subject(self, cutout: Cutout) -> Subject:
        reference = self.measurer.new_path(".reference")
        return Subject("", self._target, True, reference, working_set=cutout.model_bytes)

    def build(
        self, cutout: Cutout, batch: Sequence[Options], deadline: float
    ) -> list[KernelCalls | None]:
        """Return the calls for each entry of the batch, or None where it cannot be built."""
        started, built = dict[Options, Prepared](), dict[Options, KernelCalls]()
        # The builders work on one entry's kernels while the next is prepared.
        for options in batch:
            with self.warning_of_failure(cutout, options, deadline):
                if time.monotonic() < deadline and (prepared := self._prepare(cutout, options)):
                    started[options] = prepared
                    for kernel in prepared.kernels:
                        self._build_kernel(kernel, deadline)
        for options, prepared in started.items():
            with self.warning_of_failure(cutout, options, deadline):
                libraries = {}
                for kernel in prepared.kernels:
                    libraries[kernel.name], building = self._build_kernel(kernel, deadline)
                    self.measurer.require_room(building.result())
                    value_of(building.result())
                built[options] = kernel_calls(prepared, libraries, cutout.model_bytes)
        return list(map(built.get, batch))

    @contextlib.contextmanager
    def warning_of_failure(
        self, cutout: Cutout, options: Options, deadline: float
    ) -> Iterator[None]:
        """Turn an option's failure into a warning. Running out of time needs none."""
        try:
            yield
        except SetupError:
            raise
        except TunebookError as error:
            pairs = zip(options, cutout.questions, strict=True)
            names = " and ".join(f"{option!r} for {question.site}" for option, question in pairs)
            if time.monotonic() < deadline:
                self.warnings.append(f"the option {names} failed: {error}")

    def _prepare(self, cutout: Cutout, options: Options) -> Prepared | None:
        """Return None if the cut-out does not raise the questions that the whole model did."""
        chosen = {q.site: option for q, option in zip(cutout.questions, options, strict=True)}
        model, asked, target = cutout.model, list[Asked](), self.measurer.target

        def answer(question: Question) -> str:
            option = chosen.get(question.site, "")
            return option if option in question.costs else cutout.answers(question)

        with tvm_lock:
            mod = pipeline.prepare(model.mod, target, True, answer, asked, cutout.first_pass)
        if not chosen.items() <= {(each.question.site, each.answer) for each in asked}:
            return None
        prepared = Prepared([replace(model, mod=mod)], kernels_of([mod], ["main"]), target, True)
        sizes = {name: own for name, own in self._sizes.items() if name in model.bounds}
        return at_sample_sizes(prepared, sizes)

    def _build_kernel(self, kernel: Kernel, deadline: float) -> tuple[str, Future[Outcome | None]]:
        key, measurer = tvm_ffi.StructuralKey(kernel.mod), self.measurer
        if key not in self._builds:
            mod, trace = kernel.mod, None
            if not isinstance(answer := self._dispatch.answer(mod, measurer.target), str):
                mod, trace = answer.workload, meta_schedule.trace_json(answer.schedule.trace)
            subject = Subject(workload_line(mod), self._target, True, "")
            job = Build(subject, measurer.new_library(), trace=trace)
            self._builds[key] = job.library, measurer.build(job, deadline)
        return self._builds[key]
