"""The one rule for every output that is not itself a log: writing it must destroy nothing."""

import os
from collections.abc import Iterable
from pathlib import Path

from tunebook import _core
from tunebook._errors import NotALogError, RecordError, TunebookError
from tunebook._records import choices, files, notes
from tunebook._records.loading import load
from tunebook._records.sources import PathLike, Source, source_of

_SAMPLE_BYTES = 1 << 16


def check_output(output: PathLike, inputs: Iterable[object] = ()) -> None:
    """Raise if ``output`` is an input, a log or a part of a database, by whatever path or link.

    Call it before the work. An input that names no file, such as None or a model in memory, is
    passed over. Logs are known by their content, so they need not be listed among ``inputs``.
    """
    if what := _what_is_at(Path(output), inputs):
        raise TunebookError(f"Cannot write {output}: it is {what}. Choose another output.")


def _what_is_at(path: Path, inputs: Iterable[object]) -> str | None:
    real = Path(os.path.realpath(path))
    # Even if there is no such file yet, a database beside it would take it for its own.
    if files.is_database_file(path) or files.is_database_file(real):
        return "a part of a database"
    if not real.is_file():
        return None
    for given in inputs:
        is_file = isinstance(given, str | os.PathLike) and os.path.isfile(given)  # noqa: PTH113
        if is_file and real.samefile(str(given)):
            return f"the input {given}"
    if source_of(real).workloads or _is_side_file(real):
        return "a part of a database"
    if real.name.endswith(files.REJECTED_SUFFIX):
        return "what was set aside from a damaged log"
    return _kind_of_log(real)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return _core.plain_text(file.read(_SAMPLE_BYTES))[0][:_SAMPLE_BYTES]


def _is_side_file(path: Path) -> bool:
    start = _start_of(path)
    return any(note.fields() for note in notes.parse(start)) or any(choices.parse(start))


def _kind_of_log(path: Path) -> str | None:
    try:
        log = load([Source(path)], top=0).log
    except RecordError:  # a line beyond the limit, after some records
        return "a tuning log"
    except NotALogError as refusal:
        has_records_inside = bool(_core.salvage(_start_of(path)))
        if has_records_inside or refusal.is_unreadable_log or files.begins_with_hole(path):
            return "a file that may be a damaged tuning log"
        return None
    return "a tuning log" if any(log.statuses()) or log.module_count() else None
