"""Temporary files and folders that a killed process does not leave behind for good.

Each is locked for as long as it is in use, and the system drops a lock however its process ends.
So whatever has our prefix and no lock is abandoned, and ``sweep`` removes it.
"""

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from tunebook._errors import TunebookError

PREFIX = ".tunebook-scratch-"
# A folder's lock is on a file inside it, since NFS does not tell other machines of one on a folder.
_LOCK = ".lock"


def is_still_at(path: Path, descriptor: int) -> bool:
    """Return whether ``path`` names the file that was opened, and not a later one or none."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except (FileNotFoundError, NotADirectoryError):
        return False


def hold(path: Path, lock: int = fcntl.LOCK_SH, *, must_own: bool = False) -> int:
    """Open or make a file, and lock it until the returned descriptor is closed."""
    while True:
        with contextlib.ExitStack() as undo:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            undo.callback(os.close, descriptor)
            if must_own and os.fstat(descriptor).st_uid != os.geteuid():
                raise PermissionError(f"{path} is another user's")
            fcntl.flock(descriptor, lock)
            if is_still_at(path, descriptor):  # or else it was swept before we had the lock
                undo.pop_all()
                return descriptor


@contextlib.contextmanager
def exclusive(lock: Path, *, waits: bool = True) -> Iterator[None]:
    """Keep other threads and processes out. Unless it ``waits``, it may raise BlockingIOError."""
    descriptor = hold(lock, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB), must_own=True)
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile has the descriptor too
        os.close(descriptor)


def sweep(parent: Path) -> None:
    """Remove the abandoned files and folders in ``parent``."""
    for path in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):  # it is in use, gone, or another user's
            is_folder = stat.S_ISDIR(path.lstat().st_mode)
            descriptor = hold(path / _LOCK if is_folder else path, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                shutil.rmtree(path, ignore_errors=True) if is_folder else path.unlink()
            finally:
                os.close(descriptor)
            if is_folder:
                path.rmdir()  # NFS keeps a folder while a file in it is open


class Folder:
    """A new folder, which is removed after a ``with`` block, or else with this object."""

    def __init__(self, parent: Path | None = None) -> None:
        parent = Path(parent or tempfile.gettempdir())
        sweep(parent)
        lock = contextlib.ExitStack()
        while True:
            self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
            # On a file system that has no locks, nothing is swept either.
            with contextlib.suppress(OSError):
                lock.callback(os.close, hold(self.path / _LOCK))
            if self.path.exists():  # or else it was swept before we had the lock
                break
        self._remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self._remove()


def _remove(folder: Path, lock: contextlib.ExitStack, maker: int) -> None:
    lock.close()
    if os.getpid() == maker:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)


def require_regular(path: Path) -> None:
    """Refuse an output such as a device or a pipe, which a new file must not replace."""
    if path.exists() and not path.is_file():
        raise TunebookError(
            f"Cannot write {path}: it is not a regular file. Choose another output."
        )


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Make an error name the file that the user knows, and not a draft or a lock."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft's path. Once on disk, the draft takes the place and the mode of ``path``.

    After an error or a crash, ``path`` is the old file or the new one, whole.
    """
    require_regular(path)
    with naming(path):
        scratch = Folder(path.parent)
    with scratch as folder:
        yield (draft := folder / f"draft-{path.name[-100:]}")
        with naming(path), draft.open("rb") as file:
            with contextlib.suppress(FileNotFoundError):
                _copy_access(path.stat(), file.fileno())
            os.fsync(file.fileno())
            draft.replace(path)


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    """A mode such as 640 lets a service read the file only while it has the same group."""
    for owners in (-1, old.st_gid), (old.st_uid, -1):
        with contextlib.suppress(OSError):  # only root may give a file away
            os.fchown(descriptor, *owners)
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
