"""Makes a damaged log readable by TVM again, and keeps whatever it takes out.

A log is gone through twice, line by line: once to see whether it needs anything, and once to
write. So a sound log is never touched, and memory does not grow with the records.
"""

import contextlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tunebook import _core
from tunebook._errors import NotALogError, RecordError, TunebookError
from tunebook._records import files
from tunebook._records.lines import Lines, Piece
from tunebook._records.loading import load
from tunebook._records.locks import locked_log
from tunebook._records.rejects import Rejects, original_name
from tunebook._records.sources import PathLike, Source, find_sources
from tunebook._rows import BadLine

_progress = logging.getLogger("tunebook.progress")

_WORKLOAD_NUMBER = re.compile(rb"\s*\[\s*(\d+)")


@dataclass(frozen=True)
class Repair:
    """What was done to one log or database."""

    file: str
    changed: bool
    records: int
    recovered: int  # whole records found inside damaged lines
    removed: list[BadLine]  # these lines are now in the file's ``.rejected`` file


class _Sorter:
    """Sorts the lines of a log, or of a database's two files, into those to keep and to reject.

    Without a replacement it only counts.
    """

    def __init__(self, replacement: files.Replacement | None, in_database: bool) -> None:
        self._replacement, self._in_database = replacement, in_database
        self.log = _core.Log(top=0)
        self.changed = False
        self.lost_a_workload = False
        self.has_hole = False
        self.records, self._recovered = 0, 0
        self._removed: list[BadLine] = []

    def result(self, path: Path) -> Repair:
        return Repair(str(path), self.changed, self.records, self._recovered, self._removed)

    def kept(self, path: Path, *, holds_workloads: bool = False) -> Iterator[tuple[str, bytes]]:
        """Yield the kind and the text of each line to keep."""
        lines, number = Lines(path), 0
        self._path = path
        self._rejects = self._replacement and Rejects(self._replacement, path)
        for piece in lines:
            number = piece.number
            if piece.starts_line:
                kind, reason = self.log.vet(piece.text, self._in_database)
                has_number = False
            if kind in ("damaged", "damaged workload"):
                for part_kind, part in self._salvaged(piece, kind, reason, holds_workloads):
                    has_number |= part_kind == "workload"
                    yield part_kind, part
                # A workload beyond saving keeps its number, or later records would be misfiled.
                if holds_workloads and piece.ends_line and not has_number:
                    self.log.skip_number()
            elif kind == "unusable":
                self._reject(piece, reason)
            elif kind == "filler" and not piece.text.strip():
                self.changed = True
            elif kind == "filler" and self._in_database:
                self._reject(piece, "a comment, which MetaSchedule cannot read")
            else:
                self.records += kind == "record"
                yield kind, piece.text
        self.changed |= not lines.is_plain or lines.is_cut_short
        if lines.is_cut_short:
            copy = original_name(path).name
            reason = f"the compressed data breaks off here; the whole file goes to {copy}"
            self._removed.append(BadLine(str(path), number + 1, reason))
            if self._rejects:
                self._rejects.add_original()

    def _salvaged(
        self, piece: Piece, kind: str, reason: str, holds_workloads: bool
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the whole records of a damaged line, and reject it if there is more to it."""
        self.changed = True
        self.has_hole |= files.HOLE in piece.text
        if holds_workloads:
            self.log.note_hole(piece.text)
        parts = _core.salvage(piece.text)
        is_only_joined = piece.starts_line and piece.ends_line and b"".join(parts) == piece.text
        if not is_only_joined:
            self.lost_a_workload |= kind == "damaged workload"
            self._reject(piece, reason)
        for part in parts:
            part_kind, part_reason = self.log.vet(part, self._in_database)
            if part_kind in ("record", "workload"):
                self._recovered += 1
                self.records += part_kind == "record"
                yield part_kind, part
            elif is_only_joined:
                self._reject(Piece(piece.number, part), part_reason)

    def _reject(self, piece: Piece, reason: str) -> None:
        self.changed = True
        if piece.starts_line:
            self._removed.append(BadLine(str(self._path), piece.number, reason))
        if self._rejects:
            self._rejects.add(piece.text, piece.ends_line)


def _mend_log(path: Path, replacement: files.Replacement | None) -> Repair:
    sorter, has_numbered_records = _Sorter(replacement, in_database=False), False
    draft = replacement and replacement.open(path)
    for kind, line in sorter.kept(path):
        if kind == "record" and not has_numbered_records:
            has_numbered_records = line.lstrip().startswith(b"[")
        if draft:
            draft.write(line + b"\n")
    has_workloads = sorter.log.module_count() > 0
    if not sorter.records and not has_workloads:
        load([Source(path)], top=0)  # raises, with what the file looks like, unless it is empty
    may_misnumber = has_workloads and sorter.has_hole
    if may_misnumber or (sorter.lost_a_workload and (has_workloads or has_numbered_records)):
        raise TunebookError(
            f"{path} has damage where a workload may have been, and removing it would misnumber "
            "records. Put the record file beside it, or use `tunebook merge`."
        )
    return sorter.result(path)


def _mend_database(workloads: Path, records: Path, replacement: files.Replacement | None) -> Repair:
    sorter = _Sorter(replacement, in_database=True)
    log, numbering = sorter.log, list[int | None]()
    draft = replacement and replacement.open(records)
    for path, expected in (
        (workloads, "workload"),
        (files.current_records(workloads, records), "record"),
    ):
        for kind, line in sorter.kept(path, holds_workloads=expected == "workload"):
            sorter.changed |= kind != expected
            if kind == "workload":
                numbering = []
            elif draft:
                numbering = numbering or log.numbering()
                draft.write(_renumbered(line, numbering) + b"\n")
    modules = list(range(log.module_count()))
    sorter.changed |= log.numbering() != modules
    if replacement:
        replacement.write(workloads, [log.module_line(module) for module in modules])
    return sorter.result(records)


def _renumbered(record: bytes, numbering: list[int | None]) -> bytes:
    if not (old := _WORKLOAD_NUMBER.match(record)):
        return record
    return record[: old.start(1)] + str(numbering[int(old[1])]).encode() + record[old.end() :]


def _repair_log(path: Path, dry_run: bool) -> Repair:
    # The first pass takes no lock, so that sound logs in a read-only folder are no error.
    done = _mend_log(path, None)
    if done.changed and not dry_run:
        with locked_log(path), files.Replacement([path]) as replacement:
            done = _mend_log(path, replacement)
            if not done.changed:  # someone else has mended it meanwhile
                replacement.discard()
    return done


def repair_database(workload_path: Path, record_path: Path, dry_run: bool = False) -> Repair:
    """Leave only what stock TVM can open, with no workload twice. Needs the lock."""
    if not dry_run:
        files.finish_replacing(workload_path, record_path)
    done = _mend_database(workload_path, record_path, None)
    if done.changed and not dry_run:
        with files.Replacement(pair=(workload_path, record_path)) as replacement:
            done = _mend_database(workload_path, record_path, replacement)
    return done


def _may_be_a_log(path: Path) -> bool:
    """Tell quickly, since a folder may hold gigabytes of other things."""
    try:
        load([Source(path)], top=0)
    except NotALogError:
        return files.begins_with_hole(path)
    except RecordError:  # a line beyond the limit, after some records
        pass
    return True


def repair(*paths: PathLike, dry_run: bool = False) -> list[Repair]:
    """Rewrite damaged logs in place, so that TVM's own readers open them.

    Records that were joined on one line are parted, and the order of records is kept. Every line
    that is removed goes to a file beside the log, named like it with ``.rejected`` added.
    A log that needs nothing is not touched.
    """
    done = []
    for source in find_sources(paths):
        if str(source.path) == "-" or not source.path.is_file():
            raise TunebookError(
                f"Only files can be repaired in place, and {source.path} is none. "
                "Save it as a file first."
            )
        _progress.info("examining %s", source.path)
        if source.workloads:
            with contextlib.nullcontext() if dry_run else files.locked(source.path.parent):
                done.append(repair_database(source.workloads, source.path, dry_run))
        elif source.was_named:
            done.append(_repair_log(source.path, dry_run))
        elif _may_be_a_log(source.path):
            with contextlib.suppress(NotALogError):
                done.append(_repair_log(source.path, dry_run))
    return done
