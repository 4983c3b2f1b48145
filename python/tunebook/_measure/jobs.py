"""What goes to the workers and what comes back. All of it is plain data."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from tunebook._errors import TunebookError
from tunebook._measure.tracker import Tracker
from tunebook._runtime.limits import Rates

if TYPE_CHECKING:
    from tunebook._kernels.sketch import Point, Sketch
    from tunebook._schedules.templates import Template

#: A job reports this just before its first call of a kernel.
FIRST_CALL = "first call"
#: A build reports this as it starts the linker, which is a process of its own.
LINKING = "linking"
#: A job reports this if its device is served by ``tunebook serve``, which outlives a crash.
SERVER_SURVIVES = "the server survives crashes"
#: The function by which such a server is known.
SURVIVOR_FUNCTION = "tunebook.serve.survives_crashes"
#: The kind of failure when a remote device goes away. It is never stored.
LOST = "device lost"
#: The seconds that a worker gets, once asked to end, to release a remote device.
GRACE_S = 3.0


@dataclass(frozen=True)
class Timing:
    """How candidates are timed. The names follow TVM's ``EvaluatorConfig``."""

    #: Runs averaged into one sample, raised until a sample lasts ``min_repeat_ms``.
    number: int = 1
    #: Samples for each candidate, unless it is clearly slower than the best.
    repeat: int = 5
    min_repeat_ms: float = 3.0
    build_timeout_s: float = 15.0
    #: For one sample, not for all of a candidate's.
    run_timeout_s: float = 10.0
    #: Whether to stop timing a candidate that clearly loses.
    drops_losers: bool = True

    def __post_init__(self) -> None:
        for name in ("number", "repeat", "build_timeout_s", "run_timeout_s"):
            if not getattr(self, name) > 0:
                raise TunebookError(f"{name} must be positive, not {getattr(self, name)}")
        if not self.min_repeat_ms >= 0:
            raise TunebookError(f"min_repeat_ms must not be negative: {self.min_repeat_ms}")


@dataclass(frozen=True)
class Failure:
    """Why a job gave no result. It is a value, and is stored with the trial."""

    #: invalid, build, build timeout, run, run timeout, crash, out of memory or wrong output.
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class SetupError(TunebookError):
    """A fault of the set-up, such as a missing linker, and not of a candidate. It ends the run."""


class JobError(TunebookError):
    """A job failed, or the deadline interrupted it."""


@dataclass(frozen=True)
class Allow:
    """A worker's report that replaces the time limit until its next report, as for an upload."""

    seconds: float


@dataclass(frozen=True)
class Subject:
    """A kernel to measure, or a part of a graph."""

    #: The kernel as a line of a database (empty for a part of a graph), and the target as JSON.
    workload: str
    target: str
    vector_math: bool
    #: Where its inputs and expected outputs are kept.
    reference: str
    #: The arguments that are timed cold, and the bytes that the model reads between two calls.
    cold_arguments: tuple[int, ...] = ()
    working_set: int = 0


class View(NamedTuple):
    """A numbered buffer, as one call sees it. A reshape is another view of the same buffer."""

    buffer: int
    shape: tuple[int, ...]
    dtype: str


class Call(NamedTuple):
    library: str
    arguments: tuple[View, ...]
    cold_arguments: tuple[int, ...]


@dataclass(frozen=True)
class KernelCalls:
    """One way to compute a part of a graph. Every way has inputs and outputs of the same shapes."""

    calls: tuple[Call, ...]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    #: The array that each constant buffer holds.
    weights: dict[int, Any]


@dataclass(frozen=True)
class MakeReference:
    """Run the unscheduled kernel, or else ``calls``, and save the inputs and the outputs."""

    subject: Subject
    calls: KernelCalls | None = None


@dataclass(frozen=True)
class Build:
    """Build a point of a sketch, or a stored trace. With neither, build the default schedule."""

    subject: Subject
    library: str
    sketch: "Sketch | None" = None
    point: "Point | None" = None
    trace: Any = None
    #: Digests of programs and traces that need no second trial.
    known: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Probe:
    """Run a user's template at a point, report each knob that it declares, and build nothing."""

    subject: Subject
    template: "Template"
    #: Which of the schedules that it returns is wanted.
    branch: int
    point: "Point"


@dataclass(frozen=True)
class Probed:
    """The result of a probe: the knobs' values, the count of schedules, and the program's hash."""

    knobs: "Point"
    branches: int
    program: str


@dataclass(frozen=True)
class Traceback:
    """Sent by a probe whose template has raised."""

    text: str


@dataclass(frozen=True)
class PackedBuild:
    """The tuner's ``Build``, pickled, which a cluster's worker passes on without loading TVM."""

    content: bytes
    library: str


@dataclass(frozen=True)
class Upgrade:
    """Replay old traces on a workload. For each, report the upgraded trace or a Failure."""

    workload: str
    #: Each trace with its target, as JSON.
    records: tuple[tuple[Any, str], ...]


@dataclass(frozen=True)
class Scheduled:
    """Sent ahead of building, so that the trace of a build that dies is still recorded."""

    trace: Any
    args_info: Any
    program: str
    #: The values that a template really took, if they are not just the point's.
    knobs: "Point | None" = None


@dataclass(frozen=True)
class Checked:
    """Sent once a challenger's outputs have been compared, with the seconds that took."""

    seconds: float


@dataclass(frozen=True)
class Duplicate:
    """The result of a build whose program or trace has been tried already."""

    digest: str


@dataclass(frozen=True)
class Race:
    """Time entrants alternately. Each is the library of one kernel, or a sequence of calls."""

    subject: Subject
    entrants: tuple[str | KernelCalls, ...]
    timing: Timing
    #: Whether the first is a new candidate, whose outputs must be checked.
    is_challenge: bool
    #: Where to get a device, if not on this machine.
    tracker: Tracker | None = None

    @property
    def drops_losers(self) -> bool:
        return self.is_challenge and self.timing.drops_losers


@dataclass(frozen=True)
class PrepareModel:
    """Build a model without the kernels that are tuned, so that races in it can start at once."""

    #: The file that ``saved_model`` wrote.
    model: str
    tuned: frozenset[str]


@dataclass(frozen=True)
class RaceInModel:
    """Time each kernel's libraries alternately, inside runs of their model."""

    model: str
    #: By the kernel's name.
    libraries: dict[str, tuple[str, ...]]
    #: Samples for each library. The race stops early at the deadline, on the monotonic clock.
    samples: int
    deadline: float
    #: Whether to time whole runs too: one with each kernel's first library, one with each second...
    times_whole: bool = False
    #: The buffer size for measuring memory bandwidth. With 0, no peak rates are measured.
    working_set: int = 0
    #: Another graph of the same model, to time as a whole with the first libraries.
    other_graph: PrepareModel | None = None
    #: How long after the deadline a run that has started may still finish.
    grace_s: float = 0.0


@dataclass(frozen=True)
class InModel:
    """The result of a race in a model. Samples with the same index were taken one after another."""

    #: For each kernel and each of its libraries, samples of the seconds of one call.
    samples: dict[str, list[list[float]]]
    #: Likewise for each of the model's other functions.
    others: dict[str, list[float]]
    #: The calls of each kernel and other function in one run.
    calls: dict[str, int]
    #: Samples of whole runs: a list for each library index, then one for the other graph.
    whole: list[list[float]]
    #: The seconds to take one sample of every kernel, including the overhead of timing each call.
    turn_s: float
    rates: Rates | None


@dataclass(frozen=True)
class CountThreads:
    """Ask a device how many threads it runs kernels on."""

    tracker: Tracker


@dataclass(frozen=True)
class RunModel:
    """Run and time a compiled model on a device."""

    tracker: Tracker
    library: str
    #: Arrays by name, or None for random ones.
    inputs: dict[str, Any] | None
    repeat: int | None
    threads: int | None
    #: For one run of the model.
    timeout_s: float


@dataclass
class Outcome:
    """The result of one job."""

    #: What the job returned, or a Failure.
    value: Any = None
    #: The reports that the worker sent before its result.
    reports: list[Any] = field(default_factory=list)
    #: The job's duration, not counting any wait for a device.
    wall_s: float = 0.0

    @property
    def check_s(self) -> float:
        return sum(report.seconds for report in self.reports if isinstance(report, Checked))


def value_of(outcome: Outcome | None) -> Any:
    """Return what a job gave, or raise ``JobError`` with the reason that it gave nothing."""
    if outcome is None or isinstance(outcome.value, Failure):
        raise JobError(str(outcome.value) if outcome else "the time ran out")
    return outcome.value
