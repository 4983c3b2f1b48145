"""Follows a file that others append to, reading each byte once."""

import os
import weakref
from pathlib import Path

from tunebook import _core, _scratch

# How much of what was read is compared again, to notice a file that was rewritten in place.
_WITNESS_BYTES = 4096


class Follower:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines = 0  # kept by the caller, who parses them
        self.is_plain = True  # whether what was read is whole lines of bare UTF-8
        self._size = 0
        self._modified_ns = 0
        self._witness = b""
        try:
            # While it is open, no later file can be given this one's inode number.
            self._descriptor: int | None = os.open(path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            self._descriptor = None
        else:
            weakref.finalize(self, os.close, self._descriptor)

    def is_replaced(self) -> bool:
        """Return whether the path now names another file than the one being followed."""
        if self._descriptor is None:
            return self.path.exists()
        return not _scratch.is_still_at(self.path, self._descriptor)

    def read(self) -> bytes | None:
        """Return what was added since the last call, or None if the file must be read anew."""
        if self.is_replaced():
            return None
        if self._descriptor is None:
            return b""
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) == (self._size, self._modified_ns):
            return b""
        if self._size and (status.st_size <= self._size or not self.is_plain):
            return None
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            file.seek(self._size - len(self._witness))
            if file.read(len(self._witness)) != self._witness:
                return None
            added = file.read(status.st_size - self._size)
        if added:
            is_encoded = b"\0" in added[:4] or _core.compression_suffix(added[:6])
            has_mark = added.startswith(b"\xef\xbb\xbf")
            self.is_plain = added.endswith(b"\n") and not is_encoded and not has_mark
        self._size += len(added)
        self._modified_ns = status.st_mtime_ns
        self._witness = (self._witness + added[-_WITNESS_BYTES:])[-_WITNESS_BYTES:]
        return added
