"""Many races at once, on made-up devices that differ in speed more than the candidates do."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
from tvm_support import notes, records

import tunebook
from tunebook._measure import measurer
from tunebook._measure.jobs import Outcome
from tunebook._measure.tracker import Tracker


class Devices:
    size, slots, retries = 4, 5, 0

    def __init__(self, _, tracker):
        self.tracker, self.pool = tracker, SimpleNamespace()
        self._threads, self._rng = ThreadPoolExecutor(self.size), random.Random(0)
        self._seen = {}

    def threads(self, _):
        return 2

    def _true_s(self, library):
        """Each is a little faster than the one before, so the best changes under most races."""
        return 0.97 ** self._seen.setdefault(Path(library).read_bytes(), len(self._seen))

    def submit(self, job, _):
        slowness = self._rng.choice([1, 2, 3])

        def race():
            time.sleep(0.15 * slowness * job.is_challenge)
            noise = [1 + n / 1e4 for n in range(job.timing.repeat)]
            return Outcome(
                [[slowness * self._true_s(path) * n for n in noise] for path in job.libraries]
            )

        return self._threads.submit(race)


def test_the_truly_fastest_wins_whichever_device_timed_it(tmp_path, monkeypatch):
    monkeypatch.setattr(measurer, "Fleet", Devices)
    monkeypatch.setattr(Tracker, "require_listening", lambda _: None)
    where = {"rpc": "127.0.0.1:1", "key": "made-up", "threads": 2}
    result = tunebook.tune("matmul:32x32x32", db=tmp_path, trials=14, **where)

    steady = [note["steady_s"] for note in notes(tmp_path)]
    stored = [fmean(times) for _, times, _, _ in records(tmp_path)]
    assert result.trials == len(steady) == 14
    # With each device's speed taken out, the times are the true ones on one scale.
    steps = sorted(round(math.log(seconds / max(steady), 0.97), 2) for seconds in steady)
    assert steps == pytest.approx([round(step) for step in steps], abs=0.01)
    assert steady[stored.index(min(stored))] == pytest.approx(min(steady))
