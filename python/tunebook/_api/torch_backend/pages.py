"""Learns from Linux which pages of this process's memory have been written to.

The pages are write-protected through a userfaultfd in its asynchronous mode. The first write to one
just clears its mark, with no signal or thread involved, and ``PAGEMAP_SCAN`` reads the marks. This
needs Linux 6.7, and a sandbox may forbid it. The functions then raise ``OSError``.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import platform
import struct
import sys
from pathlib import Path

PAGE = mmap.PAGESIZE

_SYS_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_UFFD_USER_MODE_ONLY, _UFFD_API = 1, 0xAA
_UFFD_FEATURE_WP_UNPOPULATED, _UFFD_FEATURE_WP_ASYNC = 1 << 13, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_REGISTER_MODE_WP = 0xC018AA3F, 0xC020AA00, 2
_PAGEMAP_SCAN, _PM_SCAN_WP_MATCHING, _PM_SCAN_CHECK_WPASYNC = 0xC0606610, 1, 2
_PAGE_IS_WRITTEN, _MADV_POPULATE_WRITE = 2, 23
_SCAN_ARGUMENTS = struct.Struct("12Q")

libc = ctypes.CDLL(None, use_errno=True)
#: A scan reports its first run of written pages here. Only their count is used.
_region = (ctypes.c_uint64 * 3)()


@functools.cache
def _descriptors() -> tuple[int, int]:
    """Return the userfaultfd and the page map, which stay open."""
    if sys.platform != "linux" or platform.machine() not in _SYS_USERFAULTFD:
        raise OSError(errno.ENOSYS, "pages can be watched only on Linux")
    faults = libc.syscall(_SYS_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _UFFD_USER_MODE_ONLY)
    if faults < 0:
        raise OSError(ctypes.get_errno(), "userfaultfd")
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(os.close, faults)
        features = _UFFD_FEATURE_WP_ASYNC | _UFFD_FEATURE_WP_UNPOPULATED
        fcntl.ioctl(faults, _UFFDIO_API, struct.pack("3Q", _UFFD_API, features, 0))
        page_map = os.open("/proc/self/pagemap", os.O_RDONLY)
        on_failure.pop_all()
    return faults, page_map


# A child's copies of the descriptors would still describe its parent's memory.
os.register_at_fork(after_in_child=_descriptors.cache_clear)


def watch(start: int, end: int) -> bool:
    """Watch whole pages from now on. Return whether any was unwatched, or had been written to."""
    faults, _ = _descriptors()
    _make_private(start, end)
    mode = _UFFDIO_REGISTER_MODE_WP
    fcntl.ioctl(faults, _UFFDIO_REGISTER, struct.pack("4Q", start, end - start, mode, 0))
    was_written = is_written(start, end)
    _scan(start, end, _PM_SCAN_WP_MATCHING, 0)
    return was_written


def is_written(start: int, end: int) -> bool:
    """Tell whether any page has been written to since ``watch``."""
    return _scan(start, end, 0, 1) > 0


def _scan(start: int, end: int, flags: int, regions: int) -> int:
    output = (ctypes.addressof(_region), 1, 1) if regions else (0, 0, 0)
    wanted = 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN
    header = _SCAN_ARGUMENTS.size, flags | _PM_SCAN_CHECK_WPASYNC, start, end, 0
    arguments = bytearray(_SCAN_ARGUMENTS.pack(*header, *output, *wanted))
    count: int = fcntl.ioctl(_descriptors()[1], _PAGEMAP_SCAN, arguments)
    return count


def _make_private(start: int, end: int) -> None:
    """See that the pages can change only by a write through these addresses."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        low, high = (int(address, 16) for address in addresses.split(b"-"))
        if (low := max(low, start)) >= (high := min(high, end)):
            continue
        if not permissions.endswith(b"p"):
            raise OSError(errno.EINVAL, "another process may write to shared memory")
        # A checkpoint that is mapped would follow writes to its file, until its pages are copied.
        span = ctypes.c_void_p(low), ctypes.c_size_t(high - low)
        if int(inode) and libc.madvise(*span, _MADV_POPULATE_WRITE):
            raise OSError(ctypes.get_errno(), "madvise")
