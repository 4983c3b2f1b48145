"""Times calls of a loaded model."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from tunebook._runtime.arguments import Array

TIMING_S, FEWEST_RUNS, MOST_RUNS = 1.0, 5, 10_000

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    outputs: dict[str, Array]
    samples_s: list[float]
    threads: int


def timed(call: Callable[[], T], repeat: int | None) -> Iterator[tuple[float, T]]:
    """Yield the seconds and the result of ``repeat`` calls, or else of calls for about a second."""
    end = time.perf_counter() + TIMING_S
    for done in range(repeat or MOST_RUNS):
        start = time.perf_counter()
        if repeat is None and start > end and done >= FEWEST_RUNS:
            return
        result = call()
        yield time.perf_counter() - start, result
