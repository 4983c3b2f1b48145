"""Writes chosen records to a log or a database folder, with their workloads and notes."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._records import files, locks, notes
from tunebook._records.sources import Loaded, PathLike, Source, column, source_of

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
        if path.exists() and not path.is_file() and not path.is_dir():
            raise TunebookError(f"Cannot write {path}: it is not a regular file.")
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
        paths = [self.notes, self.others, *([] if self.is_folder else [self.path])]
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


class Copier:
    """Copies rows of one table, to as many destinations as it is asked."""

    def __init__(self, loaded: Loaded) -> None:
        self.log = loaded.log
        self.left_out = 0  # records that no workload file explains and that fit nowhere
        self._notes: dict[str, dict[notes.Note, None]] = {}
        self._later_notes: list[bytes] = []
        for content in notes.contents(loaded.sources):
            self._later_notes += notes.later_versions(content)
            for note in notes.parse(content):
                self._notes.setdefault(note.workload, {})[note] = None

    # Only MetaSchedule's records need these columns.
    @functools.cached_property
    def _module_of(self) -> Sequence[int]:
        return column(self.log, "module")

    @functools.cached_property
    def _format_of(self) -> Sequence[int]:
        return column(self.log, "format")

    @functools.cached_property
    def _file_of(self) -> Sequence[int]:
        return column(self.log, "file")

    def write(
        self,
        replacement: files.Replacement,
        to: Destination,
        rows: Sequence[int],
        modules: Iterable[int] = (),
        keep_unrecorded: Callable[[notes.Note], bool] = lambda note: True,
    ) -> int:
        """Draft ``rows``, and return how many. ``modules`` are written even if they have none."""
        paired, others, lone = self._sorted(rows)
        needed = list(dict.fromkeys([*modules, *(self._module_of[row] for row in paired)]))
        if needed and not to.is_folder and to.path.exists():
            raise TunebookError(
                f"MetaSchedule records go in a database folder, but {to.path} is a single log."
            )
        lone = self._placeable(lone, to, has_workloads=bool(needed) or to.workloads.exists())
        if not needed and not to.is_folder:
            replacement.write(to.path, log=self.log, rows=sorted([*others, *lone]))
            return len(others) + len(lone)
        if needed or to.workloads.exists():
            self._write_database(replacement, to, paired, needed, keep_unrecorded)
        elif lone or to.records.exists():
            replacement.write(to.records, log=self.log, rows=lone)
        if others or to.others.exists():
            replacement.write(to.others, log=self.log, rows=others)
        return len(paired) + len(others) + len(lone)

    def _sorted(self, rows: Sequence[int]) -> tuple[list[int], Sequence[int], list[int]]:
        """Return MetaSchedule's rows with a workload file, other formats', and its rows without."""
        if not self.log.has_format("metaschedule"):
            return [], rows, []
        meta_schedule = _core.FORMATS.index("metaschedule")
        paired = [row for row in rows if self._module_of[row] >= 0]
        others = [row for row in rows if self._format_of[row] != meta_schedule]
        lone = [r for r in rows if self._format_of[r] == meta_schedule and self._module_of[r] < 0]
        return paired, others, lone

    def _placeable(self, lone: list[int], to: Destination, has_workloads: bool) -> list[int]:
        """Choose among records without a workload file, whose numbers fit only their own file."""
        if not lone:
            return []
        paths = [Path(file).resolve() for file in self.log.files()]
        held = {source.path.resolve() for source in to.held()}
        first = []
        if not has_workloads:
            first = [row for row in lone if self._file_of[row] == self._file_of[lone[0]]]
        texts = {self.log.text(row) for row in first}
        left_out = [row for row in lone if self.log.text(row) not in texts]
        if any(paths[self._file_of[row]] in held for row in left_out):
            raise TunebookError(
                f"{to.path} holds MetaSchedule records without their workload file, so they "
                "cannot be mixed with others. Choose another output."
            )
        self.left_out += len(left_out)
        return first

    def _write_database(
        self,
        replacement: files.Replacement,
        to: Destination,
        rows: list[int],
        needed: list[int],
        keep_unrecorded: Callable[[notes.Note], bool],
    ) -> None:
        # Workloads that are there keep their numbers, for the sake of whoever has the files open.
        before = _core.Log(top=0)
        if to.workloads.exists():
            before.read(str(to.workloads), in_database=True)
        held = [self.log.add_module(before.module_line(m)) for m in range(before.module_count())]
        numbers = {module: n for n, module in enumerate(dict.fromkeys(held + needed))}
        old = [m for m in numbers if not is_current(self.log.module(m).tvm_version)]
        if held and old and set(held).isdisjoint(old):
            version = self.log.module(old[0]).tvm_version
            raise TunebookError(
                f"Adding workloads of TVM {version} to {to.folder} would keep "
                "today's TVM from opening it. Choose another output."
            )
        replacement.write(to.workloads, [self.log.module_line(module) for module in numbers])
        replacement.write(to.records, log=self.log, rows=rows, numbers=numbers)

        identities = {module: self.log.module(module).identity for module in numbers}
        noted_rows = (row for row in rows if identities[self._module_of[row]] in self._notes)
        present = {
            (identities[self._module_of[row]], notes.record_id(self.log.text(row)))
            for row in noted_rows
        }
        lines = [
            note.line
            for identity in identities.values()
            for note in self._notes.get(identity, ())
            if ((identity, note.trial) in present if note.recorded else keep_unrecorded(note))
        ]
        if lines or self._later_notes or to.notes.exists():
            replacement.write(to.notes, lines + list(dict.fromkeys(self._later_notes)))
