"""Keeps PyTorch from being imported in tunebook's own helper processes."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def without_torch() -> Iterator[None]:
    """Hide PyTorch while TVM is imported. It can still be imported afterwards.

    tvm-ffi imports PyTorch if it is installed, which takes 5 to 10 s, only to pass its tensors
    faster. The user's own process may want that speed, so never use this there.
    """
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]
