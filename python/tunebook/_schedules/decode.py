"""Finds the sketch and the point that a stored trace came from, without replaying it."""

import functools
from typing import Any

import tvm
from tvm.target import Target

from tunebook._schedules.backends import decodable
from tunebook._schedules.sketch import Point, Sketch
from tunebook._schedules.traced import Traced


class Decoder:
    """For the traces of one workload on one target."""

    def __init__(self, mod: tvm.IRModule, target: Target) -> None:
        self.mod, self.target = mod, target

    @functools.cached_property
    def sketches(self) -> list[Sketch]:
        return decodable(self.mod, self.target)

    def decode(self, trace: Any) -> tuple[Sketch, Point] | None:
        """Return None for a trace that is malformed, or ours but of no sketch of this release."""
        try:
            instructions, decisions = trace
            if instructions[0][0] != "SampleCategorical":
                sketch = Traced(trace)
                return sketch, sketch.guesses()[0]
            # Our sketches begin by sampling each knob, in order.
            sampled = [(instructions[at][2][0], choice) for at, choice in sorted(decisions)]
            for own in self.sketches:
                if [list(values) for values in own.knobs.values()] == [v for v, _ in sampled]:
                    chosen = (values[choice] for values, choice in sampled)
                    if own.made(instructions):
                        return own, dict(zip(own.knobs, chosen, strict=True))
        except (LookupError, TypeError, ValueError, RuntimeError):
            pass
        return None
