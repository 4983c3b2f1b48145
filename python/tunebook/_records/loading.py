"""Reads logs and databases into one table of records."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tunebook import _core, _scratch
from tunebook._errors import NotALogError, TunebookError
from tunebook._records import files
from tunebook._records.sources import Source
from tunebook._rows import Damage

if TYPE_CHECKING:
    from numpy.typing import NDArray

Progress = Callable[[int, int | None], object]
"""Called now and then with the bytes read so far and the total, where that is known."""

_REREADS = 5


@dataclass(frozen=True)
class WorkloadStats:
    """The records of one workload on one target."""

    workload: str
    target: str
    format: str
    records: int
    failed: int
    best_s: float | None


class Counts(NamedTuple):
    """Of everything that was read, kept or not."""

    statuses: list[int]
    tallies: list[WorkloadStats]
    damage: Damage


class Loaded(NamedTuple):
    """A table of records, and the logs that it was read from."""

    log: _core.Log
    sources: list[Source]
    ignored: list[str]  # files in folders that are not logs
    counts: Counts | None = None  # if the log holds only excerpts, and so has not counted all

    def statuses(self) -> list[int]:
        return self.counts.statuses if self.counts else self.log.statuses()

    def tallies(self) -> list[WorkloadStats]:
        if self.counts:
            return self.counts.tallies
        workloads, targets = self.log.workloads(), [target.text for target in self.log.targets()]
        return [
            WorkloadStats(
                workload=workloads[tally.workload].key,
                target=targets[tally.target],
                format=workloads[tally.workload].format,
                records=tally.records,
                failed=tally.failed,
                best_s=tally.best_s,
            )
            for tally in self.log.tallies()
        ]

    def bad_lines(self) -> Damage:
        return self.counts.damage if self.counts else self.log.bad_lines()


class ReplacedError(TunebookError):
    """A database was rewritten while it was read, so its two files may have been out of step."""


def byte_counter(sources: Sequence[Source], progress: Progress) -> Callable[[int], None]:
    paths = [path for source in sources for path in (source.workloads, source.path) if path]
    total = sum(p.stat().st_size for p in paths) if all(p.is_file() for p in paths) else None
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress(done, total)

    return advance


def load(
    sources: Sequence[Source],
    *,
    top: int | None = None,
    strict: bool = False,
    progress: Progress | None = None,
) -> Loaded:
    """Read ``sources``, keeping every record or the ``top`` of each workload and target."""
    can_read_again = all(source.path.is_file() for source in sources)
    for _ in range(_REREADS if can_read_again else 0):
        with contextlib.suppress(ReplacedError):
            return fill(_core.Log(top=top, strict=strict), sources, strict, progress)
    return fill(_core.Log(top=top, strict=strict), sources, strict, progress)


def fill(
    log: _core.Log, sources: Sequence[Source], strict: bool, progress: Progress | None
) -> Loaded:
    """Read ``sources`` into a table that is new."""
    advance = byte_counter(sources, progress) if progress else None
    read = each_log(sources, strict, lambda source: read_source(log, source, Path(), advance))
    log.settle()
    return Loaded(log, *read)


def read_source(
    log: _core.Log, source: Source, folder: Path, advance: Callable[[int], None] | None = None
) -> None:
    """Add a log or a database to ``log``. Relative paths start from ``folder``."""
    log.restart_numbering()
    if not source.workloads:
        log.read(str(source.path), progress=advance)
        return
    # Readers take no lock. A rewrite that renumbers workloads replaces their file first.
    with (folder / source.workloads).open("rb") as opened:
        records = files.current_records(folder / source.workloads, folder / source.path)
        try:
            for path in (source.workloads, source.path.with_name(records.name)):
                log.read(str(path), in_database=True, progress=advance)
            is_in_step = _scratch.is_still_at(folder / source.workloads, opened.fileno())
        except FileNotFoundError:
            if records == folder / source.path:
                raise
            is_in_step = False  # the pending records have taken their place
    if not is_in_step:
        raise ReplacedError(f"{source.path} was rewritten while it was read. Run this again.")


def each_log(
    sources: Sequence[Source], strict: bool, read: Callable[[Source], None]
) -> tuple[list[Source], list[str]]:
    """Read each source. Return those that were logs, and the files that were passed over."""
    logs, refusals = [], []
    for source in sources:
        try:
            read(source)
            logs.append(source)
        except NotALogError as refusal:
            if source.was_named or (strict and refusal.is_unreadable_log):
                raise
            refusals.append(refusal)
    if refusals and not logs:
        raise TunebookError(f"Found no tuning log among {len(refusals)} file(s). {refusals[0]}")
    return logs, [refusal.file for refusal in refusals]


def column(log: _core.Log, name: str) -> Sequence[int]:
    """Return a column of integers without NumPy, which is slow to import."""
    return memoryview(log.column(name)[1]).cast("q")


def array_column(log: _core.Log, name: str) -> "NDArray[Any]":
    import numpy as np  # the commands do without it, and start sooner

    code, data = log.column(name)
    return np.frombuffer(data, dtype=code).copy()
