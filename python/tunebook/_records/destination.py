"""The files that an output stands for: one log, or those of a database folder."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tunebook import _scratch
from tunebook._errors import TunebookError
from tunebook._records import files, locks
from tunebook._records.sources import PathLike, Source, source_of

OTHER_RECORDS_FILE = "records.json"


def is_current(tvm_version: str) -> bool:
    """Return whether today's TVM can open a workload that this release saved."""
    return tuple(map(int, re.findall(r"\d+", tvm_version)[:2])) >= (0, 27)


class Destination:
    """Where records go. It is one file, unless it is named as a folder or must hold workloads.

    A folder takes MetaSchedule's records as a database, and others in one file beside that.
    """

    def __init__(self, output: PathLike) -> None:
        if os.fspath(output) == "-":
            raise TunebookError("The output must be a file or a folder, not standard output.")
        self.path = path = Path(output)
        if path.exists() and not path.is_dir():  # in this order, as another may make the folder
            _scratch.require_regular(path)
        paired = source_of(path) if path.is_file() else Source(path)
        names_a_half = bool(paired.workloads) or path.name in (
            files.WORKLOAD_FILE,
            files.RECORD_FILE,
        )
        self.is_folder = names_a_half or path.is_dir() or os.fspath(output).endswith(("/", os.sep))
        self.folder = path.parent if names_a_half else path
        self.workloads = paired.workloads or files.find(self.folder, files.WORKLOAD_FILE)
        self.records = (
            paired.path if paired.workloads else files.find(self.folder, files.RECORD_FILE)
        )
        self.notes = self.folder / files.NOTES_FILE
        self.choices = self.folder / files.CHOICES_FILE
        self.others = self.folder / OTHER_RECORDS_FILE

    def held(self) -> list[Source]:
        """Return the logs that are there now."""
        if not self.is_folder:
            return [Source(self.path)] if self.path.exists() else []
        found = [Source(path) for path in (self.records, self.workloads) if path.exists()]
        if len(found) == 2:
            found = [Source(self.records, self.workloads)]
        return found + ([Source(self.others)] if self.others.exists() else [])

    def replacement(self) -> files.Replacement:
        paths = [self.notes, self.choices, self.others, *([] if self.is_folder else [self.path])]
        return files.Replacement(paths, pair=(self.workloads, self.records))


@contextlib.contextmanager
def locked_destination(output: PathLike) -> Iterator[Destination]:
    """Wait for other writers, and give the destination as they have left it."""
    with contextlib.ExitStack() as held:
        to = Destination(output)
        # A new output can turn out to be a folder. Whoever makes one holds the lock on its name.
        if not to.is_folder:
            held.enter_context(locks.locked_log(to.path))
        elif locks.name_lock(to.folder).exists():
            held.enter_context(locks.locked_name(to.folder))
        if (to := Destination(output)).is_folder:
            held.enter_context(files.locked(to.folder))
            held.enter_context(locks.locked_name(to.others))
            to = Destination(output)
            files.finish_replacing(to.workloads, to.records)
        yield to
