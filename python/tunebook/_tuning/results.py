"""What a tuning run reports, while it goes and when it ends."""

from dataclasses import dataclass, field
from typing import Any

from tunebook._records.notes import ModelTimes
from tunebook._runtime.signature import Precision

#: The note of a kernel that has had no trial.
NOT_REACHED = "not reached"


@dataclass(frozen=True)
class KernelResult:
    """One kernel's results so far."""

    name: str
    #: Calls in one run of the model.
    weight: int
    flops: int
    #: Candidates that tunebook has tried for it in this database, and how many of them failed.
    trials: int
    failed: int
    #: Seconds for one call with the best schedule and with the default, or None if not measured.
    best_s: float | None
    default_s: float | None
    #: Why it has no time, if it has none.
    note: str = ""
    #: With the tuner ``round``: the rank model's rank for the best, and each group's best time.
    rank: int | None = None
    groups: dict[str, float] = field(default_factory=dict)
    #: The roofline time of a call in its model, from this machine's arithmetic and memory speeds.
    limit_s: float | None = None
    #: The best schedule's knobs, by name. Another tool's record has none.
    knobs: dict[str, Any] | None = None


@dataclass(frozen=True)
class TuneResult:
    """A tuning run's results so far."""

    kernels: tuple[KernelResult, ...]
    #: The trials of this run alone.
    new_trials: int
    wall_s: float
    threads: int
    #: The commonest reasons for this run's failures, with their counts.
    failures: tuple[tuple[str, int], ...] = ()
    warnings: tuple[str, ...] = ()
    #: The part of ``wall_s`` in which the tuners and the scheduler chose candidates.
    search_s: float = 0.0
    #: The remote devices that time the candidates; 0 if this machine does.
    devices: int = 0
    #: Each model's tuned and default times, if it could be run here.
    models: tuple[ModelTimes, ...] = ()
    #: Why the search ended before its budget did, if it did.
    stopped_early: str = ""
    #: With ``max_error``, the plan's error and formats.
    precision: Precision | None = None

    @property
    def trials(self) -> int:
        return sum(kernel.trials for kernel in self.kernels)

    @property
    def failed(self) -> int:
        return sum(kernel.failed for kernel in self.kernels)
