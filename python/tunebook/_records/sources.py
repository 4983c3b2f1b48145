"""Turns the paths that a user gives into logs and databases."""

import errno
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._records import files
from tunebook._rows import BadLine

PathLike = str | os.PathLike[str]

_RECORDS_IN_NAME = re.compile(r"(?:tuning_)?record(s?)")
_WORKLOADS_IN_NAME = re.compile(r"workload(s?)")


def damage(count: int, listed: Sequence[BadLine]) -> list[str]:
    """Return a warning about damaged lines, if there were any."""
    if not count:
        return []
    first = listed[0]
    place = f"{first.file}:{first.line} ({first.reason})"
    if count == 1:
        return [f"1 damaged line was skipped, at {place}"]
    return [f"{count} damaged lines were skipped, the first at {place}"]


def as_paths(paths: PathLike | Iterable[PathLike]) -> list[PathLike]:
    """Take one path as well as many, since a string would iterate as its letters."""
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


class Source(NamedTuple):
    """A log, or the two files of a database."""

    path: Path
    workloads: Path | None = None
    was_named: bool = True  # False for what a folder happens to hold

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.workloads, self.path, self.notes) if path]

    @property
    def notes(self) -> Path | None:
        path = self.path.with_name(files.NOTES_FILE) if self.workloads else None
        return path if path and path.exists() else None


def _sibling(path: Path, pattern: re.Pattern[str], spellings: Sequence[str]) -> Path | None:
    name = path.stem if path.suffix in files.COMPRESSED_SUFFIXES else path.name
    if not pattern.search(name):
        return None
    siblings = (files.find(path.parent, pattern.sub(word, name)) for word in spellings)
    return next((sibling for sibling in siblings if sibling.is_file()), None)


def _holds_workloads(path: Path) -> bool:
    """Tell a workload file from a log that merely has such a name."""
    if path.name.startswith(files.WORKLOAD_FILE):
        return True
    with path.open("rb") as file:
        start, _ = _core.plain_text(file.read(1 << 20))
    return re.search(rb'(?m)^(\xef\xbb\xbf)?\s*\[\s*"', start) is not None


def source_of(path: Path, was_named: bool = True) -> Source:
    """Pair either file of a database with the other."""
    workloads = _sibling(path, _RECORDS_IN_NAME, [r"workload\1"])
    if workloads and _holds_workloads(workloads):
        return Source(path, workloads, was_named)
    records = _sibling(path, _WORKLOADS_IN_NAME, [r"tuning_record\1", r"record\1"])
    if records and _holds_workloads(path):
        return Source(records, path, was_named)
    return Source(path, None, was_named)


def _raise(error: OSError) -> None:
    raise error


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, onerror=_raise):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            is_ours = name in (files.NOTES_FILE, files.CHOICES_FILE)
            is_ours = is_ours or name.endswith(files.REJECTED_SUFFIX)
            if not is_ours and not name.startswith(".") and Path(parent, name).is_file():
                yield Path(parent, name)


def find_sources(paths: Iterable[PathLike]) -> list[Source]:
    """Return each log below ``paths`` once, in order. Folders are walked by name."""
    found: dict[Path, Source] = {}
    for path in map(Path, paths):
        if str(path) == "-":
            sources = [Source(path)]
        elif path.is_dir():
            sources = [source_of(file, was_named=False) for file in _walk(path)]
        elif path.exists():
            sources = [source_of(path)]
        else:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        for source in sources:
            found.setdefault(source.path.resolve(), source)
    return list(found.values())


def require_apart(output: PathLike, sources: Sequence[Source]) -> None:
    """Raise if a database in the folder ``output`` would be one of the inputs."""
    folder = Path(output).resolve()
    for path in (path.resolve() for source in sources for path in source.files):
        is_database = path.name.startswith((files.WORKLOAD_FILE, files.RECORD_FILE))
        if path == folder or (is_database and path.parent == folder):
            raise TunebookError(
                f"{output} is among the inputs, which are never written to. Choose another output."
            )
