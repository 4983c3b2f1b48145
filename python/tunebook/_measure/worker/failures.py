"""Turns what a job raised into a result with a reason."""

from tunebook._measure.jobs import (
    LOST,
    Failure,
)
from tunebook._measure.worker import devices
from tunebook._tvm.messages import reason


def failure_of(error: Exception, usual_kind: str) -> Failure:
    text = reason(error)
    if isinstance(error, MemoryError) or "bad_alloc" in text or "out of memory" in text:
        return Failure("out of memory", text)
    kinds: dict[type, str] = {devices.DeviceLostError: LOST, TimeoutError: "run timeout"}
    return Failure(kinds.get(type(error), usual_kind), text)
