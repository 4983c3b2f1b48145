"""Works out everything that a report shows, as plain data."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tunebook import _core
from tunebook._records import files
from tunebook._records.counting import Stats, stats_of
from tunebook._records.loading import Loaded, array_column
from tunebook._records.notes import ModelTimes, TrialNotes, read_model_times
from tunebook._records.old_tiles import read_old_record
from tunebook._report.annotations import Annotations, Label, date_of
from tunebook._report.curves import Array, Curve, thinned, total_so_far
from tunebook._report.runs import Comparison, Run, compare
from tunebook._report.schedules import readable
from tunebook._units import knobs_text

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
    comparisons: list[Comparison]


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
        self._file = stored("file")
        #: How long each record's run had lasted, and a number for its tuner and space.
        self._elapsed = np.full(len(log), np.nan)
        self._method = np.zeros(len(log), int)
        methods: dict[tuple[str | None, str | None], int] = {(None, None): 0}
        for row, noted in annotations.by_row.items():
            self._method[row] = methods.setdefault((noted.tuner, noted.space), len(methods))
            self._elapsed[row] = np.nan if noted.elapsed_s is None else noted.elapsed_s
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
            by_trial=thinned(trials, total_so_far(kernel, cost, weights), _STEPS),
            by_time=self._by_time(self._date[rows], kernel, cost, weights),
            origins=self._origins(rows, kernel, cost, best),
            mixes_timings=len(np.unique(self._timing[rows[np.isfinite(cost)]])) > 1,
            comparisons=compare(self._runs(rows, kernel, weights)),
        )

    def _runs(self, rows: Array, kernel: Array, weights: Array) -> list[Run]:
        numbers = self._file[rows] * (self._method.max() + 1) + self._method[rows]
        order = np.argsort(numbers, kind="stable")
        parts = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
        return [self._run(rows[at], kernel[at], weights) for at in parts] if len(parts) > 1 else []

    def _run(self, rows: Array, kernel: Array, weights: Array) -> Run:
        noted, cost = self._annotations.by_row.get(rows[0], TrialNotes()), self._cost[rows]
        totals, elapsed = total_so_far(kernel, cost, weights), self._elapsed[rows]
        if np.isnan(elapsed).any():
            by_time = self._by_time(self._date[rows], kernel, cost, weights)
        else:  # the clock starts again whenever a run is resumed
            steps = np.diff(elapsed, prepend=0)
            by_time = thinned(np.cumsum(np.where(steps < 0, elapsed, steps)), totals, _STEPS)
        path = Path(self._log.row(int(rows[0])).file)
        keys = [self._keys[number] for number in np.unique(self._workload[rows])]
        labels = self._annotations.labels
        return Run(
            str(path.parent if path.name == files.RECORD_FILE else path),
            noted.tuner,
            noted.space,
            noted.seed,
            tuple((key, labels[key].name if key in labels else key) for key in keys),
            len(rows),
            thinned(np.arange(1, len(rows) + 1), totals, _STEPS),
            by_time,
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
        return thinned(elapsed, total_so_far(kernel[order], cost[order], weights), _STEPS)

    def _kernel(self, rows: Array, label: Label | None, total_s: float) -> KernelRow:
        cost, key = self._cost[rows], self._keys[self._workload[rows[0]]]
        curve = thinned(np.arange(1, len(rows) + 1), np.minimum.accumulate(cost), _SMALL_STEPS)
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
    if noted.knob_values is None or noted.sketch is None:
        return None
    return f"{noted.sketch}: {knobs_text(noted.knob_values)}".removesuffix(": ")


def _flops(format: str, record: bytes) -> float | None:
    """Count an Ansor or AutoTVM record's main operation, where its loops can be told."""
    old = None if format == "metaschedule" else read_old_record(record)
    flops = old and 2 * math.prod([old.shared, *old.rows, old.columns, *old.reductions])
    return float(flops) if flops and flops < 1e30 else None
