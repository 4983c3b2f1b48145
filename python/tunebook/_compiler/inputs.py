"""Which of a kernel's arguments it writes, and which values are valid as its indices."""

import tvm
from tvm import tirx

from tunebook._ir.analysis import constant, find, position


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
