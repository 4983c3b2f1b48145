"""Makes the writers of one log take turns."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from tunebook import _scratch
from tunebook._records import files
from tunebook._records.sources import source_of


def locked_log(path: Path) -> contextlib.AbstractContextManager[object]:
    """Keep other tunebook writers from a log, by whatever link they name it."""
    real = path.resolve()
    if files.is_database_file(real) or (real.is_file() and source_of(real).workloads):
        return files.locked(real.parent)
    return locked_name(real)


def name_lock(path: Path) -> Path:
    """Return the file that exists while someone holds ``locked_name(path)``."""
    real = path.resolve()
    return real.parent / f".{real.name[:100]}.lock"


@contextlib.contextmanager
def locked_name(path: Path) -> Iterator[None]:
    """Lock a name, whether it is a file's, a folder's or nothing's yet.

    The lock cannot be on the log itself, which is replaced. Unlike a database's lock, this one is
    removed afterwards, so that users' folders do not fill with hidden files.
    """
    lock = name_lock(path)
    while True:
        with _scratch.naming(path):
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = lock.open("ab")
        with file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # The last holder removed the file that we waited on, and a newcomer may hold a new one.
            if _scratch.is_still_at(lock, file.fileno()):
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        lock.unlink()
                return
