"""Tuning runs whose candidates misbehave in chosen ways."""

import json
import time
from dataclasses import replace

from faulty_sketch import Faulty
from tvm_support import HOST, QUICK, notes

from tunebook._measure.fleet import Fleet
from tunebook._measure.forkserver import Forkserver
from tunebook._measure.measurer import Measurer
from tunebook._tuning.run import run_tuning
from tunebook._tuning.settings import Settings


class Sabotaging(Measurer):
    """Builds each candidate with the next of ``faults``, and soundly once those are used up.

    Only one that hangs is given a short time, which a sound one might miss on a busy machine.
    """

    def __init__(self, *arguments, faults=Faulty.FAULTS, **options):
        super().__init__(*arguments, **options)
        self._faults, self._given, self._hanging = list(faults), {}, None

    def build(self, job, deadline):
        fault, usual = None, self.timing
        if self._faults and job.sketch:
            fault = self._given[json.dumps([job.sketch.name, job.point])] = self._faults.pop(0)
            job = replace(job, sketch=Faulty(), point={"fault": fault})
        if fault == "hangs running":
            self._hanging = job.library
        if fault == "hangs building":
            self.timing = replace(usual, build_timeout_s=1)
        building, self.timing = super().build(job, deadline), usual
        return building

    def race(self, job, deadline):
        if self._hanging in job.entrants:
            job = replace(job, timing=replace(job.timing, run_timeout_s=1))
        return super().race(job, deadline)

    def reasons(self, notes):
        """Return the reason that the notes give for each fault's candidate."""
        faults = (self._given.get(json.dumps([note["sketch"], note["point"]])) for note in notes)
        return {fault: note.get("reason") for fault, note in zip(faults, notes, strict=True)}


def tune_with_faults(faults, db, tracker=None):
    """Return the result of a run with one trial for each fault, and each fault's reason."""
    with Forkserver() as server:
        fleet = tracker and Fleet(server, tracker)
        measurer = Sabotaging(server, QUICK, HOST, fleet, faults=faults)
        settings = Settings(db, trials=len(faults), tuner="random")
        result = run_tuning(["matmul:32x32x32"], settings, measurer, time.monotonic())
    return result, measurer.reasons(notes(db))
