"""Writes the columns of logs as CSV or JSON Lines."""

import functools
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from tunebook._errors import TunebookError
from tunebook._records import files
from tunebook._records.outputs import check_output
from tunebook._records.records import COLUMNS, Records
from tunebook._records.rewriting import Written, report
from tunebook._records.sources import PathLike, Progress, find_sources, load

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def _csv_text(text: str | None) -> str:
    """Return a cell that a spreadsheet shows as text and that cannot drive a terminal."""
    if text is None:
        return ""
    text = _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return '"' + ("'" if _FORMULA.match(text) else "") + text.replace('"', '""') + '"'


def _cells(records: Records, name: str, text: Callable[[str | None], str]) -> Iterator[str]:
    values = records.column(name)
    if values.dtype == object:
        return map(functools.cache(text), values)
    if values.dtype == bool:
        return ("true" if value else "false" for value in values.tolist())
    return (repr(value) if math.isfinite(value) else text(None) for value in values.tolist())


def table_lines(records: Records, to: str) -> Iterator[bytes]:
    """Yield the lines of a table, without their endings."""
    if to == "csv":
        yield ",".join(COLUMNS).encode()
        template = ",".join("%s" for _ in COLUMNS)
    else:
        template = "{" + ", ".join(f'"{name}": %s' for name in COLUMNS) + "}"
    text = _csv_text if to == "csv" else json.dumps
    for row in zip(*(_cells(records, name, text) for name in COLUMNS), strict=True):
        yield (template % row).encode()


def export(
    *paths: PathLike,
    output: PathLike,
    to: Literal["csv", "jsonl"] | None = None,
    strict: bool = False,
    progress: Progress | None = None,
) -> Written:
    """Write one row for each record, with the columns of :class:`Records`.

    Without ``to``, an output named ``.jsonl``, ``.ndjson`` or ``.json`` gets JSON Lines and any
    other CSV. ``"-"`` is standard output. In CSV, a text that a spreadsheet would take for a
    formula gets a leading apostrophe.
    """
    path = Path(output)
    if to is None:
        to = "jsonl" if {".jsonl", ".ndjson", ".json"} & set(path.suffixes[-2:]) else "csv"
    if to not in ("csv", "jsonl"):
        raise TunebookError(f"Logs are exported to 'csv' or to 'jsonl', not to {to!r}.")
    if str(path) != "-":
        check_output(output, paths)
    loaded = load(find_sources(paths), strict=strict, progress=progress)
    lines = table_lines(Records(loaded), to)
    if str(path) == "-":
        sys.stdout.writelines(line.decode() + "\n" for line in lines)
        sys.stdout.flush()
    else:
        with files.Replacement() as replacement:
            if files.compression(path):
                replacement.write(path, list(lines))
            else:
                with replacement.draft(path).open("wb") as file:
                    file.writelines(line + b"\n" for line in lines)
    return report(loaded, [path], len(loaded.log))
