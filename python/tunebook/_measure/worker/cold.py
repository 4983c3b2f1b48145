"""Times a kernel with its weights evicted from the caches, as they would be in its model.

A model reads all its other weights between two calls of a kernel. To imitate that, each call takes
its weights from the next part of an *arena* as large as the model's working set. The values are
random, which does not affect the time.
"""

import functools
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm

from tunebook._runtime.arguments import Array
from tunebook._runtime.inputs import random_array

_LINE_BYTES, _PATTERN_BYTES = 64, 2**20
# An arena up to this size may fit in the last-level cache, as its model would.
_CACHED_BYTES = 48 * 2**20


class Arena:
    def __init__(self, dtype: str, size: int) -> None:
        patterns = size // _PATTERN_BYTES + 1
        # NumPy would ask for huge pages, which a model's weights do not get.
        memory = mmap.mmap(-1, patterns * _PATTERN_BYTES, mmap.MAP_PRIVATE)
        self.values: Array = np.frombuffer(memory, dtype)
        rows = self.values.reshape(patterns, -1)
        rows[:] = random_array(np.random.default_rng(0), rows.shape[1:], dtype, low=0.125)
        self._next = 0

    def rewind(self) -> None:
        """Bring a small arena back into the caches, since builds have evicted it."""
        if self.values.nbytes <= _CACHED_BYTES:
            self.values.view(np.uint8)[::_LINE_BYTES].max()
            self._next = 0

    def take(self, shape: Sequence[int]) -> Any:
        """Return the least recently used part, as a tensor of this shape."""
        size, line = math.prod(shape), _LINE_BYTES // self.values.itemsize
        start = self._next if self._next + size <= self.values.size else 0
        self._next = start + -(-size // line) * line
        return tvm.runtime.from_dlpack(self.values[start : start + size].reshape(tuple(shape)))


arena_of = functools.lru_cache(maxsize=4)(Arena)
