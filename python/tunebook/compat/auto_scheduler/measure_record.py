"""Reads, writes and distills Ansor logs."""

import itertools
import json
import logging
import os
import warnings
from collections.abc import Iterable, Iterator

import numpy as np

from tunebook._errors import TunebookError
from tunebook.compat import _writing
from tunebook.compat._table import FileName, Line, Table, as_path, one_line
from tunebook.compat._values import Target
from tunebook.compat.auto_scheduler._best import Best, Keys
from tunebook.compat.auto_scheduler._task import encode_task
from tunebook.compat.auto_scheduler.measure import MeasureInput, MeasureResult

__all__ = [
    "RecordReader",
    "RecordToFile",
    "distill_record_file",
    "dump_record_to_string",
    "load_best",
    "load_best_record",
    "load_record_from_string",
    "load_records",
    "save_records",
]

_Record = tuple[MeasureInput, MeasureResult]
_COST_CEILING_S = 1e30


def _read(filename: FileName, hold: bool = False) -> Table:
    table, path = Table("ansor", hold=hold), as_path(filename)
    try:
        return table.read(path)
    except FileNotFoundError:
        # Scripts rely on this to open their log before the first record is in it.
        warnings.warn(f"{path} does not exist, so it is read as an empty log.", stacklevel=3)
        return table


def _record(line: Line) -> _Record:
    return MeasureInput._of(line), MeasureResult._of(line)


class RecordReader:
    """Reads a log once through: each call or loop goes on from where the last one stopped."""

    def __init__(self, filename: FileName) -> None:
        self.filename = os.fsdecode(filename)
        # Held in memory, since a script may rewrite the file while it goes through the records.
        table = _read(filename, hold=True)
        self._line, self._unread = table.line, map(int, table.rows)

    def read_lines(
        self, max_lines: int | None = None, skip_lines: int = 0
    ) -> tuple[list[MeasureInput], list[MeasureResult]]:
        """Skip some records, then return up to ``max_lines``; all the rest for None or 0."""
        start = max(skip_lines, 0)
        stop = start + max_lines if max_lines and max_lines > 0 else None
        lines = [self._line(row) for row in itertools.islice(self._unread, start, stop)]
        return list(map(MeasureInput._of, lines)), list(map(MeasureResult._of, lines))

    def __iter__(self) -> Iterator[_Record]:
        return (_record(self._line(row)) for row in self._unread)


class RecordToFile:
    """Appends to a log whatever its ``callback`` is given."""

    def __init__(self, filename: FileName) -> None:
        self.filename = os.fsdecode(filename)
        as_path(filename).parent.mkdir(parents=True, exist_ok=True)

    def callback(
        self, policy: object, inputs: Iterable[MeasureInput], results: Iterable[MeasureResult]
    ) -> None:
        save_records(self.filename, inputs, results)


def load_records(filename: FileName) -> Iterator[_Record]:
    """Return the (input, result) pairs of a log."""
    return iter(RecordReader(filename))


def load_record_from_string(record: str) -> _Record:
    """Return the input and the result on one line. A damaged line raises ``RecordError``."""
    return _record(one_line(record, "ansor"))


def dump_record_to_string(inp: MeasureInput, res: MeasureResult) -> str:
    """Return a record's line with its newline: the original, if both halves came from one."""
    if inp._line is not None and inp._line == res._line:
        return inp._line.text.decode() + "\n"
    task, version = encode_task(inp.task)
    result = [res.costs, res.error_no, float(res.all_cost), int(res.timestamp)]
    return (
        json.dumps({"i": [task, [[], inp.state.transform_steps]], "r": result, "v": version}) + "\n"
    )


def save_records(
    filename: FileName, inputs: Iterable[MeasureInput], results: Iterable[MeasureResult]
) -> None:
    """Append records to a log: all of them or, after an error, none."""
    inputs, results = list(inputs), list(results)
    if len(inputs) != len(results):
        raise TunebookError(f"Cannot pair {len(inputs)} input(s) with {len(results)} result(s).")
    lines = map(dump_record_to_string, inputs, results)
    _writing.append(as_path(filename), [line[:-1].encode() for line in lines])


def load_best_record(
    filename: FileName,
    workload_key: str | None = None,
    target: object = None,
    include_compatible: bool = False,
) -> _Record | tuple[None, None]:
    """Return the successful record with the lowest cost x factor, or (None, None).

    Of ``target``, only the kind counts. A compatible record can beat an exact one.
    """
    table = _read(filename)
    rows = table.rows[table.error_no[table.rows] == 0]
    if target:
        kind = Target(target).kind.name
        is_of_kind = np.array([tuned.kind == kind for tuned in table.log.targets()], dtype=bool)
        rows = rows[is_of_kind[table.target[rows]]]
    costs_s = table.mean_s[rows]
    if workload_key is not None:
        factors = np.full(len(table.log.workloads()), np.nan)
        for workload, factor in table.log.compatible(workload_key):
            if include_compatible or factor == 1:
                factors[workload] = factor
        with np.errstate(over="ignore"):
            costs_s = costs_s * factors[table.workload[rows]]
    counts = costs_s < _COST_CEILING_S  # never true of NaN
    if not counts.any():
        return None, None
    return _record(table.line(int(rows[counts][costs_s[counts].argmin()])))


def load_best(
    filename: FileName, workload_key: str | None = None, target: object = None
) -> _Record | tuple[None, None]:
    """:func:`load_best_record`, under the name that it had in TVM 0.7."""
    return load_best_record(filename, workload_key, target)


def _distilled(table: Table) -> list[int]:
    best, keys = Best(), Keys()
    workloads, targets = table.log.workloads(), table.log.targets()
    for row in table.contenders():
        key = keys.add(workloads[table.workload[row]].key)
        for label in targets[table.target[row]].keys:
            best.offer(label, key, row, table.mean_s[row])
    families = (family for names in best.entries.values() for family in names.values())
    return list(dict.fromkeys(row for family in families for row, _ in family.values()))


def distill_record_file(in_file: FileName, out_file: FileName) -> None:
    """Leave in ``out_file`` the best record of both files for each target key and workload."""
    count = _writing.keep_best("ansor", as_path(in_file), as_path(out_file), _distilled)
    logging.getLogger("auto_scheduler").info("Kept %d best record(s) in %s", count, out_file)
