"""Notices any change to weights that have been compiled into a library.

PyTorch's count of a tensor's changes misses those made through ``.data`` or NumPy, by a fused
optimiser, or in inference mode. So every byte is guarded: whole pages are watched for writes, and
the rest is compared with a copy. Where pages cannot be watched, all is compared.
"""

import ctypes
import hashlib
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from tunebook._api.torch_backend import pages

#: Fewer bytes are compared sooner than Linux can be asked about them.
_FEWEST_WATCHED = 32 << 10

_compare = ctypes.PyDLL(None).memcmp  # which keeps the GIL, since most calls are short
_compare.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t


class Snapshot:
    """The state of some tensors, in a form that is quick to compare in every call.

    It does not keep the tensors alive. With ``is_trusting``, it goes by PyTorch's counts alone.
    """

    def __init__(self, weights: Sequence[Any], is_trusting: bool = False) -> None:
        # PyTorch itself guards the types, the sizes and the strides.
        self._addresses = [weight.data_ptr() for weight in weights]
        self._parts = [[_Counted(w)] if is_trusting else _parts_of(w) for w in weights]

    def changed(self, weights: Sequence[Any]) -> list[int]:
        """Return the numbers of the weights that differ now."""
        found = []
        with _lock:
            for number, weight in enumerate(weights):
                # The memory of a weight that has moved may have been freed, and must not be read.
                is_same = weight.data_ptr() == self._addresses[number]
                for part in self._parts[number]:
                    is_same = is_same and part.is_same(weight)
                if not is_same:
                    found.append(number)
        return found


def _parts_of(weight: Any) -> list[Any]:
    if not weight.numel():
        return []
    last = sum((size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True))
    start = weight.data_ptr()
    end = start + (last + 1) * weight.element_size()
    low, high = start + -start % pages.PAGE, end - end % pages.PAGE
    if high - low >= _FEWEST_WATCHED and not weight.is_pinned():  # a GPU's writes leave no mark
        try:
            with _lock:
                middle = _Watched(low, high)
        except OSError:
            pass
        else:
            return [middle, *(_Copied(a, b) for a, b in ((start, low), (high, end)) if a < b)]
    return [_Copied(start, end)]


def _memory(start: int, end: int) -> Any:
    return (ctypes.c_char * (end - start)).from_address(start)


class _Counted:
    def __init__(self, weight: Any) -> None:
        self._count = None if weight.is_inference() else weight._version

    def is_same(self, weight: Any) -> bool:
        return self._count is None or self._count == weight._version


class _Copied:
    def __init__(self, start: int, end: int) -> None:
        self._start, self._size, self._copy = start, end - start, bytes(_memory(start, end))

    def is_same(self, _: Any) -> bool:
        return not _compare(self._start, self._copy, self._size)


class _Watched:
    """Whole pages. A digest tells whether a write to them has changed anything."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self._watch()
        self._digest, self.is_doubted = self._read(), False
        _watched.add(self)

    def is_same(self, _: Any) -> bool:
        try:
            if not (self.is_doubted or pages.is_written(self.start, self.end)):
                return True
        except OSError:
            pass  # the pages are no longer watched, as in a forked child
        try:
            self._watch()
        except OSError:
            return self._read() == self._digest
        self.is_doubted = self._read() != self._digest
        return not self.is_doubted

    def _watch(self) -> None:
        """Watching anew clears the marks that the other watchers of these pages go by."""
        self.is_doubted = True  # until the digest has been compared
        if pages.watch(self.start, self.end):
            for other in _watched:
                other.is_doubted |= other.start < self.end and self.start < other.end

    def _read(self) -> bytes:
        return hashlib.sha256(_memory(self.start, self.end)).digest()


_lock = threading.Lock()
_watched = weakref.WeakSet[_Watched]()
