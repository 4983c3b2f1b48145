"""Writes a checksum into a library, and refuses a file that is damaged before any of it runs.

The checksum is the library's GNU build id, which every linker can make room for and loaders ignore.
It lies in the first page, so it outlasts a zeroed tail. A library without one is an older one or
another tool's, and only its tables are checked.
"""

import hashlib
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._runtime.threads import usable_cores

MAGIC = b"\x7fELF"
_MARK = b"tnb1"
# After the mark: the hash of all that is loaded, then the low halves of the file's length and of
# the hash of the rest. `strip` rewrites the rest, so that counts only while the length is the same.
_CHECKSUM = struct.Struct("<QII")
_HALF = 2**32
#: Has the linker leave room for ``add_checksum``.
LINKER_FLAG = f"-Wl,--build-id=0x{(_MARK + bytes(_CHECKSUM.size)).hex()}"

_PAGE_BYTES, _HEADER_BYTES = 4096, 64
# More threads than this only wait for memory.
_MOST_THREADS = 8
_LOAD, _NOTE, _STRING_TABLE = 1, 4, 3


class DamageError(TunebookError):
    """The message is only the cause, such as "it is cut short"."""


@dataclass(frozen=True)
class Layout:
    """Where the parts of an ELF file are."""

    size: int
    #: The first page, as it was when the rest of this was read.
    head: bytes
    #: The end of all that the system's loader maps.
    loaded_end: int
    #: The header's bytes that describe the table of sections, which ``strip`` changes.
    section_fields: tuple[slice, slice]

    @property
    def checksum_offset(self) -> int | None:
        note = b"GNU\0" + _MARK
        return self.head.index(note) + len(note) if note in self.head else None


def machine_of(head: bytes) -> int:
    return int.from_bytes(head[18:20], "little" if head[5] == 1 else "big")


def read_layout(file: int) -> Layout:
    """Read the tables of an open ELF file. Raise if they are not whole."""
    size, head = os.fstat(file).st_size, os.pread(file, _PAGE_BYTES, 0)
    if len(head) < _HEADER_BYTES:
        raise DamageError(f"it is cut short, at {size} bytes")
    order, is_wide = "<" if head[5] == 1 else ">", head[4] == 2
    header, segment = ("32xQQ6x5H", "I4xQ16xQ") if is_wide else ("28xII6x5H", "II8xI")
    segments, sections, segment_bytes, segment_count, section_bytes, section_count, names = (
        struct.unpack_from(order + header, head)
    )

    def read(form: str, offset: int) -> tuple[int, ...]:
        length = struct.calcsize(order + form)
        data = os.pread(file, length, min(offset, size))
        if len(data) < length:
            raise DamageError("its tables are damaged")
        return struct.unpack(order + form, data)

    # A linker puts the table of sections last, so this finds a lost, zeroed or shifted tail.
    if size < (whole := sections + section_bytes * section_count):
        raise DamageError(f"it is cut short, at {size} of {whole} bytes")
    if section_count and read("4xI", sections + section_bytes * names) != (_STRING_TABLE,):
        raise DamageError("its end is damaged")
    parts = [read(segment, segments + n * segment_bytes) for n in range(segment_count)]
    end = max((start + length for kind, start, length in parts if kind == _LOAD), default=0)
    # A hole over the checksum must not make the library pass for an older one.
    notes = [start for kind, start, length in parts if kind == _NOTE and length]
    if not 0 < end <= size or any(read("12xI", start) == (0,) for start in notes):
        raise DamageError("its tables are damaged")
    fields = (slice(40, 48), slice(60, 64)) if is_wide else (slice(32, 36), slice(48, 52))
    return Layout(size, head, end, fields)


def add_checksum(path: Path) -> None:
    """Fill in the checksum of a library, if it was linked with ``LINKER_FLAG``."""
    with path.open("r+b") as file:
        layout = read_layout(file.fileno())
        if (offset := layout.checksum_offset) is not None:
            file.seek(offset)
            file.write(_CHECKSUM.pack(*_checksum(file.fileno(), layout, None)))


def verify(file: int, layout: Layout, copy: int | None = None) -> str:
    """Read a whole library, into ``copy`` if that is given, and return a name for its content."""
    loaded, size, rest = found = _checksum(file, layout, copy)
    if (offset := layout.checksum_offset) is not None:
        stored = _CHECKSUM.unpack_from(layout.head, offset)
        if loaded != stored[0] or (size == stored[1] and rest != stored[2]):
            raise DamageError("it is damaged, as its checksum shows")
    return _CHECKSUM.pack(*found).hex()


def _checksum(file: int, layout: Layout, copy: int | None) -> tuple[int, int, int]:
    split, threads = min(len(layout.head), layout.loaded_end), min(usable_cores(), _MOST_THREADS)
    head, section_fields = bytearray(layout.head[:split]), b""
    if copy is not None:
        os.pwrite(copy, head, 0)
    if (offset := layout.checksum_offset) is not None:
        head[offset : offset + _CHECKSUM.size] = bytes(_CHECKSUM.size)
    for field in layout.section_fields:
        section_fields += head[field]
        head[field] = bytes(field.stop - field.start)

    def hashed(first: bytes, start: int, end: int) -> int:
        then = _core.checksum(file, start, end, copy, threads).to_bytes(8, "little")
        return int.from_bytes(hashlib.blake2b(first + then, digest_size=8).digest(), "little")

    loaded = hashed(bytes(head), split, layout.loaded_end)
    rest = hashed(section_fields, layout.loaded_end, layout.size)
    return loaded, layout.size % _HALF, rest % _HALF
