"""The two halves of an Ansor record. One from a log parses its line when first asked."""

import functools
from collections.abc import Iterable
from typing import NamedTuple, NoReturn, Self, SupportsFloat

from tunebook.compat._table import Line
from tunebook.compat._values import MeasureErrorNo, needs_removed_compiler
from tunebook.compat.auto_scheduler._task import SearchTask, State, decode_task

__all__ = ["MeasureErrorNo", "MeasureInput", "MeasureResult", "recover_measure_input"]


class _Cost(float):
    """A time in seconds. TVM's were IR nodes, so scripts ask for their ``value``."""

    @property
    def value(self) -> float:
        return float(self)


class _Half:
    _line: Line | None = None

    @classmethod
    def _of(cls, line: Line) -> Self:
        half = cls.__new__(cls)
        half._line = line
        return half


class MeasureInput(_Half):
    """What was measured."""

    def __init__(self, task: SearchTask, state: State) -> None:
        self._task, self._state = task, state

    @functools.cached_property
    def _task(self) -> SearchTask:
        assert self._line
        return decode_task(self._line)

    @functools.cached_property
    def _state(self) -> State:
        assert self._line
        return State(self._line)

    @property
    def task(self) -> SearchTask:
        return self._task

    @property
    def state(self) -> State:
        return self._state

    def __repr__(self) -> str:
        return f"MeasureInput({self.task.workload_key}, {self.task.target})"


class _Outcome(NamedTuple):
    costs: tuple[_Cost, ...]
    error_no: int
    error_msg: str
    all_cost: float
    timestamp: float


class MeasureResult(_Half):
    """How it went. Times are in seconds. A log does not keep ``error_msg``."""

    def __init__(
        self,
        costs: Iterable[SupportsFloat],
        error_no: int,
        error_msg: str | None,
        all_cost: float,
        timestamp: float,
    ) -> None:
        times = tuple(map(_Cost, costs))
        self._outcome = _Outcome(times, int(error_no), error_msg or "", all_cost, timestamp)

    @functools.cached_property
    def _outcome(self) -> _Outcome:
        assert self._line
        fields = self._line.fields()
        costs, error_no, all_cost, timestamp = fields.get("r", fields.get("result", ((), 0, 0, 0)))
        times = tuple(map(_Cost, costs or ()))
        return _Outcome(times, error_no, "", float(all_cost or 0), float(timestamp))

    @property
    def costs(self) -> list[_Cost]:
        return list(self._outcome.costs)

    @property
    def error_no(self) -> int:
        return self._outcome.error_no

    @property
    def error_msg(self) -> str:
        return self._outcome.error_msg

    @property
    def all_cost(self) -> float:
        return self._outcome.all_cost

    @property
    def timestamp(self) -> float:
        return self._outcome.timestamp

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._outcome._asdict().items())
        return f"MeasureResult({fields})"


def recover_measure_input(inp: MeasureInput, rebuild_state: bool = False) -> NoReturn:
    """Raise an error that names the way forward: today's TVM cannot rebuild an Ansor task."""
    raise needs_removed_compiler("recover_measure_input")
