"""Writes chosen records to a log or a database folder, with their workloads and notes."""

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._records import choices, files, notes
from tunebook._records.destination import Destination, is_current
from tunebook._records.loading import Loaded, column


class Copier:
    """Copies rows of one table, to as many destinations as it is asked."""

    def __init__(self, loaded: Loaded) -> None:
        self.log = loaded.log
        self.left_out = 0  # records that no workload file explains and that fit nowhere
        self._notes: dict[str, dict[notes.Note, None]] = {}
        self._later_notes: list[bytes] = []
        self._choices = choices.merged(
            choices.files_at(source.path for source in loaded.sources if source.workloads)
        )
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
                f"MetaSchedule records go in a database folder, but {to.path} is a single log. "
                "Choose another output."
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
        if self._choices:
            held_choices = choices.merged([to.choices] if to.choices.exists() else [])
            replacement.write(to.choices, list(dict.fromkeys(held_choices + self._choices)))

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
