"""What a user chooses about a tuning run."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from tunebook import search
from tunebook._errors import TunebookError
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.jobs import Timing
from tunebook._measure.tracker import Tracker
from tunebook.search._ranking import RoundOptions
from tunebook.search._space import Knobs

if TYPE_CHECKING:
    from tunebook._measure.measurer import Measurer

DEFAULT_TIME_S = 120.0
TUNERS = tuple(search._TUNERS)

_TRIALS_A_SECOND = 8
# Seconds reserved for storing new times and for exiting.
_CLOSING_S = 0.4
# Tuner options that the run sets itself, so ``tuner_options`` may not.
_OF_THE_RUN = ("trials", "seed", "allowed", "start", "time_s", "early_stopping", "callbacks")


@dataclass(frozen=True)
class Settings:
    """The arguments of ``tunebook.tune``."""

    db: str | os.PathLike[str]
    sources: Sequence[str | os.PathLike[str]] = ()
    time_s: float | None = None
    trials: int | None = None
    tuner: str | type[search.Tuner] = "auto"
    tuner_options: Mapping[str, Any] = field(default_factory=dict)
    rank_model: search.RankModel | None = None
    early_stopping: int | None = None
    scheduler: search.Scheduler = field(default_factory=search.Scheduler)
    target: Any = None
    shapes: Mapping[str, Sequence[int]] | None = None
    dims: Mapping[str, int | tuple[int, int]] | None = None
    sizes: Mapping[str, Sequence[int]] | None = None
    rewrite: bool = True
    only: Iterable[str] = ()
    skip: Iterable[str] = ()
    seed: int = 0
    threads: int | None = None
    pvalue: float = 0.05
    timing: Timing = field(default_factory=Timing)
    tracker: Tracker | None = None
    executor: Executor | None = None
    #: The user's templates. With any, no other sketch is searched.
    space: Sequence[Callable[..., Any]] = ()

    def __post_init__(self) -> None:
        is_own = isinstance(self.tuner, type) and issubclass(self.tuner, search.Tuner)
        if not is_own and self.tuner not in TUNERS:
            known = f"{', '.join(TUNERS)}, or in Python a subclass of tunebook.search.Tuner"
            raise TunebookError(f"there is no tuner {self.tuner!r}; choose {known}")
        if wrong := [template for template in self.space if not callable(template)]:
            raise TunebookError(f"a space is a function or a list of them, not {wrong[0]!r}")
        for name in ("time_s", "trials", "early_stopping"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise TunebookError(f"{name} must be positive, not {getattr(self, name)}")
        if not 0 < self.pvalue <= 1:
            raise TunebookError(f"pvalue must be above 0 and at most 1, not {self.pvalue}")
        if (self.tuner == "round") != (self.rank_model is not None):
            raise TunebookError(
                "the tuner round and a rank model go together; `tunebook train` makes a model"
            )
        own = [f.name for f in fields(RoundOptions)] if self.rank_model else None
        for name in self.tuner_options:
            if name in _OF_THE_RUN or (own and name not in own):
                known = f"; it has {', '.join(own)}" if own else ""
                raise TunebookError(f"on kernels, {self.tuner_name} has no option {name!r}{known}")
        try:
            if own:
                RoundOptions(**self.tuner_options)
            elif is_own:  # a user's tuner may reject an empty space, so do not create one
                search._class_of(self.tuner, self.tuner_options)
            else:
                search.create(self.tuner, {}, **self.tuner_options)
        except (ValueError, TypeError) as error:
            raise TunebookError(f"cannot set up {self.tuner_name}: {error}") from error

    @property
    def limit_s(self) -> float:
        if self.time_s is None:
            return DEFAULT_TIME_S if self.trials is None else math.inf
        return self.time_s

    @property
    def is_guided(self) -> bool:
        """Whether the tuner starts from good guesses. Random and grid search stay unbiased."""
        return self.tuner not in ("random", "grid")

    @property
    def tuner_name(self) -> str:
        return self.tuner if isinstance(self.tuner, str) else self.tuner.__name__

    @property
    def method(self) -> str:
        """The tuner for one sketch. With ``round``, auto tunes what the rank model cannot rank."""
        return "auto" if self.tuner == "round" else self.tuner_name

    def create_tuner(self, knobs: Knobs, seed: int, **options: Any) -> search.Tuner:
        tuner = "auto" if self.tuner == "round" else self.tuner
        if tuner in ("auto", "droplet"):
            options["pvalue"] = self.pvalue
        if tuner == self.tuner:
            options |= self.tuner_options
        return search.create(tuner, knobs, seed=seed, **options)

    def deadline(self, started: float) -> float:
        """Return when measuring must end, on the monotonic clock."""
        return started + self.limit_s - min(_CLOSING_S, self.limit_s / 20)

    def measurer(self, server: Forkserver, deadline: float = math.inf) -> "Measurer":
        from tunebook._measure.measurer import open_measurer  # it imports TVM

        where = self.target, self.threads, self.tracker, self.executor
        return open_measurer(server, self.timing, *where, deadline)

    def horizon(self, kernels: int, devices: int) -> int:
        """Estimate how many trials one kernel's main sketch will get."""
        trials = min(self.trials or math.inf, max(_TRIALS_A_SECOND, devices) * self.limit_s)
        # Most of a model's time is in about a third of its kernels.
        return max(16, math.ceil(trials / math.ceil(kernels / 3)))
