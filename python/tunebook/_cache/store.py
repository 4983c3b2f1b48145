"""A folder of libraries, each named by a key: private, shared by processes, and bounded in size.

An entry is ``KEY.json``, with notes, and usually ``KEY.so``. The notes are put in place last and
removed first, and their time of change is the entry's last use. Reading takes no lock.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
import re
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tunebook import _core, _scratch
from tunebook._errors import TunebookError
from tunebook._runtime.library import open_ours
from tunebook._runtime.model import Model

Notes = dict[str, Any]
Result = TypeVar("Result")

FOLDER_VARIABLE, SIZE_VARIABLE = "TUNEBOOK_CACHE_DIR", "TUNEBOOK_CACHE_SIZE"
_USUAL_SIZE = "10GB"
_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
# No other file is ever removed, since the folder may be one that the user chose.
_OURS = re.compile(r"([0-9a-f]{32})\.(json|so)")
# The lines of /proc/cpuinfo from which LLVM names a processor.
_PROCESSOR = re.compile(r"^(?:vendor_id|cpu family|model|CPU (?:implementer|part))\s*:.*", re.M)


@dataclass(frozen=True)
class Entry:
    key: str
    #: The file may not exist: an entry can be notes alone.
    library: Path
    notes: Notes
    bytes: int
    #: When it was last used, in seconds since 1970.
    used_at: float

    def load(self, threads: int) -> Model:
        """The cache never writes into a file, so the library needs no copy."""
        return Model(*open_ours(self.library, in_place=True), threads)


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def toolchain() -> tuple[object, ...]:
    """Return what every library depends on: the compiler's versions, and this processor."""
    packages = map(importlib.metadata.version, ("apache-tvm", "apache-tvm-ffi", "onnx"))
    processor: object = platform.platform()
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as file:
        processor = sorted(set(_PROCESSOR.findall(file.read(2**12)))), platform.libc_ver()
    return _core.__version__, *packages, platform.machine(), processor, _core.missing_features()


def database_state(db: Path | None) -> list[object]:
    """Return what changes whenever a tuning database does."""
    records = sorted(db.resolve().glob("*.json*")) if db else []
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in records]


class Cache:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        """Makes the folder if need be."""
        self.limit_bytes = _limit()
        chosen = folder or os.environ.get(FOLDER_VARIABLE)
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        self.folder = Path(chosen or Path(home, "tunebook")).absolute()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = self.folder.stat()
        if chosen and (found.st_uid != os.geteuid() or found.st_mode & 0o022):
            self.folder = self.folder / f"tunebook-{os.geteuid()}"
            self.folder.mkdir(mode=0o700, exist_ok=True)
            found, chosen = self.folder.lstat(), None
        # A library is code, and holds the model's weights.
        if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
            raise TunebookError(
                f"the cache {self.folder} is not this user's folder. Set {FOLDER_VARIABLE} to one."
            )
        if not chosen and found.st_mode & 0o077:
            self.folder.chmod(0o700)

    def fetch(
        self, key: str, make: Callable[[Path], Notes], read: Callable[[Entry], Result]
    ) -> Result:
        """Return ``read(entry)``, after making the entry if it is missing or cannot be read.

        ``make`` may write a library to the path that it is given. Of all the processes that want
        one key, only one makes it, and the others wait.
        """
        with contextlib.suppress(TunebookError, OSError):
            return read(self._use(key))
        with _scratch.exclusive(self._lock(key)):
            with contextlib.suppress(TunebookError, OSError):
                return read(self._use(key))
            with _scratch.Folder(self.folder) as scratch:
                notes = make(library := scratch / f"{key}.so")
                (draft := library.with_suffix(".json")).write_text(json.dumps(notes), "utf-8")
                self._remove(key)
                for file in filter(Path.exists, (library, draft)):
                    file.chmod(0o600)
                    file.replace(self.folder / file.name)
            if (self.folder / library.name).exists():
                self._trim()
            return read(self._use(key))

    def entries(self) -> list[Entry]:
        """Return the entries, the most recently used first."""
        found = []
        for key, files in self._files().items():
            notes: Notes = {}
            with contextlib.suppress(TunebookError, OSError):
                notes = self._notes(key)
            found.append(Entry(key, self.folder / f"{key}.so", notes, *_usage(files)))
        return sorted(found, key=lambda entry: entry.used_at, reverse=True)

    def clear(self) -> list[Entry]:
        """Remove every entry that is not being made, and return those. Loaded models go on."""
        _scratch.sweep(self.folder)
        return [entry for entry in self.entries() if self._drop(entry.key)]

    def _use(self, key: str) -> Entry:
        notes, path = self._notes(key), self.folder / f"{key}.json"
        with contextlib.suppress(OSError):  # a cache in a container's image may be read-only
            os.utime(path)
        files = [file.stat() for file in (path, path.with_suffix(".so")) if file.exists()]
        return Entry(key, path.with_suffix(".so"), notes, *_usage(files or [path.stat()]))

    def _notes(self, key: str) -> Notes:
        try:
            return dict(json.loads((self.folder / f"{key}.json").read_bytes()))
        except (ValueError, TypeError) as error:
            raise TunebookError(f"the cache's entry {key} is damaged") from error

    def _files(self) -> dict[str, list[os.stat_result]]:
        files: dict[str, list[os.stat_result]] = {}
        for path in self.folder.iterdir():
            if match := _OURS.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    found = path.stat()
                    files.setdefault(match[1], []).append(found)
        return files

    def _trim(self) -> None:
        """Drop the least recently used entries. The new one stays, as its lock is held."""
        usage = {key: _usage(files) for key, files in self._files().items()}
        excess = sum(size for size, _ in usage.values()) - self.limit_bytes
        for key in sorted(usage, key=lambda key: usage[key][1]):
            if excess > 0 and self._drop(key):
                excess -= usage[key][0]

    def _drop(self, key: str) -> bool:
        with contextlib.suppress(BlockingIOError), _scratch.exclusive(self._lock(key), waits=False):
            self._remove(key)
            return True
        return False

    def _remove(self, key: str) -> None:
        for suffix in ("json", "so"):
            (self.folder / f"{key}.{suffix}").unlink(missing_ok=True)

    def _lock(self, key: str) -> Path:
        return self.folder / f"{_scratch.PREFIX}{key}.lock"


def _usage(files: list[os.stat_result]) -> tuple[int, float]:
    return sum(file.st_size for file in files), max(file.st_mtime for file in files)


def _limit() -> int:
    text = os.environ.get(SIZE_VARIABLE) or _USUAL_SIZE
    if not (match := re.fullmatch(r"(\d+\.?\d*)\s*([KMGT]?)B?", text.strip().upper())):
        raise TunebookError(f"{SIZE_VARIABLE} is {text!r}, which is no size such as 500MB or 20GB")
    return int(float(match[1]) * _UNITS[match[2]])
