"""What a user chooses about a tuning run."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunebook import search
from tunebook._errors import TunebookError
from tunebook._measure.jobs import Timing

DEFAULT_TIME_S = 120.0
TUNERS = tuple(search._TUNERS)


@dataclass(frozen=True)
class Settings:
    """The arguments of ``tunebook.tune``."""

    db: str | os.PathLike[str]
    time_s: float | None
    trials: int | None
    tuner: str
    target: Any
    shapes: Mapping[str, Sequence[int]] | None
    rewrite: bool
    only: Iterable[str]
    skip: Iterable[str]
    seed: int
    threads: int | None
    pvalue: float
    timing: Timing

    def __post_init__(self) -> None:
        if self.tuner not in TUNERS:
            raise TunebookError(f"there is no tuner {self.tuner!r}; choose {', '.join(TUNERS)}")
        for name in ("time_s", "trials"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise TunebookError(f"{name} must be positive, not {getattr(self, name)}")
        if not 0 < self.pvalue <= 1:
            raise TunebookError(f"pvalue must be above 0 and at most 1, not {self.pvalue}")

    @property
    def limit_s(self) -> float:
        if self.time_s is None:
            return DEFAULT_TIME_S if self.trials is None else math.inf
        return self.time_s

    @property
    def descends(self) -> bool:
        """Whether the tuner starts from good guesses, or looks at the space with no bias."""
        return self.tuner in ("auto", "droplet")
