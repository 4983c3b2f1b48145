"""Many races at once, on made-up devices that differ in speed more than the candidates do."""

import functools
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
from tvm_support import notes, records, tune_with

from tunebook._measure.jobs import Outcome
from tunebook._measure.measurer import Measurer

pytestmark = pytest.mark.usefixtures("shared_forkserver")


class Devices:
    size, slots, warnings = 4, 5, ()

    def __init__(self):
        self.tracker, self.pool = SimpleNamespace(key="made-up"), SimpleNamespace()
        self._threads, self._rng = ThreadPoolExecutor(self.size), random.Random(0)
        self._seen = {}

    def _true_s(self, library):
        """Each is a little faster than the one before, so the best changes under most races."""
        return 0.97 ** self._seen.setdefault(Path(library).read_bytes(), len(self._seen))

    def submit(self, job, _):
        slowness = self._rng.choice([1, 2, 3])

        def race():
            time.sleep(0.15 * slowness * job.is_challenge)
            noise = [1 + n / 1e4 for n in range(job.timing.repeat)]
            return Outcome(
                [[slowness * self._true_s(path) * n for n in noise] for path in job.entrants]
            )

        return self._threads.submit(race)


def test_the_truly_fastest_wins_whichever_device_timed_it(tmp_path):
    measurer = functools.partial(Measurer, fleet=Devices())
    result = tune_with(measurer, "matmul:32x32x32", tmp_path, trials=14)

    steady = [note["steady_s"] for note in notes(tmp_path)]
    stored = [fmean(times) for _, times, _, _ in records(tmp_path)]
    assert result.trials == len(steady) == 14
    # With each device's speed taken out, the times are the true ones on one scale.
    steps = sorted(round(math.log(seconds / max(steady), 0.97), 2) for seconds in steady)
    assert steps == pytest.approx([round(step) for step in steps], abs=0.01)
    assert steady[stored.index(min(stored))] == pytest.approx(min(steady))
