"""Reads many logs on an executor's workers, with the result of reading them here.

Each worker sends back one log's counts and an excerpt: the log with every line blanked but the best
and the first of each workload. The excerpts are read here in order, so line numbers, ties and the
order of workloads are those of the logs themselves.
"""

from __future__ import annotations

import warnings
import zlib
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._records.loading import (
    Counts,
    Loaded,
    Progress,
    WorkloadStats,
    byte_counter,
    column,
    each_log,
    load,
    read_source,
)
from tunebook._records.sources import Source
from tunebook._rows import Damage

if TYPE_CHECKING:
    from concurrent.futures import Executor

_LISTED_BAD_LINES = 1000
# It keeps the place of a damaged workload, so that later ones keep their numbers.
_DAMAGED = b'["'


class _Excerpt(NamedTuple):
    file: str
    workloads: list[bytes]
    packed: bytes
    counts: Counts


def _excerpt(source: Source, folder: Path, top: int | None, strict: bool) -> _Excerpt:
    log = _core.Log(top=top, strict=strict, excerpt_from=str(folder))
    read_source(log, source, folder)
    log.settle()
    lines = [0, *column(log, "line")]
    text = b"".join(
        b"\n" * (lines[row + 1] - lines[row] - 1) + log.text(row) + b"\n" for row in range(len(log))
    )
    workloads = [_DAMAGED if at is None else log.module_line(at) for at in log.numbering()]
    loaded = Loaded(log, [source], [])
    counts = Counts(loaded.statuses(), loaded.tallies(), loaded.bad_lines())
    return _Excerpt(log.files()[-1], workloads, zlib.compress(text, 1), counts)


def load_on(
    executor: Executor | None,
    sources: Sequence[Source],
    *,
    top: int | None,
    strict: bool,
    progress: Progress | None,
) -> Loaded:
    """Do what ``load`` does, on an executor if there is one."""
    if executor is None:
        return load(sources, top=top, strict=strict, progress=progress)
    from tunebook._spreading import NO_WORKERS, Call, WorkersLostError

    log, options, parts = _core.Log(top=top), (Path.cwd(), top, strict), list[Counts]()
    advance = byte_counter(sources, progress) if progress else None
    # Only this process can read its standard input, or a pipe.
    calls = deque(
        Call(executor, _excerpt, source, *options) if source.path.is_file() else None
        for source in sources
    )

    said: set[str] = set()

    def warn_once(topic: str, message: str) -> None:
        if topic not in said:
            said.add(topic)
            warnings.warn(message, stacklevel=2)

    def fetched(call: Call[_Excerpt], source: Source) -> _Excerpt:
        try:
            return call.result(on_no_workers=lambda: warn_once("waiting", NO_WORKERS))
        except WorkersLostError as loss:
            failed = f"The cluster failed on {source.path} ({loss})."
            warn_once("lost", f"{failed} That log, and any other that it fails on, is read here.")
            return _excerpt(source, *options)
        except FileNotFoundError as error:
            if not source.path.exists():
                raise
            raise TunebookError(
                f"A worker has no file {error.filename}. The workers need the logs at the same "
                "paths as here."
            ) from None

    def read(source: Source) -> None:
        call = calls.popleft()
        excerpt = fetched(call, source) if call else _excerpt(source, *options)
        log.restart_numbering()
        if excerpt.workloads:
            content = b"\n".join(excerpt.workloads)
            log.read(str(source.workloads or source.path), content=content, in_database=True)
        if content := zlib.decompress(excerpt.packed):
            log.read(excerpt.file, content=content, in_database=bool(source.workloads))
        parts.append(excerpt.counts)
        if advance and call:
            advance(sum(path.stat().st_size for path in (source.path, source.workloads) if path))

    try:
        logs, ignored = each_log(sources, strict, read)
    finally:
        for call in filter(None, calls):
            call.cancel()
    log.settle()
    workloads = log.workloads()

    def respelled(tally: WorkloadStats) -> WorkloadStats:
        """Of the spellings of one key, the first in all the logs is the one shown."""
        same = (workloads[number] for number in log.exact(tally.workload))
        key = next((w.key for w in same if w.format == tally.format), tally.workload)
        return replace(tally, workload=key)

    counts = Counts(
        [sum(part.statuses[at] for part in parts) for at in range(len(_core.STATUSES))],
        [respelled(tally) for part in parts for tally in part.tallies],
        Damage(
            sum(part.damage.total for part in parts),
            [bad for part in parts for bad in part.damage.listed][:_LISTED_BAD_LINES],
        ),
    )
    return Loaded(log, logs, ignored, counts)
