"""Finds the sketch and the point that a stored trace came from, without replaying it."""

import functools
from typing import Any

import tvm
from tvm.target import Target

from tunebook._kernels import knob_names
from tunebook._kernels.sketch import Point, Sketch
from tunebook._schedules.backends import backend_of
from tunebook._schedules.traced import Traced


class Decoder:
    """Decodes the traces of one workload on one target, whichever release wrote them.

    A point has the values that the trace chose, even those that a knob no longer offers. A knob
    that is newer than the trace has its first value, and one that is gone is left out.
    """

    def __init__(self, mod: tvm.IRModule, target: Target) -> None:
        self.mod, self.target = mod, target

    @functools.cached_property
    def sketches(self) -> list[Sketch]:
        return backend_of(self.target).decodable(self.mod)

    def decode(self, trace: Any) -> tuple[Sketch, Point] | None:
        """Return None for a trace that is malformed, or of no sketch that the kernel has today."""
        found = self.decode_or_explain(trace)
        return None if isinstance(found, str) else found

    def is_default(self, trace: Any) -> bool:
        """Tell whether a trace is the schedule that the kernel gets today with no measuring."""
        sketch, point = self.decode(trace) or (None, {})
        if sketch is None or sketch.is_stock or point != sketch.settled(sketch.guesses()[0]):
            return False
        return sketch.name == backend_of(self.target).sketches(self.mod)[0].name

    def decode_or_explain(self, trace: Any) -> tuple[Sketch, Point] | str:
        """As ``decode``, but in place of None, say what is wrong with the record."""
        try:
            instructions, decisions = trace
            if not instructions:
                return "has an empty trace"
            if instructions[0][0] != "SampleCategorical":
                sketch = Traced(trace)
                return sketch, sketch.guesses()[0]
            found = self._decode_own(instructions, sorted(decisions))
        except (LookupError, TypeError, ValueError, RuntimeError):
            return "has a damaged trace"
        return found or "is of a sketch that this release does not have for its kernel"

    def _decode_own(
        self, instructions: list[Any], decisions: list[Any]
    ) -> tuple[Sketch, Point] | None:
        samples = [instructions[at] for at, _ in decisions]
        lists = [attributes[0] for _, _, attributes, _ in samples]
        chosen = [values[choice] for values, (_, choice) in zip(lists, decisions, strict=True)]
        if not all(isinstance(value, int) and value >= 0 for value in chosen):
            raise ValueError("a knob's value is no count")
        label = knob_names.labelled(instructions)
        for sketch in self.sketches:
            if label is None:
                names = knob_names.released(sketch.name, lists)
            else:
                names = label[1] if label[0] == sketch.name else None
            if names is None:
                continue
            variables = {name: sample[3][0] for name, sample in zip(names, samples, strict=True)}
            if label or sketch.made(instructions, variables):
                stored = dict(zip(names, chosen, strict=True))
                return sketch, {k: stored.get(k, values[0]) for k, values in sketch.knobs.items()}
        return None
