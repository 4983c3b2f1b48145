"""A sketch made of a user's function, which a worker runs again for every point."""

import contextlib
import functools
import inspect
import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._errors import TunebookError
from tunebook._kernels.sketch import Point, Sketch
from tunebook._schedules.knobs import Declared, Knobs
from tunebook._tvm import meta_schedule
from tunebook._tvm.messages import reason

_LONGEST_TRACEBACK = 60  # lines


class TemplateError(TunebookError):
    """A template has raised. Its message is one line, and ``details`` the traceback."""

    def __init__(self, error: BaseException, file: str) -> None:
        # Pickling may drop the name of the template's file.
        frames = [
            traceback.FrameSummary(file if f.filename[0] == "<" else f.filename, f.lineno, f.name)
            for f in traceback.extract_tb(error.__traceback__)[1:]
        ]
        place = f" ({Path(frames[0].filename).name}:{frames[0].lineno})" if frames else ""
        name, cause = type(error).__name__, reason(error)
        text = name if cause == name else f"{name}: {cause}"
        super().__init__(text + place)
        lines = "".join(traceback.format_list(frames)).splitlines()[:_LONGEST_TRACEBACK]
        self.details = "\n".join(["Traceback (most recent call last):", *lines, text])


def _unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, functools.partial) else function


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(_unwrapped(function), "__name__", type(function).__name__))


class Run(NamedTuple):
    """What one run of a template made."""

    schedule: Schedule
    #: The value of each knob that the run came to.
    knobs: Point
    #: How many schedules the template returned.
    branches: int


@dataclass(frozen=True)
class Template:
    """A user's function, in a form that can be sent to any worker."""

    name: str
    file: str
    pickled: bytes
    takes_knobs: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Template":
        name = name_of(function)
        try:
            parameters = inspect.signature(function).parameters.values()
            positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
            takes_knobs = sum(p.default is p.empty for p in positional) > 1
            inspect.signature(function).bind(*[None] * (1 + takes_knobs))
        except (TypeError, ValueError):
            raise TunebookError(f"the space {name} must take (sch) or (sch, knobs)") from None
        file = getattr(getattr(_unwrapped(function), "__code__", None), "co_filename", name)
        # A worker may be unable to import the function's module, so its code goes along.
        module = inspect.getmodule(_unwrapped(function))
        with contextlib.ExitStack() as registered:
            if module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                return cls(name, file, cloudpickle.dumps(function), takes_knobs)
            except Exception as error:  # whatever the function refers to may refuse in its own way
                cause = f"the space {name} cannot be sent to a worker: {reason(error)}"
                raise TunebookError(cause) from error

    def run(
        self,
        mod: tvm.IRModule,
        target: Target,
        point: Point,
        branch: int,
        declare: Callable[[Declared], None] = lambda _: None,
    ) -> Run:
        """Schedule a kernel. A knob that the point lacks takes the value that it starts from."""
        knobs = Knobs(mod, point, declare)
        try:
            function = pickle.loads(self.pickled)
            made = function(*(knobs._schedule, knobs)[: 1 + self.takes_knobs])
        except Exception as error:
            raise TemplateError(error, self.file) from error
        made = knobs._schedule if made is None else made
        schedules = list(made) if isinstance(made, Sequence) else [made]
        if not all(isinstance(sch, Schedule) for sch in schedules):
            kind = type(made).__name__
            raise TunebookError(f"a space returns None, a Schedule or a list of them, not {kind}")
        if branch >= len(schedules):
            raise TunebookError(f"it returned {len(schedules)} schedules, and no number {branch}")
        # The record is the trace, so that is what must be timed.
        trace = meta_schedule.trace_json(schedules[branch].trace)
        sch = _post_processed(meta_schedule.replay(trace, mod, target), mod, target)
        return Run(sch, knobs._used_by(schedules[branch]), len(schedules))


def _post_processed(sch: Schedule, mod: tvm.IRModule, target: Target) -> Schedule:
    """Finish a schedule as MetaSchedule does, but refuse no loops that TVM can build."""
    sch.enter_postproc()
    for postproc in meta_schedule.postprocs(mod, target):
        name = type(postproc).__name__
        if name == "RewriteReductionBlock":
            # It cannot hoist the start of a reduction that has a bounds test.
            with contextlib.suppress(tvm.s_tir.ScheduleError):
                postproc.apply(sch)
        elif name != "DisallowDynamicLoop" and not postproc.apply(sch):
            raise TunebookError(f"{name} rejects the schedule")
    return sch


class Templated(Sketch):
    """One of the schedules that a template returns, with the knobs that exploring it has found."""

    has_good_guesses = False
    # Points that differ only in a knob that their branch never reads are one program.
    most_repeats = 1000

    def __init__(
        self, template: Template, branch: int, name: str, knobs: Mapping[str, Any], start: Point
    ) -> None:
        self._template, self._branch, self._start = template, branch, start
        self.name, self.family, self.knobs = name, f"template/{name}", dict(knobs)

    def guesses(self) -> list[Point]:
        return [self._start]

    def run(self, mod: tvm.IRModule, target: Target, point: Point) -> Run:
        return self._template.run(mod, target, point, self._branch)

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        return self.run(mod, target, point).schedule
