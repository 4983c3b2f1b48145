"""The records of any number of logs, as columns, and the queries on them."""

from __future__ import annotations

import functools
import json
import math
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._records import notes
from tunebook._records.excerpts import load_on
from tunebook._records.loading import Loaded, Progress, array_column
from tunebook._records.sources import PathLike, find_sources
from tunebook._rows import BadLine, Hit

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from numpy.typing import NDArray

KeyLike = str | Sequence[Any]
TargetLike = str | Mapping[str, Any]

_encode_key = json.JSONEncoder(default=operator.index).encode  # NumPy's integers too

COLUMNS = (
    "file",
    "line",
    "format",
    "workload",
    "target",
    "cost_s",
    "failed",
    "failure",
    "timestamp",
)


def parse_target(target: TargetLike) -> _core.Target:
    """Read a dict, an option string, JSON, or an object that prints as one, as TVM's do."""
    if isinstance(target, str) or not isinstance(target, Mapping):
        return _parse_target_text(str(target))
    return _parse_target_text(json.dumps(dict(target)))


@functools.lru_cache(maxsize=256)
def _parse_target_text(text: str) -> _core.Target:
    return _core.Target(text)


def check_top(top: int) -> None:
    if top < 1:
        raise TunebookError(f"The number of records to keep must be at least 1, not {top}.")


@dataclass(frozen=True)
class Record:
    """One measurement. The last three fields are filled in by the query that found it."""

    file: str
    line: int
    format: str  # "autotvm", "ansor" or "metaschedule"
    workload: str
    target: str
    cost_s: float | None  # its own mean time, never scaled; None for a failure
    failure: str | None
    timestamp: float | None
    text: bytes = field(repr=False)  # the original line, without its ending
    factor: float = 1.0  # how many times larger the wanted workload is
    same_device: bool | None = None  # None if no target was asked for
    knobs: dict[str, Any] | None = field(default=None, hash=False)  # by name, if tunebook tuned it


class Records:
    """What :func:`tunebook.read` returns.

    ``records[3]`` is a :class:`Record`, and ``records.column("cost_s")`` a NumPy array. pandas,
    Polars, DuckDB and PyArrow take the whole object as an Arrow stream.
    """

    columns = COLUMNS

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._log = loaded.log

    def __len__(self) -> int:
        return len(self._log)

    def __repr__(self) -> str:
        return f"<Records: {len(self)} from {len(self._loaded.sources)} log(s)>"

    def __iter__(self) -> Iterator[Record]:
        return map(self._record, range(len(self)))

    def __getitem__(self, position: int) -> Record:
        return self._record(range(len(self))[operator.index(position)])

    @property
    def bad_lines(self) -> list[BadLine]:
        """The file, line and reason of the first thousand damaged lines that were skipped."""
        return self._loaded.bad_lines().listed

    @property
    def bad_line_count(self) -> int:
        return self._loaded.bad_lines().total

    def column(self, name: str) -> NDArray[Any]:
        """Return one of :attr:`columns`. A missing number is NaN, and a missing text None."""
        import numpy as np  # the commands do without it, and start sooner

        stored = functools.partial(array_column, self._log)
        if name in ("line", "timestamp"):
            return stored(name)
        if name == "failed":
            return stored("status").astype(bool)
        if name == "cost_s":
            return np.where(stored("status"), np.nan, stored("mean_s"))
        if name not in COLUMNS:
            raise KeyError(f"There is no column {name!r}. The columns: {', '.join(COLUMNS)}.")
        codes = stored("status" if name == "failure" else name)
        texts: NDArray[Any] = np.array(self._labels(name), dtype=object)[codes]
        if name == "failure":
            texts[list(self._failures)] = list(self._failures.values())
        return texts

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._log.arrow_stream(self._failures)

    def best(
        self,
        workload: KeyLike | None = None,
        target: TargetLike | None = None,
        *,
        compatible: bool = False,
        any_kind: bool = False,
        format: str | None = None,
    ) -> Record | None:
        """Return the best successful record, or None. The arguments are those of :meth:`top`.

        Given no key, all the workloads asked for compete.
        """
        hits = self._hits(1, workload, target, (compatible, any_kind), format)
        if len(hits) > 1:
            hits.sort(key=lambda hit: (hit.distance, self._log.row(hit.row).mean_s, hit.row))
        return self._found(hits[0], target) if hits else None

    def top(
        self,
        k: int,
        workload: KeyLike | None = None,
        target: TargetLike | None = None,
        *,
        compatible: bool = False,
        any_kind: bool = False,
        format: str | None = None,
    ) -> list[Record]:
        """Return the ``k`` best successful records for a workload, best first.

        ``workload`` is a key, as JSON text or as a list. Given just a name, or nothing, the result
        has the ``k`` best of each such workload, and of each of its targets if ``target`` is None.

        Records of another kind of target are dropped, unless ``any_kind``, which puts them last.
        Then an exact key comes before a ``compatible`` one (whose sizes divide the wanted ones),
        the same device before another, and the lowest cost x factor first.
        """
        hits = self._hits(k, workload, target, (compatible, any_kind), format)
        return [self._found(hit, target) for hit in hits]

    def _hits(
        self,
        k: int,
        workload: KeyLike | None,
        target: TargetLike | None,
        widen: tuple[bool, bool],
        format: str | None,
    ) -> list[Hit]:
        check_top(k)
        if format is not None and format not in _core.FORMATS:
            raise TunebookError(f"No format is called {format!r}: {', '.join(_core.FORMATS)}.")
        if workload is not None and not isinstance(workload, str):
            workload = _encode_key(workload)
        wanted = None if target is None else parse_target(target)
        return self._log.best(workload, wanted, format, widen, min(k, len(self)))

    def _found(self, hit: Hit, target: TargetLike | None) -> Record:
        record = self._record(hit.row, hit.factor, None if target is None else hit.distance == 0)
        if not self._notes or (module := self._log.row(hit.row).module) is None:
            return record
        note = self._notes.get((self._log.module(module).identity, notes.record_id(record.text)))
        noted = note.notes() if note else None
        return replace(record, knobs=noted.knob_values) if noted else record

    def _record(self, row: int, factor: float = 1.0, same_device: bool | None = None) -> Record:
        stored = self._log.row(row)
        failure = self._failures.get(row, _core.STATUSES[stored.status]) if stored.status else None
        return Record(
            file=stored.file,
            line=stored.line,
            format=stored.format,
            workload=stored.workload,
            target=stored.target,
            cost_s=None if failure else stored.mean_s,
            failure=failure,
            timestamp=stored.timestamp if math.isfinite(stored.timestamp) else None,
            text=self._log.text(row),
            factor=factor,
            same_device=same_device,
        )

    def _labels(self, name: str) -> Sequence[str | None]:
        """Return the texts that the numbers in a stored column stand for."""
        if name == "file":
            return self._log.files()
        if name == "workload":
            return [workload.key for workload in self._log.workloads()]
        if name == "target":
            return [target.text for target in self._log.targets()]
        return _core.FORMATS if name == "format" else [None, *_core.STATUSES[1:]]

    @functools.cached_property
    def _notes(self) -> dict[tuple[str, str], notes.Note]:
        return {(note.workload, note.trial): note for note in notes.read(self._loaded.sources)}

    @functools.cached_property
    def _failures(self) -> dict[int, str]:
        return notes.failures(self._log, notes.read(self._loaded.sources))


def read(
    *paths: PathLike,
    top: int | None = None,
    strict: bool = False,
    progress: Progress | None = None,
    executor: Executor | None = None,
) -> Records:
    """Read AutoTVM, Ansor and MetaSchedule logs.

    A path is a log, a database folder, either file of one, a folder tree, or ``"-"`` for standard
    input. Damaged lines are skipped with a warning and listed in ``bad_lines``; with ``strict``
    the first one raises :class:`RecordError`. ``progress(done, total)`` is told the bytes read.
    ``top`` keeps only that many of the best records of each workload and target.
    """
    if top is not None:
        check_top(top)
    sources = find_sources(paths)
    records = Records(load_on(executor, sources, top=top, strict=strict, progress=progress))
    if count := records.bad_line_count:
        first = records.bad_lines[0]
        place = f"{first.file}:{first.line}: {first.reason}"
        warnings.warn(f"Skipped {count} damaged line(s). The first is {place}", stacklevel=2)
    return records
