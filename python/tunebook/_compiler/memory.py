"""Gives freed memory back to the system between the steps that copy a model's weights."""

import ctypes


def release_freed_memory() -> None:
    """GNU libc keeps freed blocks of up to 32 MB, and cannot use them for a larger one."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
