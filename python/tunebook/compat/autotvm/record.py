"""Reads, writes, distills and splits AutoTVM logs."""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from tunebook._errors import RecordError, TunebookError
from tunebook._records import files
from tunebook.compat import _writing
from tunebook.compat._table import FileName, Table, as_path, one_line
from tunebook.compat._values import Target
from tunebook.compat.autotvm._lines import Record, contenders, decode_line, encode_line
from tunebook.compat.autotvm.measure import MeasureInput, MeasureResult
from tunebook.compat.autotvm.task import ApplyHistoryBest, _read_buffer

__all__ = [
    "decode",
    "encode",
    "load_from_buffer",
    "load_from_file",
    "measure_str_key",
    "pick_best",
    "split_workload",
]


def _check_protocol(protocol: str) -> None:
    if protocol != "json":
        raise TunebookError(
            f'The only protocol is "json", not {protocol!r}. Pickled records are refused, '
            "because unpickling runs code."
        )


def decode(row: str, protocol: str = "json") -> Record:
    """Return the input and the result on one line. A damaged line raises ``RecordError``."""
    _check_protocol(protocol)
    return decode_line(one_line(row, "autotvm"))


def encode(inp: MeasureInput, result: MeasureResult, protocol: str = "json") -> str:
    """Return a record's line, without a newline: the original, if the record is unchanged."""
    _check_protocol(protocol)
    return encode_line(inp, result)


def measure_str_key(inp: MeasureInput, include_config: bool = True) -> str:
    """Return a text that repeats of one measurement share, or without the config, of one task."""
    target, task = Target(inp.target)._canonical, inp.task
    return f"{target}{task.name}{task.args}{task.kwargs}{inp.config if include_config else ''}"


def load_from_file(filepath: FileName) -> Iterator[Record]:
    """Return the (input, result) pairs of a log, each made when its turn comes."""
    # Held in memory, since a script may rewrite the file while it goes through the records.
    table = Table("autotvm", hold=True).read(as_path(filepath))
    return (record for _, record in table.decoded(decode_line))


def load_from_buffer(file: IO[Any]) -> Iterator[Record]:
    """Return the (input, result) pairs in the rest of an open file."""
    return (record for _, record in _read_buffer(file).decoded(decode_line))


def _first_like(table: Table, rivals: list[int], row: int, inp: MeasureInput) -> int:
    """Return the earliest of ``rivals`` that measured the same input as ``row``."""
    identity, index = measure_str_key(inp), re.escape(json.dumps(inp.config.index).encode())
    has_index = re.compile(rb'"(?:index|i)"\s*:\s*' + index + rb"\s*[,}]").search
    for rival in rivals:
        if rival >= row:
            break
        try:
            is_candidate = has_index(table.log.text(rival))  # spares parsing nearly every line
            if is_candidate and measure_str_key(decode_line(table.line(rival))[0]) == identity:
                return rival
        except RecordError as error:
            table.refuse({rival: error})
    return row


def _picked(table: Table) -> list[int]:
    records = contenders(table)
    best = ApplyHistoryBest(list(records.values()))
    winners = {
        id(inp) for inp, _ in (*best.best_by_model.values(), *best.best_by_targetkey.values())
    }
    rivals = defaultdict(list)
    tasks = list(zip(table.workload.tolist(), table.target.tolist(), strict=True))
    for row in table.rows.tolist():
        rivals[tasks[row]].append(row)
    won = ((row, inp) for row, (inp, _) in records.items() if id(inp) in winners)
    return sorted({_first_like(table, rivals[tasks[row]], row, inp) for row, inp in won})


def pick_best(in_file: FileName, out_file: FileName | IO[str]) -> None:
    """Leave in ``out_file`` the best config of both files for each target key, model and workload.

    As in TVM, the line kept is the config's first measurement, which may not be its fastest.
    """
    if isinstance(out_file, str | bytes | os.PathLike):
        count = _writing.keep_best("autotvm", as_path(in_file), as_path(out_file), _picked)
    else:
        table = Table("autotvm").read(as_path(in_file))
        lines = [table.log.text(row).decode() + "\n" for row in _picked(table)]
        out_file.write("".join(lines))
        count = len(lines)
    logging.getLogger("autotvm").info("Kept %d best record(s) in %s", count, out_file)


def split_workload(in_file: FileName, clean: bool = True) -> None:
    """Write the records of each task and target to ``<in_file>.000.wkl``, ``.001.wkl`` and so on.

    With ``clean``, only the first record of each config is kept.
    """
    path = as_path(in_file)
    table = Table("autotvm").read(path)
    groups: defaultdict[str, dict[object, int]] = defaultdict(dict)
    for row, (inp, _) in table.decoded(decode_line):
        group = groups[measure_str_key(inp, include_config=False)]
        group.setdefault(str(inp.config) if clean else row, row)
    with files.Replacement() as replacement:
        for number, group in enumerate(groups.values()):
            part = Path(f"{path}.{number:03}.wkl")
            replacement.write(part, log=table.log, rows=list(group.values()))
