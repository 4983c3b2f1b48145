"""Appends to a log and rewrites one, both under its lock."""

import codecs
import contextlib
import errno
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tunebook import _core, _scratch
from tunebook._errors import TunebookError
from tunebook._records import files
from tunebook._records.locks import locked_log
from tunebook._records.rejects import set_aside
from tunebook.compat._table import TITLES, Table


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    _scratch.require_regular(path)
    with locked_log(path):
        yield


def append(path: Path, lines: Sequence[bytes]) -> None:
    with _locked(path):
        is_utf16 = path.exists() and _core.Reader(str(path)).is_utf16
        if not files.compression(path) and not is_utf16:
            files.append((path, b"".join(line + b"\n" for line in lines)))
            return
        # Plain lines at the end of such a file could not be read back.
        with files.Replacement([path]) as replacement:
            held, is_whole = _core.plain_text(path.read_bytes() if path.exists() else b"")
            if not is_whole:
                raise TunebookError(
                    f"Cannot add to {path}: its data breaks off. Run `tunebook repair` on it."
                )
            held = held.removeprefix(codecs.BOM_UTF8).removesuffix(b"\n")
            replacement.write(path, [held, *lines] if held else lines)


def keep_best(
    format: str, source: Path, output: Path, choose: Callable[[Table], Sequence[int]]
) -> int:
    """Replace ``output`` by the chosen rows of ``source`` and of itself, and return how many."""
    if not source.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(source))
    with _locked(output), files.Replacement([output]) as replacement:
        is_in_place = output.exists() and output.samefile(source)
        table = Table(format).read(output if is_in_place else source)
        if output.exists() and not is_in_place:
            table.read(output)
        if output in table.mixed:
            raise TunebookError(
                f"{output} holds more than {TITLES[format]} records, and the others would be "
                "lost. Choose another output, or use `tunebook distill`."
            )
        rows = choose(table)
        replacement.write(output, log=table.log, rows=rows)
        malformed = [bad.line for bad in table.malformed if Path(bad.file) == output]
        set_aside(replacement, output, table.log.damaged_lines(str(output)) + malformed)
    return len(rows)
