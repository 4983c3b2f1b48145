"""A sketch made of a trace: one of stock MetaSchedule's, or the one in somebody's record."""

import copy
import functools
import hashlib
import json
import math
import re
from typing import Any

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._errors import TunebookError
from tunebook._kernels.sketch import Point, Sketch, at_most, divisors
from tunebook._tvm import meta_schedule
from tunebook._tvm.upgrade import upgrade_trace

_EXTENTS = {
    "meta_schedule.parallel": (4, 8, 16, 32, 64, 128, 256, 512),
    "meta_schedule.vectorize": (4, 8, 16, 32, 64, 128),
}
# LLVM takes many seconds over loops that are unrolled further.
_MOST_UNROLLING = 64
# TVM rounds a compute location down to one that exists; -2 is inlined and -1 is the root.
_LOCATIONS = range(-2, 16)


@functools.cache
def tilings(size: int, levels: int) -> list[tuple[int, ...]]:
    """Return every way to write ``size`` as a product of ``levels`` factors, by inner factor."""
    if levels == 1:
        return [(size,)]
    return [(*rest, d) for d in divisors(size) for rest in tilings(size // d, levels - 1)]


class Traced(Sketch):
    """Each decision of the trace is a knob, and so are its parallel and vector extents."""

    is_stock = True

    def __init__(self, trace: Any, *, lanes: int | None = None) -> None:
        """Start from the trace's own decisions or, given ``lanes``, from tiles that suit them."""
        instructions, decisions = upgrade_trace(trace)
        kinds = [instruction[0] for instruction in instructions]
        end = kinds.index("EnterPostproc") if "EnterPostproc" in kinds else len(kinds)
        # Post-processing depends on the decisions, so it is derived again for each point.
        self._instructions = instructions[:end]
        self.knobs = {}
        self._start: Point = {}
        for index, decision in decisions:
            if index < end:
                self._add_decision(index, decision, is_measured=lanes is None)
        self._hints = {}
        for index, (kind, inputs, attributes, _) in enumerate(self._instructions):
            if kind == "Annotate" and attributes[0] in _EXTENTS and isinstance(inputs[1], int):
                knob = f"{attributes[0].rpartition('.')[2]}{index}"
                self._hints[knob] = index
                self._add(knob, sorted({*_EXTENTS[attributes[0]], inputs[1]}), inputs[1])
        outline = [
            (kind, [x for x in inputs if isinstance(x, str)])
            for kind, inputs, _, _ in self._instructions
        ]
        self.name = f"trace-{hashlib.sha256(json.dumps(outline).encode()).hexdigest()[:8]}"
        self.family = f"stock/{self.name.removeprefix('trace-')}"
        self._guesses = [self._start] if lanes is None else self._suited(lanes)

    def _add(self, knob: str, values: Any, start: Any) -> None:
        self.knobs[knob], self._start[knob] = values, start

    def _add_decision(self, index: int, decision: Any, is_measured: bool) -> None:
        kind, _, attributes, outputs = self._instructions[index]
        if kind == "SamplePerfectTile" and min(decision) > 0:
            widest = max(decision[-1], attributes[1] if attributes[1] > 0 else math.inf)
            values = [t for t in tilings(math.prod(decision), len(decision)) if t[-1] <= widest]
            self._add(f"tile{index}", values, tuple(decision))
        elif kind == "SampleCategorical":
            candidates = attributes[0]
            places = sorted(range(len(candidates)), key=candidates.__getitem__)
            if self._unrolls(outputs[0]):
                limit = max(_MOST_UNROLLING, candidates[decision] if is_measured else 0)
                places = [place for place in places if candidates[place] <= limit] or places[:1]
                decision = decision if is_measured else places[-1]
            self._add(f"choice{index}", places, decision)
        elif kind == "SampleComputeLocation":
            start = decision if is_measured else -1
            self._add(f"location{index}", sorted({*_LOCATIONS, start}), start)
        else:
            self._add(f"fixed{index}", [json.dumps(decision)], json.dumps(decision))

    def _suited(self, lanes: int) -> list[Point]:
        """Guess register tiles. Stock cuts a spatial loop in four levels, a reduction in two."""
        tiles = {knob: start for knob, start in self._start.items() if knob.startswith("tile")}
        spatial = [knob for knob, start in tiles.items() if len(start) > 2 and math.prod(start) > 1]
        guesses = []
        for rows, vectors in ((4, 2), (2, 4), (8, 1)):
            wanted = dict(zip(reversed(spatial), (vectors * lanes, rows), strict=False))
            point = dict(self._start)
            for knob, start in tiles.items():
                size, sizes = math.prod(start), {tiling[-1] for tiling in self.knobs[knob]}
                inner = at_most(list(sizes), wanted.get(knob, 1 if spatial else lanes))
                point[knob] = (size // inner, *[1] * (len(start) - 2), inner)
            if point not in guesses:
                guesses.append(point)
        return guesses

    def guesses(self) -> list[Point]:
        return self._guesses

    def unrolling(self, point: Point) -> int | None:
        for index, (kind, _, attributes, outputs) in enumerate(self._instructions):
            if kind == "SampleCategorical" and self._unrolls(outputs[0]):
                return int(attributes[0][point[f"choice{index}"]])
        return None

    def _unrolls(self, variable: str) -> bool:
        return any(variable in i[1] and "unroll" in str(i[2]) for i in self._instructions)

    def carry(self, donor: Sketch, point: Point) -> Point | None:
        return _carry_decisions(point, self) if donor.is_stock else None

    def features(self, point: Point) -> dict[str, Any]:
        sizes = {f"{k}.size": math.prod(v) for k, v in point.items() if isinstance(v, tuple)}
        return {"family": self.family, **point, **sizes}

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        instructions, decisions = copy.deepcopy(self._instructions), []
        for knob, value in point.items():
            if knob in self._hints:
                instructions[self._hints[knob]][1][1] = value
            else:
                decision = json.loads(value) if isinstance(value, str) else value
                decisions.append([int(re.sub(r"\D", "", knob)), decision])
        postprocs = meta_schedule.postprocs(mod, target)
        sch = meta_schedule.replay([instructions, sorted(decisions)], mod, target)
        sch.enter_postproc()
        for postproc in postprocs:
            if not postproc.apply(sch):
                raise TunebookError(f"{type(postproc).__name__} rejects the schedule")
        return sch


def _carry_decisions(point: Point, sketch: Traced) -> Point | None:
    """Match the decisions of two traces in order. Tiles keep their inner factors where they can."""

    def of_kind(knobs: Any, kind: str) -> list[str]:
        return [knob for knob in knobs if knob.rstrip("0123456789") == kind]

    carried = dict(sketch.guesses()[0])
    theirs, ours = of_kind(point, "tile"), of_kind(carried, "tile")
    if [len(point[knob]) for knob in theirs] != [len(carried[knob]) for knob in ours]:
        return None
    for source, knob in zip(theirs, ours, strict=True):

        def distance(tiling: tuple[int, ...], wanted: tuple[int, ...] = point[source]) -> Any:
            return [abs(math.log(a / b)) for a, b in zip(tiling[::-1], wanted[::-1], strict=True)]

        carried[knob] = min(sketch.knobs[knob], key=distance)
    for kind in ("choice", "location", "parallel", "vectorize"):
        theirs, ours = of_kind(point, kind), of_kind(carried, kind)
        for source, knob in zip(theirs, ours, strict=True) if len(theirs) == len(ours) else ():
            if point[source] in sketch.knobs[knob]:
                carried[knob] = point[source]
    return carried


class Stored(Sketch):
    """One record's schedule. For another target, stock's post-processing is derived again."""

    name = family = "stored"

    def __init__(self, trace: Any, *, is_retargeted: bool) -> None:
        self.knobs, self._trace, self._is_retargeted = {}, trace, is_retargeted

    def guesses(self) -> list[Point]:
        return [{}]

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        if not meta_schedule.can_serve(self._trace, target):
            raise TunebookError("it uses instructions that the target lacks")
        if self._is_retargeted and any(step[0] == "EnterPostproc" for step in self._trace[0]):
            traced = Traced(self._trace)
            return traced.apply(mod, target, traced.guesses()[0])
        return meta_schedule.replay(self._trace, mod, target)
