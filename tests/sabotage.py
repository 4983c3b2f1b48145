"""Tuning runs whose candidates misbehave in chosen ways."""

import json
import time
from dataclasses import replace

from faulty_sketch import Faulty
from tvm_support import HOST, notes

from tunebook._measure.fleet import Fleet
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.measurer import Measurer
from tunebook._tuning.run import Run
from tunebook._tuning.settings import Settings


class Sabotaging(Measurer):
    """Builds each candidate with the next of ``faults``, and soundly once those are used up."""

    def __init__(self, *arguments, faults=Faulty.FAULTS, **options):
        super().__init__(*arguments, **options)
        self._faults, self._given = list(faults), {}

    def build(self, job, deadline):
        if self._faults and job.sketch:
            fault = self._given[json.dumps([job.sketch.name, job.point])] = self._faults.pop(0)
            job = replace(job, sketch=Faulty(), point={"fault": fault})
        return super().build(job, deadline)

    def reasons(self, notes):
        """Return the reason that the notes give for each fault's candidate."""
        faults = (self._given.get(json.dumps([note["sketch"], note["point"]])) for note in notes)
        return {fault: note.get("reason") for fault, note in zip(faults, notes, strict=True)}


def tune_with_faults(faults, db, timing, tracker=None):
    """Return the result of a run with one trial for each fault, and each fault's reason."""
    with Forkserver() as server:
        fleet = tracker and Fleet(server, tracker)
        measurer = Sabotaging(server, timing, HOST, fleet, faults=faults)
        settings = Settings(db, trials=len(faults), tuner="random")
        result = Run(["matmul:32x32x32"], settings, measurer, time.monotonic()).tune()
    return result, measurer.reasons(notes(db))
