"""The arrays that a caller wants a model's outputs in."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array
from tunebook._runtime.dtypes import from_dlpack, numpy_dtype
from tunebook._runtime.signature import TensorInfo, shape_text


class Destinations:
    """Kernels write straight into an array where they can. Any other gets a copy of its output."""

    def __init__(self, out: Any, outputs: Sequence[TensorInfo], inputs: Sequence[Array]) -> None:
        by_name = {output.name: output for output in outputs}
        listed = f"the model gives {', '.join(by_name) or 'no names for its outputs'}"
        if not isinstance(out, Mapping):
            ordered = out if isinstance(out, list | tuple) else [out]
            if len(ordered) != len(outputs):
                raise TunebookError(f"out needs one array for each output; {listed}")
            out = dict(zip(by_name, ordered, strict=True))
        if unknown := [name for name in out if name not in by_name]:
            raise TunebookError(f"there is no output {unknown[0]!r}; {listed}")
        self._arrays = {name: _writable(value, by_name[name]) for name, value in out.items()}
        for (first, a), (second, b) in itertools.combinations(self._arrays.items(), 2):
            if np.shares_memory(a, b):
                raise TunebookError(f"the arrays for {first!r} and {second!r} overlap")
        #: For each output, the address and the bytes that kernels may write, or zeros.
        self.places = [_place(self._arrays.get(name), inputs) for name in by_name]

    def filled(self, results: dict[str, Array]) -> dict[str, Array]:
        for name, array in self._arrays.items():
            _require_fit(array, name, results[name].shape, results[name].dtype)
        for name, array in self._arrays.items():
            np.copyto(array, results[name])  # it does nothing if they are the same memory
        return results | self._arrays


def _writable(value: Any, output: TensorInfo) -> Array:
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        try:
            value = from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TunebookError(f"the array for {output.name!r} is unusable: {error}") from error
    if not isinstance(value, np.ndarray) or not value.flags.writeable:
        kind = "a read-only one" if isinstance(value, np.ndarray) else type(value).__name__
        raise TunebookError(f"output {output.name!r} needs an array to write into, not {kind}")
    if output.shape is not None and output.dtype:
        _require_fit(value, output.name, output.shape, numpy_dtype(output.dtype))
    return value


def _require_fit(array: Array, name: str, shape: Sequence[Any], dtype: Any) -> None:
    pairs = zip(shape, array.shape, strict=False)
    differs = any(isinstance(wanted, int) and wanted != size for wanted, size in pairs)
    if differs or len(shape) != array.ndim or array.dtype != dtype:
        raise TunebookError(
            f"output {name!r} needs an array of {dtype} {shape_text(tuple(shape))}, "
            f"not {array.dtype} {list(array.shape)}"
        )


def _place(array: Array | None, inputs: Sequence[Array]) -> tuple[int, int]:
    if array is None or not array.flags.c_contiguous:
        return 0, 0
    # A kernel assumes that it does not write what it reads.
    is_read = any(np.may_share_memory(array, other) for other in inputs)
    return (0, 0) if is_read else (array.ctypes.data, array.nbytes)
