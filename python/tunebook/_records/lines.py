"""Goes through a file line by line, whatever its compression, in little memory."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tunebook import _core

_STEP_BYTES = 1 << 20


class Piece(NamedTuple):
    """A line without its ending, or a part of a line that is too long to hold."""

    number: int  # of the line, from 1
    text: bytes
    starts_line: bool = True
    ends_line: bool = True


class _Unpacked(io.RawIOBase):
    def __init__(self, reader: _core.Reader) -> None:
        self._reader = reader

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        text = self._reader.read(len(buffer))
        buffer[: len(text)] = text
        return len(text)


class Lines:
    """The pieces of one file, which need not exist. Only a damaged line comes in several."""

    def __init__(self, path: Path) -> None:
        self._path = path
        #: These two are known at the end: whether the file was whole lines of bare UTF-8, and
        #: whether its compressed data broke off.
        self.is_plain = True
        self.is_cut_short = False

    def __iter__(self) -> Iterator[Piece]:
        if not self._path.exists():
            return
        reader = _core.Reader(str(self._path))
        with io.BufferedReader(_Unpacked(reader), _STEP_BYTES) as file:
            for number, start in enumerate(iter(lambda: file.readline(_STEP_BYTES), b""), 1):
                if start.endswith(b"\n"):
                    yield Piece(number, self._bare(start))
                else:
                    yield from self._long_line(number, start, file)
        self.is_plain &= not reader.is_utf16
        self.is_cut_short = reader.is_cut_short

    def _bare(self, line: bytes) -> bytes:
        text = line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
        if len(text) + 1 != len(line) or not line.endswith(b"\n"):
            self.is_plain = False
        return text

    def _long_line(self, number: int, step: bytes, file: io.BufferedIOBase) -> Iterator[Piece]:
        held, starts_line = bytearray(step), True
        while step and not step.endswith(b"\n"):
            # No record has a zero byte, so a cut after one goes through no record.
            cut = held.rfind(0, len(held) - len(step)) + 1
            if not cut and len(held) > _core.line_limit(bytes(held[:16])):
                cut = len(held)
            if cut:
                text = bytes(memoryview(held)[:cut])
                del held[:cut]
                yield Piece(number, text, starts_line, ends_line=False)
                starts_line = False
            step = file.readline(_STEP_BYTES)
            held += step
        yield Piece(number, self._bare(bytes(held)), starts_line)
