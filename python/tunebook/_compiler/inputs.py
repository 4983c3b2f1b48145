"""Random arguments that are valid for a kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tvm
from tvm import tirx

from tunebook._schedules.analysis import constant, find, position

Array = npt.NDArray[Any]


def written_params(func: tirx.PrimFunc) -> list[int]:
    stores = find(func.body, tirx.BufferStore)
    places = {position(func.params, store.buffer) for store in stores}
    return sorted(place for place in places if place is not None)


def index_limit(func: tirx.PrimFunc) -> int | None:
    """Return the shortest dimension that the kernel indexes with data, if there is one."""
    accesses = [(load.source, load.indices) for load in find(func.body, tvm.ir.TensorLoad)]
    accesses += [(store.buffer, store.indices) for store in find(func.body, tirx.BufferStore)]
    sizes = [
        constant(size) or 1
        for buffer, indices in accesses
        for size, index in zip(buffer.shape, indices, strict=True)
        if find(index, tvm.ir.TensorLoad)
    ]
    return min(sizes, default=None)


def random_array(
    rng: np.random.Generator,
    shape: Sequence[int],
    dtype: str,
    limit: int | None = None,
    low: float = -1.0,
) -> Array:
    """Draw floats from ``low`` to 1, and integers below ``limit``, or else small and not zero."""
    if dtype == "bool":
        values: Any = rng.random(shape) < 0.5
    elif "int" not in dtype:
        values = rng.random(shape, np.float32) * (1 - low) + low
    elif limit is None:
        values = rng.integers(1, 8, shape)
    else:
        values = rng.integers(0, min(limit, np.iinfo(dtype).max), shape)
    return np.asarray(values).astype(numpy_dtype(dtype))


def numpy_dtype(dtype: str) -> Any:
    if dtype.startswith(("bfloat", "float8")):
        import ml_dtypes  # comes with onnx

        return getattr(ml_dtypes, dtype)
    return np.dtype(dtype)
