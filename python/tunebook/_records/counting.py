"""Counts what logs hold, in memory that grows with the workloads and not with the records."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tunebook import _core
from tunebook._records import notes
from tunebook._records.excerpts import load_on
from tunebook._records.loading import Loaded, Progress, WorkloadStats, load
from tunebook._records.sources import PathLike, find_sources
from tunebook._rows import BadLine

if TYPE_CHECKING:
    from concurrent.futures import Executor


@dataclass(frozen=True)
class Share:
    """The part of the records that has one format or one target."""

    records: int
    failed: int
    workloads: int


@dataclass(frozen=True)
class Stats:
    records: int  # failed ones too
    failed: int
    workloads: int
    bad_lines: int
    failures: dict[str, int]  # by reason, commonest first
    unrecorded: dict[str, int]  # tunebook's candidates that never became records, by reason
    by_format: dict[str, Share]
    by_target: dict[str, Share]
    by_workload: list[WorkloadStats]
    skipped: list[BadLine]  # the first thousand of the bad lines
    ignored: list[str]  # files in folders that are not logs


def _shares(entries: Iterable[tuple[str, WorkloadStats]]) -> dict[str, Share]:
    groups: dict[str, list[WorkloadStats]] = {}
    for name, entry in entries:
        groups.setdefault(name, []).append(entry)
    return {name: _share(group) for name, group in groups.items()}


def _share(entries: list[WorkloadStats]) -> Share:
    workloads = len({(entry.format, entry.workload) for entry in entries})
    return Share(sum(e.records for e in entries), sum(e.failed for e in entries), workloads)


def by_workload(loaded: Loaded) -> list[WorkloadStats]:
    found: dict[tuple[str, str, str], WorkloadStats] = {}
    for entry in loaded.tallies():
        place = entry.workload, entry.target, entry.format
        if twin := found.get(place):  # another module or file with the same key
            records, failed = entry.records + twin.records, entry.failed + twin.failed
            best_s = min(filter(None, (entry.best_s, twin.best_s)), default=None)
            entry = replace(entry, records=records, failed=failed, best_s=best_s)
        found[place] = entry
    return list(found.values())


def _failures(loaded: Loaded) -> tuple[Counter[str], Counter[str]]:
    """Count failed records by reason, and likewise the candidates that only the notes know."""
    failures = Counter(dict(zip(_core.STATUSES[1:], loaded.statuses()[1:], strict=True)))
    unrecorded: Counter[str] = Counter()
    for source in loaded.sources:
        noted = list(notes.read([source]))
        unrecorded.update(note.failure() or "unstated" for note in noted if not note.recorded)
        if any(note.recorded and b'"reason"' in note.line for note in noted):
            log = load([source]).log
            for row, kind in notes.failures(log, noted).items():
                failures[_core.STATUSES[log.row(row).status]] -= 1
                failures[kind] += 1
    return +failures, unrecorded


def stats(
    *paths: PathLike,
    strict: bool = False,
    progress: Progress | None = None,
    executor: "Executor | None" = None,
) -> Stats:
    """Count records by format, target and workload, and failures by reason."""
    return stats_of(load_on(executor, find_sources(paths), top=0, strict=strict, progress=progress))


def stats_of(loaded: Loaded) -> Stats:
    entries = by_workload(loaded)
    total, (failures, unrecorded) = _share(entries), _failures(loaded)
    bad_lines, skipped = loaded.bad_lines()
    return Stats(
        records=total.records,
        failed=total.failed,
        workloads=total.workloads,
        bad_lines=bad_lines,
        failures=dict(failures.most_common()),
        unrecorded=dict(unrecorded.most_common()),
        by_format=_shares((entry.format, entry) for entry in entries),
        by_target=_shares((entry.target, entry) for entry in entries),
        by_workload=entries,
        skipped=skipped,
        ignored=loaded.ignored,
    )
