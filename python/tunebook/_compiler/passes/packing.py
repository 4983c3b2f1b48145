"""What the kernels on packed weights have in common."""

import numpy as np
from tvm import te

from tunebook._compiler.passes.calls import Array

# Values of TVM's OpPatternKind. The first two fuse with the element-wise operators after them.
INJECTIVE = {"op_pattern": 2}
ANCHOR = {"op_pattern": 4}
ALONE = {"op_pattern": 8}


def blocked(weights: Array, lanes: int) -> Array:
    """Turn ``[channel, ...]`` into ``[block, ..., lane]``, filling the last block with zeros."""
    missing = -len(weights) % lanes
    if missing:
        weights = np.pad(weights, [(0, missing)] + [(0, 0)] * (weights.ndim - 1))
    blocks = weights.reshape(-1, lanes, *weights.shape[1:])
    return np.ascontiguousarray(np.moveaxis(blocks, 1, -1), "float32")


def cropped(result: te.Tensor, channels: int) -> te.Tensor:
    """Drop the channels that only filled the last block."""
    if int(result.shape[-1]) == channels:
        return result
    return te.compute((*result.shape[:-1], channels), lambda *index: result[index], "cropped")
