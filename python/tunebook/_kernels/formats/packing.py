"""What the kernels on packed weights have in common."""

import numpy as np
from tvm import te

from tunebook._ir.calls import Array


def blocked(weights: Array, lanes: int) -> Array:
    """Turn ``[channel, ...]`` into ``[block, ..., lane]``, filling the last block with zeros."""
    blocks = np.zeros((-(-len(weights) // lanes), *weights.shape[1:], lanes), weights.dtype)
    for number, block in enumerate(blocks):
        channels = weights[number * lanes : (number + 1) * lanes]
        block[..., : len(channels)] = np.moveaxis(channels, 0, -1)
    return blocks


def cropped(result: te.Tensor, channels: int) -> te.Tensor:
    """Drop the channels that only filled the last block."""
    if int(result.shape[-1]) == channels:
        return result
    return te.compute((*result.shape[:-1], channels), lambda *index: result[index], "cropped")
