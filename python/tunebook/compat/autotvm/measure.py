"""The two halves of an AutoTVM record."""

from typing import NamedTuple

from tunebook.compat._values import MeasureErrorNo, Target
from tunebook.compat.autotvm._config import ConfigEntity, Task

__all__ = ["MeasureErrorNo", "MeasureInput", "MeasureResult"]


class MeasureInput(NamedTuple):
    """What was measured."""

    target: Target
    task: Task
    config: ConfigEntity


class MeasureResult(NamedTuple):
    """How it went. Times are in seconds."""

    costs: tuple[float, ...]
    error_no: int
    all_cost: float
    timestamp: float
