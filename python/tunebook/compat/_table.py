"""The records of one format in some logs, as columns, so that few need become objects."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunebook import _core
from tunebook._errors import NotALogError, RecordError, TunebookError
from tunebook._rows import BadLine

FileName = str | bytes | os.PathLike[str] | os.PathLike[bytes]
TITLES = {"ansor": "Ansor", "autotvm": "AutoTVM", "metaschedule": "MetaSchedule"}


def as_path(name: FileName) -> Path:
    return Path(os.fsdecode(name))


class Line(NamedTuple):
    """A record's original text, and where it stood."""

    file: str
    number: int
    text: bytes

    def fields(self) -> Any:
        return json.loads(self.text.decode())

    def error(self, reason: str) -> RecordError:
        return RecordError(self.file, self.number, reason)


class Table:
    """``rows`` are the records of ``format``. Every other column is indexed by such a row."""

    def __init__(self, format: str, *, hold: bool = False, strict: bool = False) -> None:
        self.format = format
        self.log = _core.Log(hold=hold, strict=strict)
        self.mixed: set[Path] = set()  # the files that hold another format too
        self.malformed: list[BadLine] = []
        self._refresh()

    def _refresh(self) -> None:
        def column(name: str) -> NDArray[Any]:
            code, data = self.log.column(name)
            return np.frombuffer(data, dtype=code)

        self._format, self._file, self._line = column("format"), column("file"), column("line")
        self.workload, self.target = column("workload"), column("target")
        self.error_no, self.mean_s = column("error_no"), column("mean_s")
        self.rows = np.flatnonzero(self._format == _core.FORMATS.index(self.format))
        self._files = self.log.files()

    def read(self, path: Path, content: bytes | None = None) -> "Table":
        """Add a file, with a warning for whatever in it is skipped."""
        rows, ours, modules = len(self.log), len(self.rows), self.log.module_count()
        before = self.log.bad_lines()
        self.log.restart_numbering()
        self.log.read(str(path), content=content)
        self._refresh()
        others = [_core.FORMATS[code] for code in np.unique(self._format[rows:])]
        if self.log.module_count() > modules:
            others.append("metaschedule")
        if titles := " and ".join(sorted({TITLES[f] for f in others if f != self.format})):
            if len(self.rows) == ours:
                raise TunebookError(
                    f"{path} holds no {TITLES[self.format]} record, only {titles} ones. "
                    "`tunebook.read` reads every format."
                )
            self.mixed.add(path)
            warnings.warn(f"Skipped the {titles} records in {path}.", stacklevel=3)
        after = self.log.bad_lines()
        if after.total > before.total:
            _warn_of_damage(path, after.total - before.total, after.listed[len(before.listed) :])
        return self

    def line(self, row: int) -> Line:
        return Line(self._files[self._file[row]], int(self._line[row]), self.log.text(row))

    def decoded(self, decode: Callable[[Line], Any]) -> Iterator[tuple[int, Any]]:
        """Yield each row and its object. Rows that ``decode`` refuses are reported and dropped."""
        refused: dict[int, RecordError] = {}
        for row in self.rows.tolist():
            try:
                record = decode(self.line(row))
            except RecordError as error:
                refused[row] = error
            else:
                yield row, record
        if refused:
            self.refuse(refused)

    def refuse(self, errors: dict[int, RecordError]) -> None:
        """Drop rows that are whole JSON but no record, with a warning."""
        bad = [BadLine(error.file, error.line, error.reason) for error in errors.values()]
        self.rows = np.setdiff1d(self.rows, list(errors))
        self.malformed += bad
        _warn_of_damage(Path(bad[0].file), len(bad), bad)

    def contenders(self, limit: int | None = None) -> list[int]:
        """Return, in order, the few of the first ``limit`` rows that can affect TVM's choice.

        For each workload and target those are the cheapest success and the first one, which sets
        the order of TVM's tables and, if its cost is NaN, is never displaced.
        """
        rows = self.rows[:limit]
        rows = rows[self.error_no[rows] == 0]
        task = self.workload[rows] * (int(self.target.max(initial=0)) + 1) + self.target[rows]
        _, first, group = np.unique(task, return_index=True, return_inverse=True)
        lowest_s = np.full(len(first), np.nan)
        np.fmin.at(lowest_s, group, self.mean_s[rows])
        tied = np.flatnonzero(self.mean_s[rows] == lowest_s[group])
        cheapest = tied[np.unique(group[tied], return_index=True)[1]]
        return [int(row) for row in rows[np.union1d(first, cheapest)]]


def _warn_of_damage(path: Path, count: int, listed: Sequence[BadLine]) -> None:
    shown = "".join(f"\n{bad.file}:{bad.line}: {bad.reason}" for bad in listed[:5])
    warnings.warn(f"Skipped {count} damaged line(s) of {path}.{shown}", stacklevel=4)


def one_line(record: str | bytes, format: str) -> Line:
    """Check that ``record`` is one whole record of ``format``."""
    text, name = record.encode() if isinstance(record, str) else record, "<string>"
    try:
        table = Table(format, strict=True).read(Path(name), text)
    except NotALogError as refusal:
        raise RecordError(name, 1, _core.check_line(text.strip()) or str(refusal)) from None
    if len(table.rows) != 1:
        raise RecordError(name, 1, f"expected one record, found {len(table.rows)}")
    return table.line(int(table.rows[0]))
