"""Works out everything that a report shows, as plain data."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook import _core
from tunebook._records.counting import Stats, stats_of
from tunebook._records.loading import Loaded, array_column
from tunebook._records.notes import ModelTimes, TrialNotes, read_model_times
from tunebook._records.old_tiles import read_old_record
from tunebook._report.annotations import Annotations, Label, date_of
from tunebook._report.schedules import readable

Array = NDArray[Any]
#: Each x, and the best time from there on. The last point only marks the end.
Curve = list[tuple[float, float]]

# A page lists this many kernels and targets, and a curve has this many steps.
MOST_KERNELS, MOST_TARGETS = 1500, 30
_STEPS, _SMALL_STEPS = 240, 24
#: A longer gap between two records is a pause, not tuning.
PAUSE_S = 300.0


@dataclass(frozen=True)
class KernelRow:
    name: str
    key: str
    weight: float | None
    trials: int
    failed: int
    curve: Curve
    #: The rest is missing if every trial failed.
    best_s: float | None = None
    #: The default's time over the best's, as the search saw them with the machine's drift removed.
    gain: float | None = None
    share: float | None = None
    flops: float | None = None
    origin: str | None = None
    donor: str | None = None
    decisions: str | None = None
    place: str | None = None
    schedule: str = ""


@dataclass(frozen=True)
class Section:
    """The records of one target. Times of different targets do not add up."""

    target: str
    records: int
    kernel_count: int
    kernels: list[KernelRow]
    by_trial: Curve
    by_time: Curve
    origins: dict[str, int]
    #: Whether some records were timed otherwise than the rest, as with cold weights or in a model.
    mixes_timings: bool


@dataclass(frozen=True)
class Summary:
    stats: Stats
    sections: list[Section]
    seconds: dict[str, float]
    models: list[ModelTimes]


def summarize(loaded: Loaded, annotations: Annotations) -> Summary:
    table = _Table(loaded.log, annotations)
    counts = np.bincount(table.target)
    shown = [at for at in np.argsort(-counts, kind="stable")[:MOST_TARGETS] if counts[at]]
    sections, room = list[Section](), MOST_KERNELS
    for target in reversed(shown):  # the room that small targets leave goes to the large ones
        sections.insert(0, table.section(int(target), room // (len(shown) - len(sections))))
        room -= len(sections[0].kernels)
    seconds = {phase: total for phase, total in annotations.seconds.items() if total}
    return Summary(stats_of(loaded), sections, seconds, read_model_times(loaded.sources))


def _best_so_far(kernel: Array, cost: Array) -> Array:
    """Return each row's lowest cost yet, where rows are sorted by kernel and then by trial."""
    levels, ranks = np.unique(cost, return_inverse=True)
    # Each kernel's ranks lie wholly below those of the one before, so one running minimum serves.
    offsets = kernel * len(levels)
    lowest: Array = levels[np.minimum.accumulate(ranks - offsets) + offsets]
    return lowest


def _total_so_far(kernel: Array, cost: Array, weights: Array) -> Array:
    """Return the weighted sum after each trial. A kernel yet to succeed counts its first time."""
    order = np.argsort(kernel, kind="stable")
    order = order[np.isfinite(cost[order])]
    if not len(order):
        return np.empty(0)
    owners = kernel[order]
    best = _best_so_far(owners, cost[order]) * weights[owners]
    is_last = np.append(owners[1:] != owners[:-1], True)
    gains = np.zeros(len(cost))
    gains[order[1:]] = np.where(is_last[:-1], 0, best[:-1] - best[1:])
    # Summed from the end, so that a huge first time cannot round the final ones away.
    totals: Array = best[is_last].sum() + np.append(np.cumsum(gains[:0:-1])[::-1], 0)
    return totals


def _thinned(x: Array, y: Array, steps: int) -> Curve:
    x, y = x[: len(y)][np.isfinite(y)], y[np.isfinite(y)]
    if len(y) < 2 or x[-1] <= x[0]:
        return []
    drops = np.flatnonzero(np.diff(y, prepend=np.inf))
    bins = (x[drops] * steps / x[-1]).astype(int)
    kept = [0, *drops[np.diff(bins, append=-1) != 0], len(y) - 1]
    return [(float(x[at]), float(y[at])) for at in dict.fromkeys(kept)]


class _Table:
    def __init__(self, log: _core.Log, annotations: Annotations) -> None:
        stored = functools.partial(array_column, log)
        self._log, self._annotations = log, annotations
        self._keys = [workload.key for workload in log.workloads()]
        self.target, self._workload = stored("target"), stored("workload")
        self._cost = np.where(stored("status"), np.inf, stored("mean_s"))
        self._date = stored("timestamp")
        self._is_default = np.zeros(len(log), bool)
        self._timing = np.zeros(len(log), int)
        timings = {TrialNotes().record_timing: 0}
        for row, noted in annotations.by_row.items():
            self._timing[row] = timings.setdefault(noted.record_timing, len(timings))
            self._date[row] = date_of(noted)
            self._is_default[row] = noted.origin == "default"

    def section(self, target: int, room: int) -> Section:
        rows = np.flatnonzero(self.target == target)
        workloads, kernel = np.unique(self._workload[rows], return_inverse=True)
        labels = [self._annotations.labels.get(self._keys[number]) for number in workloads]
        weights = np.array([label.weight if label else 1.0 for label in labels])
        cost, best = self._cost[rows], np.full(len(workloads), np.inf)
        np.minimum.at(best, kernel, cost)
        times = np.where(np.isfinite(best), best * weights, 0)
        total_s = float(times.sum())

        order = np.argsort(kernel, kind="stable")
        starts = np.searchsorted(kernel[order], np.arange(len(workloads) + 1))
        kernels = [
            self._kernel(rows[order[starts[at] : starts[at + 1]]], labels[at], total_s)
            for at in np.argsort(-times, kind="stable")[:room]
        ]
        trials = np.arange(1, len(rows) + 1)
        return Section(
            target=self._log.targets()[target].text,
            records=len(rows),
            kernel_count=len(workloads),
            kernels=kernels,
            by_trial=_thinned(trials, _total_so_far(kernel, cost, weights), _STEPS),
            by_time=self._by_time(self._date[rows], kernel, cost, weights),
            origins=self._origins(rows, kernel, cost, best),
            mixes_timings=len(np.unique(self._timing[rows[np.isfinite(cost)]])) > 1,
        )

    def _origins(self, rows: Array, kernel: Array, cost: Array, best: Array) -> dict[str, int]:
        """Count over all kernels, also those that the page has no room for."""
        lowest = np.flatnonzero(np.isfinite(cost) & (cost == best[kernel]))
        winners = rows[lowest[np.unique(kernel[lowest], return_index=True)[1]]]
        noted = (self._annotations.by_row.get(row) for row in winners.tolist())
        return dict(Counter(n.origin for n in noted if n and n.origin).most_common())

    @staticmethod
    def _by_time(dates: Array, kernel: Array, cost: Array, weights: Array) -> Curve:
        is_dated = np.isfinite(dates) & (dates > 0)
        if not is_dated.any():
            return []
        dates = np.where(is_dated, dates, dates[is_dated].min())  # undated ones were there before
        order = np.argsort(dates, kind="stable")
        gaps = np.diff(dates[order], prepend=dates[order[0]])
        elapsed = np.cumsum(np.where(gaps > PAUSE_S, 0, gaps))
        return _thinned(elapsed, _total_so_far(kernel[order], cost[order], weights), _STEPS)

    def _kernel(self, rows: Array, label: Label | None, total_s: float) -> KernelRow:
        cost, key = self._cost[rows], self._keys[self._workload[rows[0]]]
        curve = _thinned(np.arange(1, len(rows) + 1), np.minimum.accumulate(cost), _SMALL_STEPS)
        counts = len(rows), int(np.isinf(cost).sum())
        common = label.name if label else key, key, label.weight if label else None, *counts, curve
        if (best_s := float(cost.min())) == math.inf:
            return KernelRow(*common)
        row = int(rows[cost.argmin()])
        text, noted = self._log.text(row), self._annotations.by_row.get(row, TrialNotes())
        stored = self._log.row(row)
        defaults = (self._annotations.by_row[at] for at in rows[self._is_default[rows]].tolist())
        alike = (one.steady_s for one in defaults if one.trial_timing == noted.trial_timing)
        default_s, steady_s = min(filter(None, alike), default=None), noted.steady_s
        return KernelRow(
            *common,
            best_s=best_s,
            gain=default_s / steady_s if steady_s and default_s else None,
            share=best_s * (label.weight if label else 1) / total_s,
            flops=label.flops if label else _flops(stored.format, text),
            origin=noted.origin,
            donor=noted.source,
            decisions=_decisions(noted),
            place=f"{stored.file}:{stored.line}",
            schedule=readable(stored.format, text),
        )


def _decisions(noted: TrialNotes) -> str | None:
    if noted.point is None or noted.sketch is None:
        return None
    knobs = ", ".join(f"{knob} = {value}" for knob, value in noted.point.items())
    return f"{noted.sketch}: {knobs}".removesuffix(": ")


def _flops(format: str, record: bytes) -> float | None:
    """Count an Ansor or AutoTVM record's main operation, where its loops can be told."""
    old = None if format == "metaschedule" else read_old_record(record)
    flops = old and 2 * math.prod([old.shared, *old.rows, old.columns, *old.reductions])
    return float(flops) if flops and flops < 1e30 else None
