"""Writes the columns of logs as CSV or JSON Lines, a block of records at a time."""

import functools
import json
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._records import files, notes
from tunebook._records.loading import Loaded, Progress, fill, load
from tunebook._records.outputs import check_output
from tunebook._records.records import COLUMNS
from tunebook._records.rewriting import Written, written_from
from tunebook._records.sources import PathLike, Source, find_sources
from tunebook._rows import FailedRecord, Row

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
#: These follow if any record is from a search of tunebook's.
_SEARCH_COLUMNS = ("tuner", "seed", "trial", "elapsed_s", "knobs")


def _csv_text(text: str | None) -> str:
    """Return a cell that a spreadsheet shows as text and that cannot drive a terminal."""
    if text is None:
        return ""
    text = _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return '"' + ("'" if _FORMULA.match(text) else "") + text.replace('"', '""') + '"'


def _searches(sources: Sequence[Source]) -> dict[tuple[str, int], notes.TrialNotes]:
    """Return the notes of each record that a search made, by its file and line."""
    found = {}
    for source in (source for source in sources if source.notes):
        log, recorded = load([source]).log, defaultdict(list)
        for note in notes.read([source]):
            if note.recorded and (noted := note.notes()):
                recorded[note.workload].append((note.trial, noted))
        for number, noted in notes.by_row(log, recorded).items():
            if noted.tuner or noted.point:
                row = log.row(number)
                found[row.file, row.line] = noted
    return found


def write_table(
    sources: Sequence[Source],
    to: str,
    put: Callable[[list[str]], object],
    *,
    strict: bool = False,
    progress: Progress | None = None,
) -> Loaded:
    """Hand ``put`` the lines of the table as they are made, without their endings."""
    cell = functools.lru_cache(maxsize=4096)(_csv_text if to == "csv" else json.dumps)
    searches, trials = _searches(sources), Counter[object]()
    columns, nothing = (*COLUMNS, *(_SEARCH_COLUMNS if searches else ())), cell(None)
    template = ",".join("%s" for _ in columns)
    if to != "csv":
        template = "{" + ", ".join(f'"{name}": %s' for name in columns) + "}"
    with_reasons = (note for note in notes.read(sources) if b'"reason"' in note.line)
    noted = {(note.workload, note.trial): note.failure() for note in with_reasons}
    # The header waits for the first rows, so that a file that is no log prints only its error.
    header = [",".join(columns)] if to == "csv" else []

    def search_cells(row: Row) -> tuple[object, ...]:
        found = searches.get((row.file, row.line)) or notes.TrialNotes()
        trials[run := (row.file, row.workload, row.target, found.tuner)] += 1
        knobs = None if found.knob_values is None else json.dumps(found.knob_values)
        numbers = (nothing if n is None else n for n in (found.seed, trials[run], found.elapsed_s))
        return cell(found.tuner), *numbers, cell(knobs) if to == "csv" else knobs or nothing

    def line(row: Row, noted_failure: str | None) -> str:
        return template % (
            cell(row.file),
            row.line,
            cell(row.format),
            cell(row.workload),
            cell(row.target),
            nothing if row.status else repr(row.mean_s),
            "true" if row.status else "false",
            cell(noted_failure or _core.STATUSES[row.status]) if row.status else nothing,
            repr(row.timestamp) if math.isfinite(row.timestamp) else nothing,
            *(search_cells(row) if searches else ()),
        )

    def take(rows: list[Row], failed: list[FailedRecord]) -> None:
        failures = {
            record.position: noted.get((record.identity, notes.record_id(record.text)))
            for record in (failed if noted else ())
        }
        put([*header, *(line(row, failures.get(at)) for at, row in enumerate(rows))])
        header.clear()

    loaded = fill(_core.Log(strict=strict, drain=take), sources, strict, progress)
    if header:
        put(header)
    return loaded


def _print(lines: list[str]) -> None:
    """Write to standard output, with escapes for the characters that its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    text = "\n".join(lines) + "\n"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))


def export(
    *paths: PathLike,
    output: PathLike,
    to: Literal["csv", "jsonl"] | None = None,
    strict: bool = False,
    progress: Progress | None = None,
) -> Written:
    """Write one row for each record, with the columns of :class:`Records`.

    If a log is tunebook's, the columns tuner, seed, trial, elapsed_s and knobs follow.

    Without ``to``, an output named ``.jsonl``, ``.ndjson`` or ``.json`` gets JSON Lines and any
    other CSV. ``"-"`` is standard output. In CSV, a text that a spreadsheet would take for a
    formula gets a leading apostrophe.
    """
    path = Path(output)
    if to is None:
        to = "jsonl" if {".jsonl", ".ndjson", ".json"} & set(path.suffixes[-2:]) else "csv"
    if to not in ("csv", "jsonl"):
        raise TunebookError(f"Logs are exported to 'csv' or to 'jsonl', not to {to!r}.")
    write = functools.partial(
        write_table, find_sources(paths), to, strict=strict, progress=progress
    )
    if str(path) == "-":
        loaded = write(_print)
        sys.stdout.flush()
    else:
        check_output(output, paths)
        with files.Replacement() as replacement:
            draft = replacement.open(path)
            loaded = write(lambda lines: draft.write("\n".join(lines).encode() + b"\n"))
    return written_from(loaded, [path], sum(loaded.statuses()))
