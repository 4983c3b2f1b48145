"""The parts of an Ansor record's input. They cannot change, so its line stays true to them."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunebook.compat._table import Line
from tunebook.compat._values import Target, frozen


class HardwareParams(NamedTuple):
    num_cores: int
    vector_unit_bytes: int
    cache_line_bytes: int
    max_shared_memory_per_block: int
    max_local_memory_per_block: int
    max_threads_per_block: int
    max_vthread_extent: int
    warp_size: int


@dataclass(frozen=True)
class SearchTask:
    workload_key: str
    target: Target
    hardware_params: HardwareParams | None = None
    target_host: Target | None = None
    layout_rewrite_option: int = 0
    task_input_names: tuple[str, ...] = ()
    compute_dag: None = None  # a log does not hold the computation


def decode_task(line: Line) -> SearchTask:
    key, target, *rest = line.fields()["i"][0]
    absent: list[Any] = [None, "", 0, ()]  # each version of the format added to the task
    hardware, host, layout_rewrite, names, *_ = rest + absent[len(rest) :]
    try:
        return SearchTask(
            key,
            Target(target or ""),
            HardwareParams(*hardware) if hardware else None,
            Target(host) if host else None,
            layout_rewrite,
            tuple(names),
        )
    except TypeError:
        raise line.error("expected a task with 8 hardware numbers and a list of names") from None


def encode_task(task: SearchTask) -> tuple[list[Any], str]:
    """Return the task's JSON, and the version of the format that it is in."""
    head = [task.workload_key, str(task.target)]
    if task.hardware_params is None:
        return head, "v0.2"
    host = str(task.target_host or "")
    rest = [task.hardware_params, host, task.layout_rewrite_option, task.task_input_names]
    return [*head, *rest], "v0.6"


class State:
    """A schedule. Each step is a tuple as the log has it, such as ``("CI", 2)``."""

    def __init__(self, line: Line) -> None:
        self._line = line

    @functools.cached_property
    def _steps(self) -> tuple[tuple[Any, ...], ...]:
        match self._line.fields()["i"][1]:
            case [_, list(steps)]:
                return tuple(map(frozen, steps))
        raise self._line.error("expected a state: a list of stages and a list of steps")

    @property
    def transform_steps(self) -> tuple[tuple[Any, ...], ...]:
        return self._steps

    def __eq__(self, other: object) -> bool:
        return isinstance(other, State) and self._steps == other._steps

    def __hash__(self) -> int:
        return hash(self._steps)

    def __repr__(self) -> str:
        return f"State({self._steps})"
