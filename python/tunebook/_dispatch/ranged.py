"""Schedules a kernel with dynamic sizes from a record that was tuned at one size in its range."""

from collections.abc import Iterable
from dataclasses import replace

import tvm
from tvm.target import Target

from tunebook._dispatch.lookup import Answer, Dispatch
from tunebook._schedules.backends import own_sketches
from tunebook._schedules.decode import Decoder
from tunebook._tvm import meta_schedule


def answer_for_range(
    dispatch: Dispatch, mod: tvm.IRModule, samples: Iterable[tvm.IRModule], target: Target
) -> Answer | str:
    """``samples`` are the kernel at fixed sizes. Return a schedule, or else why there is none."""
    answers = [dispatch.answer(sample, target) for sample in samples]
    found = sorted((a for a in answers if not isinstance(a, str)), key=lambda a: a.trial is None)
    for answer in found:
        decoded = Decoder(answer.workload, target).decode(
            meta_schedule.trace_json(answer.schedule.trace)
        )
        for sketch in own_sketches(mod, target) if decoded else ():
            if decoded and (point := sketch.carry(*decoded)):
                note = answer.note or "tuned at one size of its range"
                return replace(
                    answer, workload=mod, schedule=sketch.apply(mod, target, point), note=note
                )
    if found:
        return "its records are of sketches that serve only fixed sizes"
    return next((a for a in answers if isinstance(a, str)), "its sizes depend on the data")
