"""Changes files so that a crash, a full disk or a second writer loses nothing."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._scratch import naming, require_regular

WORKLOAD_FILE = "database_workload.json"
RECORD_FILE = "database_tuning_record.json"
NOTES_FILE = "tunebook_notes.jsonl"
CHOICES_FILE = "tunebook_choices.jsonl"
LOCK_FILE = ".tunebook.lock"
REJECTED_SUFFIX = ".rejected"
COMPRESSED_SUFFIXES = (".gz", ".xz", ".zst")

#: So many zero bytes in a row are what a crash left in place of lines.
HOLE = bytes(16)
_WRITE_BYTES = 1 << 18

Stamp = tuple[int, int, int] | None


def stamp(path: Path) -> Stamp:
    """Return a value that changes when the file does; None if there is no file."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def find(folder: Path, name: str) -> Path:
    """Return the file of this name, or its compressed form if only that exists."""
    spellings = (folder / (name + suffix) for suffix in ("", *COMPRESSED_SUFFIXES))
    return next((path for path in spellings if path.exists()), folder / name)


def is_database_file(path: Path) -> bool:
    """Return whether the name is one that a database folder gives to its own files."""
    name = path.stem if path.suffix in COMPRESSED_SUFFIXES else path.name
    name = name.removeprefix(".").removesuffix(".pending") if name.endswith(".pending") else name
    return name in (WORKLOAD_FILE, RECORD_FILE, NOTES_FILE, CHOICES_FILE, LOCK_FILE)


def begins_with_hole(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HOLE)) == HOLE


def compression(path: Path) -> str:
    """Return the suffix of the file's compression: by its content, or by its name if it is new."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            return _core.compression_suffix(file.read(6))
    return path.suffix if path.suffix in COMPRESSED_SUFFIXES else ""


def locked(folder: Path) -> contextlib.AbstractContextManager[object]:
    """Keep other tunebook writers out of a folder."""
    import filelock  # slow to import, and only writers need it

    return filelock.FileLock(folder / LOCK_FILE)


def append(*additions: tuple[Path, bytes]) -> None:
    """Add lines to files, each in one write. After an error every file is as it was."""
    with contextlib.ExitStack() as opened, contextlib.ExitStack() as undo:
        for path, lines in additions:
            file = opened.enter_context(path.open("a+b", buffering=0))
            size = file.seek(0, os.SEEK_END)
            undo.callback(file.truncate, size)
            file.seek(max(size - 1, 0))
            rest = lines if file.read(1) in (b"", b"\n") else b"\n" + lines
            with naming(path):
                while rest:  # a short write means the next one raises the cause
                    rest = rest[file.write(rest) :]
        undo.pop_all()


def _pending(path: Path) -> Path:
    return path.with_name(f".{path.name}.pending")


def current_records(workloads: Path, records: Path) -> Path:
    """Return the file whose workload numbers match ``workloads``, even after a crash."""
    half_done = _pending(records).exists() and not _pending(workloads).exists()
    return _pending(records) if half_done else records


def finish_replacing(workloads: Path, records: Path) -> None:
    """Complete or undo a replacement of this pair that a crash cut short. Needs the lock."""
    if current_records(workloads, records) != records:
        _pending(records).replace(records)
    _pending(records).unlink(missing_ok=True)
    _pending(workloads).unlink(missing_ok=True)


class Draft:
    """The new version of a file, written piece by piece."""

    def __init__(self, path: Path, draft: Path, suffix: str) -> None:
        self._path, self._waiting = path, bytearray()
        with naming(path):
            self._writer = _core.Writer(str(draft), suffix)

    def write(self, content: bytes) -> None:
        self._waiting += content
        if len(self._waiting) >= _WRITE_BYTES:
            self._flush()

    def _flush(self) -> None:
        with naming(self._path):
            self._writer.write(bytes(self._waiting))
        self._waiting.clear()

    def finish(self) -> None:
        self._flush()
        with naming(self._path):
            self._writer.finish()


class Replacement:
    """New versions of files, which take their places only once all are written.

    Make it under the lock and before reading the files. Other programs take no lock, so it also
    refuses to replace a file that has changed since.
    ``pair`` is a database's workload and record file, which readers never see out of step.
    """

    def __init__(self, paths: Sequence[Path] = (), pair: tuple[Path, Path] | None = None) -> None:
        self._stamps = {path: stamp(path) for path in (*paths, *(pair or ()))}
        self._pair = pair
        self._drafts: dict[Path, Path] = {}
        self._open: list[Draft] = []

    def __enter__(self) -> "Replacement":
        return self

    def draft(self, path: Path) -> Path:
        """Return an empty file in which to write the new version of ``path``."""
        require_regular(path)
        if path.exists() and not os.access(path, os.W_OK):
            raise TunebookError(
                f"Cannot write {path}: it is read-only. "
                "Change its permissions, or choose another output."
            )
        draft = path.resolve().with_name(f".tunebook-{os.urandom(8).hex()}.tmp")
        with naming(path):
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.touch(exist_ok=False)
        self._drafts[path] = draft
        if path.exists():
            draft.chmod(path.stat().st_mode)
        return draft

    def open(self, path: Path, suffix: str | None = None) -> Draft:
        """Start the new version of ``path``, compressed as ``suffix`` says or else as it is."""
        draft = Draft(path, self.draft(path), compression(path) if suffix is None else suffix)
        self._open.append(draft)
        return draft

    def discard(self) -> None:
        """Leave every file as it is."""
        self._open.clear()
        while self._drafts:
            self._drafts.popitem()[1].unlink(missing_ok=True)

    def write(
        self,
        path: Path,
        lines: Sequence[bytes] = (),
        log: _core.Log | None = None,
        rows: Sequence[int] = (),
        numbers: dict[int, int] | None = None,
    ) -> None:
        """Draft ``lines`` and then ``rows`` of ``log``, compressed as ``path`` is."""
        draft = self.draft(path)
        with naming(path):
            writer = _core.Log() if log is None else log
            writer.write(str(draft), compression(path), lines, rows, numbers or {})

    def __exit__(self, error_type: object, *_: object) -> None:
        try:
            if error_type is None:
                self._commit()
        finally:
            self.discard()

    def _commit(self) -> None:
        for written in self._open:
            written.finish()
        for path, draft in self._drafts.items():
            with naming(path), draft.open("r+b") as file:
                os.fsync(file.fileno())
        for path in self._drafts:
            if path in self._stamps and stamp(path) != self._stamps[path]:
                raise TunebookError(
                    f"{path} changed while it was being rewritten, so it was left as it is. "
                    "Run this again when nothing else is writing to it."
                )
        # What is set aside goes first, so that a crash cannot remove a line from both files.
        order = sorted(self._drafts, key=lambda path: path.suffix != REJECTED_SUFFIX)
        moves = {path: self._drafts[path] for path in order}
        if self._pair and all(path in moves for path in self._pair):
            # Two renames are not one step. The pending names tell a reader which have happened.
            for path in self._pair:
                moves[path] = moves.pop(path).replace(_pending(path))
        for path, draft in moves.items():
            draft.replace(path.resolve())
