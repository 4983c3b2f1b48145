"""Memory, file descriptors and temporary files over one long run of real trials.

    python benches/soak.py [--trials 3000]

Each row has the highest values seen in its part of the run, sampled after every batch.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import psutil
from common import fresh, row

import tunebook

KERNELS = ["matmul:96x128x64", "matmul:48x160x96", "conv2d:1x16x14x32x3x1", "softmax:96x128"]
PARTS = 6


def usage(scratch):
    tuner, workers_mb, descriptors = psutil.Process(), 0, 0
    for worker in tuner.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            workers_mb += worker.memory_full_info().pss / 1e6
            descriptors += worker.num_fds()
    files = [path.stat().st_size for path in scratch.rglob("*") if path.is_file()]
    memory = tuner.memory_info().rss / 1e6, workers_mb
    return *memory, tuner.num_fds() + descriptors, len(files), sum(files) / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3000)
    trials = parser.parse_args().trials
    row("Trials", "Tuner, MB", "Workers, MB", "Descriptors", "Temporary files", "Their MB")
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir, samples, ends = (
            scratch,
            [],
            [trials * n // PARTS for n in range(1, PARTS + 1)],
        )

        def watch(result):
            samples.append(usage(Path(scratch)))
            if ends and result.new_trials >= ends[0]:
                peaks = [max(column) for column in zip(*samples, strict=True)]
                row(
                    f"to {ends.pop(0):,}",
                    *(f"{peak:.0f}" for peak in peaks[:-1]),
                    f"{peaks[-1]:.1f}",
                )
                samples.clear()

        result = tunebook.tune(KERNELS, db=fresh("soak"), trials=trials, progress=watch)
        left = [path.name for path in Path(scratch).rglob("*") if path.suffix != ".lock"]
        print(f"{result.trials} trials, {result.failed} failed, in {result.wall_s:.0f} s.", end=" ")
        print(f"Left behind: {len(left)} files, {len(psutil.Process().children())} processes.")
