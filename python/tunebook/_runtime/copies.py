"""Keeps the copy of a library that is really loaded, so that the user's file may be written over.

No way of mapping a file outlasts `cp`, which cuts it to nothing first. A copy is named by its
content, so all of a user's processes map one file and share its pages. The last of them removes it.
A lease on the user's file would need its owner's rights.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from tunebook import _scratch

#: Writes the whole library to a descriptor, or raises.
Fill = Callable[[int], None]


def held_copy(content: str, size: int, fill: Fill, release: contextlib.ExitStack) -> Path:
    """Return the path of a copy, which stays until ``release`` is closed."""
    for find_folder in tempfile.gettempdir, lambda: "/dev/shm":
        # A hardened system may have no folder that is writable, has room and lets code run.
        with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
            folder = Path(find_folder())
            if not os.statvfs(folder).f_flag & os.ST_NOEXEC:
                path = folder / f"{_scratch.PREFIX}{os.geteuid()}-{content}.so"
                _share(path, size, fill, attempt)
                release.push(attempt.pop_all())
                return path
    descriptor = os.memfd_create("tunebook")
    release.callback(os.close, descriptor)
    fill(descriptor)
    return Path(f"/proc/self/fd/{descriptor}")


def _share(path: Path, size: int, fill: Fill, release: contextlib.ExitStack) -> None:
    # Processes that start together wait for one copy, and do not write one each.
    with _scratch.exclusive(path.with_suffix(".lock")):
        # A copy that no process holds may be one that a crash left unfinished.
        _scratch.sweep(path.parent)
        release.callback(_scratch.sweep, path.parent)
        descriptor = _scratch.hold(path, must_own=True)
        release.callback(os.close, descriptor)
        if os.fstat(descriptor).st_size != size:
            try:
                fill(descriptor)
            except BaseException:
                path.unlink()  # before the next maker can take it for a whole one
                raise
