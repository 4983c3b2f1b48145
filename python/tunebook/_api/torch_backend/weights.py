"""Notices a change to weights that have been compiled into a library."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_SAMPLES = 8


class Snapshot:
    """The state of some tensors, in a form that is quick to compare in every call.

    PyTorch counts a tensor's changes, but not those made through ``.data`` or NumPy. So a few of
    its values are compared too, which finds any change to the tensor as a whole.
    """

    def __init__(self, weights: Sequence[Any]) -> None:
        self._samples = [_sample(weight.detach().numpy()) for weight in weights]
        self._is_counted = [not weight.is_inference() for weight in weights]
        self._state = self._read(weights)

    def matches(self, weights: Sequence[Any]) -> bool:
        return self._read(weights) == self._state

    def _read(self, weights: Sequence[Any]) -> list[tuple[int, int, bytes]]:
        rows = zip(weights, self._is_counted, self._samples, strict=True)
        return [
            (weight.data_ptr(), is_counted and weight._version, sample.tobytes())
            for weight, is_counted, sample in rows
        ]


def _sample(array: Any) -> Any:
    """Return a view of values from all over the array."""
    values = np.ravel(array, order="K")
    if not np.may_share_memory(values, array):  # it has gaps, so flattening made a copy
        return array[tuple(slice(None, None, max(1, size // 2)) for size in array.shape)]
    return values[:: values.size // _SAMPLES | 1]
