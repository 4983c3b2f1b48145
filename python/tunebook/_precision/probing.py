"""Measures each layer's error, and any mix of two plans, on one library with a switch for each."""

import logging
import math
import time
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from tunebook._check.errors import Errors, Expected, sums_of
from tunebook._check.inputs import Engine, Inputs
from tunebook._compiler.probe import switch_name
from tunebook._precision.jury import Case
from tunebook._runtime.arguments import Array

_progress = logging.getLogger("tunebook.progress")


class Probe:
    def __init__(self, library: Engine, layers: Sequence[str]) -> None:
        self._library, self._layers = library, layers

    def engine(self, narrow: Collection[str]) -> Engine:
        """Return the model with these layers narrow, and the others wide."""
        return partial(self._run, narrow)

    def _run(self, narrow: Collection[str], inputs: Inputs) -> list[Array]:
        switches = {switch_name(name): np.array(name in narrow) for name in self._layers}
        return self._library(inputs | switches)

    def squared_errors(self, samples: Sequence[Case], limit_s: float) -> dict[str, float]:
        """Return what each layer adds to the squared error, on the samples that time allows.

        If it does not allow a run for each layer, neighbouring layers are measured together.
        """
        layers, end = self._layers, time.monotonic() + limit_s
        groups, errors = list[Sequence[str]](), list[Errors]()
        for done, (inputs, expected) in enumerate(samples):
            outputs = zip(expected, self._run((), inputs), strict=True)
            wide = [Expected(own.place, values, own.join) for own, values in outputs]
            started = time.monotonic()
            if not groups:
                self._run((), inputs)
                size = math.ceil(len(layers) * (time.monotonic() - started) / limit_s)
                groups = [layers[first : first + size] for first in range(0, len(layers), size)]
                errors = [Errors() for _ in groups]
            for number, (group, own) in enumerate(zip(groups, errors, strict=True), 1):
                message = "measuring the error of layer %d of %d, on sample %d"
                _progress.info(message, number, len(groups), done + 1)
                own.calls.append(sums_of(self._run(group, inputs), wide))
            if 2 * time.monotonic() - started > end:
                break
        pairs = zip(groups, errors, strict=True)
        return {name: own.worst()[0] ** 2 / len(group) for group, own in pairs for name in group}
