"""Keeps whatever a rewrite takes out of a log, in a file beside it."""

import itertools
import shutil
from collections.abc import Collection
from pathlib import Path

from tunebook._records import files
from tunebook._records.lines import Lines


class Rejects:
    """Adds to ``NAME.rejected``, as a part of the replacement of the log ``NAME``."""

    def __init__(self, replacement: files.Replacement, log: Path) -> None:
        self._replacement, self._log = replacement, log
        self._draft: files.Draft | None = None
        #: The files that were added to or made.
        self.paths: list[Path] = []

    def add(self, text: bytes, ends_line: bool = True) -> None:
        if self._draft is None:
            self._draft = self._start()
        self._draft.write(text)
        if ends_line:
            self._draft.write(b"\n")

    def _start(self) -> files.Draft:
        path = self._log.with_name(self._log.name + files.REJECTED_SUFFIX)
        self.paths.append(path)
        # Never compressed: damaged bytes can begin like compressed data by chance.
        draft, earlier = self._replacement.open(path, suffix=""), b"\n"
        if path.exists():
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    draft.write(earlier := chunk)
        if not earlier.endswith(b"\n"):
            draft.write(b"\n")
        return draft

    def add_original(self) -> None:
        """Copy a log whose compressed data breaks off. A recovery tool may unpack the rest."""
        path = original_name(self._log)
        self.paths.append(path)
        shutil.copyfile(self._log, self._replacement.draft(path))


def original_name(log: Path) -> Path:
    """Return a name for a copy of ``log`` that no earlier copy has."""
    labels = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (f"{log.name}.original{label}{files.REJECTED_SUFFIX}" for label in labels)
    return next(path for path in map(log.with_name, names) if not path.exists())


def set_aside(replacement: files.Replacement, log: Path, numbers: Collection[int]) -> list[Path]:
    """Keep the numbered lines of a log that is to be rewritten without them, and return where."""
    if not numbers:
        return []
    wanted, last = set(numbers), max(numbers)
    lines, rejects = Lines(log), Rejects(replacement, log)
    for piece in lines:
        if piece.number > last:
            break
        if piece.number in wanted:
            rejects.add(piece.text, piece.ends_line)
    if lines.is_cut_short:
        rejects.add_original()
    return rejects.paths
