"""Builds the plans of one model, and runs them and the reference away from the user's process."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import median
from typing import Any

from tunebook._check.inputs import Engine, Inputs, usual_inputs
from tunebook._check.open_sizes import Sizes, modest_sizes
from tunebook._check.pytorch import program_engine
from tunebook._check.reference import as_file, outputs_of, without_weights
from tunebook._check.traits import Traits, traits_of
from tunebook._compiler import link
from tunebook._compiler.prepared import Prepared, prepare_again
from tunebook._compiler.ranges import sample_sizes
from tunebook._compiler.signature import signature_of
from tunebook._errors import TunebookError
from tunebook._kernels.choices import Answers
from tunebook._measure.timing_lock import timing_turn
from tunebook._precision.jury import Jury, convene, made_up
from tunebook._precision.plan import Plan, takes_steps
from tunebook._precision.runner import Runner
from tunebook._runtime.arguments import Array
from tunebook._runtime.signature import Signature
from tunebook._runtime.sizes import is_open
from tunebook._runtime.threads import usable_cores

#: Schedules and builds a prepared model. The result has an ``executable``.
Build = Callable[[Prepared], Any]

_TURNS, _RACE_S = 15, 3.0

_progress = logging.getLogger("tunebook.progress")


@dataclass(frozen=True)
class Library:
    prepared: Prepared
    #: What ``Build`` returned.
    compiled: Any
    path: Path
    runner: Runner
    build_s: float

    def __call__(self, inputs: Inputs) -> list[Array]:
        return self.runner.run(self.path, inputs)


class Bench:
    def __init__(
        self,
        prepared: Prepared,
        others: Answers,
        samples: Sequence[Inputs],
        build: Build,
        folder: Path,
    ) -> None:
        self._prepared, self._others, self._samples = prepared, others, samples
        self._build, self._folder, self._numbers = build, folder, itertools.count()
        self._threads = int(prepared.target.attrs.get("num-cores", usable_cores()))

    @contextlib.contextmanager
    def loaded(self, prepared: Prepared, beside: Library | None = None) -> Iterator[Library]:
        """Build a model, and load it in a process of its own or else in that of another library."""
        with contextlib.ExitStack() as stack:
            runner = beside.runner if beside else stack.enter_context(Runner(self._threads))
            started, path = time.monotonic(), self._folder / f"{next(self._numbers)}.so"
            compiled = self._build(prepared)
            link.export(compiled.executable, prepared.target, path)
            stack.callback(path.unlink)
            runner.load("library", path)
            yield Library(prepared, compiled, path, runner, time.monotonic() - started)

    def float32(self) -> Prepared:
        return prepare_again(self._prepared, Plan({}, self._others))

    @cached_property
    def jury(self) -> Jury:
        """The reference is the check's. Where that cannot serve, it is the float32 library."""
        model, traits = self._prepared.models[0], None
        _progress.info("running the reference")
        with Runner(self._threads) as runner:
            if (origin := model.origin) and (path := as_file(origin.onnx, self._folder)):
                graph = without_weights(str(path))
                traits = traits_of(graph, outputs_of(graph), finds_joins=True)
                del graph

            def jury(reference: Engine, name: str) -> Jury:
                if self._samples and takes_steps(self._prepared):  # a made-up past means nothing
                    return convene(self._samples, reference, name, traits, is_made_up=False)
                signature = signature_of(model, self._prepared.target)
                sizes = sample_sizes(model) if model.bounds else [{}]
                invented = made_up(
                    signature, _runnable(signature, sizes, traits, reference), traits
                )
                if not self._samples:
                    return convene(invented, reference, name, traits, is_made_up=True)
                own = convene(self._samples, reference, name, traits, is_made_up=False)
                with contextlib.suppress(TunebookError):
                    unusual = convene(invented, reference, name, traits, is_made_up=True).cases
                    return replace(own, unusual=unusual)
                return own

            with contextlib.suppress(TunebookError):
                if origin and path and origin.program is None:
                    runner.load("reference", path)
                    return jury(partial(runner.run, path), "ONNX Runtime")
                # PyTorch cannot be made to draw a library's noise.
                if origin and traits and not any(output.has_noise for output in traits.outputs):
                    return jury(program_engine(origin.program), "PyTorch")
        with self.loaded(self.float32()) as library:
            return jury(library, "float32")

    def seconds(self, libraries: Sequence[Library]) -> list[float]:
        """Time libraries in turns."""
        inputs, turns = self.jury.ranking[0].inputs, list[list[float]]()
        with timing_turn():
            end = time.monotonic() + _RACE_S
            while len(turns) < _TURNS and time.monotonic() < end:
                turns.append([each.runner.seconds(each.path, inputs) for each in libraries])
        return [median(times) for times in zip(*turns, strict=True)]


def _runnable(
    signature: Signature, sizes: list[Sizes], traits: Traits | None, reference: Engine
) -> list[Sizes]:
    """The usual sizes of open dimensions are a guess, which the model may refuse."""
    if traits is None or not any(map(is_open, signature.bounds.values())):
        return sizes

    def probe(own: Sizes) -> int | None:
        for inputs in usual_inputs(signature, sizes[-1] | own, traits):
            with contextlib.suppress(TunebookError):
                return len(reference(inputs))
        return None

    taken = [own for own in sizes if probe(own)]
    return taken or [sizes[-1] | own for own in modest_sizes(signature, probe)]
