"""Stores weights in the order that a register tile reads them.

Output channels are cut into blocks of one vector, and each block is contiguous along the reduction.
The layout depends on the vector width alone, so a tuner is still free to choose any register tile.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import relax, te

from tunebook._ir.calls import Array
from tunebook._ir.statements import Expr
from tunebook._kernels.formats.halves import widened
from tunebook._kernels.formats.table import PAIRS_FIT, Format


@dataclass(frozen=True)
class Packed:
    constants: Sequence[Any]
    #: The output channels, and how many of them a block has.
    channels: int
    lanes: int
    #: The input channels of one group, as one axis of the reduction or as several nested ones.
    steps: tuple[int, ...]
    #: Returns a weight, given the constants, the block, the axes of the reduction and the lane.
    weight: Callable[[Sequence[te.Tensor], Expr, Sequence[Expr], Expr], Expr]
    #: Annotations for the reduction.
    notes: Mapping[str, Any] = field(default_factory=dict)


def pack(weights: Array, format: Format, lanes: int) -> Packed:
    """Take ``[output channel, ..., input channel]``, in the format's type and in whole groups."""
    stored, depth, group = interleaved(weights, format, lanes), weights.shape[-1], format.group

    def weight(tensors: Sequence[te.Tensor], block: Expr, axes: Sequence[Expr], lane: Expr) -> Expr:
        index = (*axes, lane) if group == 1 else (*axes[:-1], lane * group + axes[-1])
        value = tensors[0][(block, *index)]
        return widened(value) if format.data == "float32" else value.astype("int32")

    steps = (depth,) if group == 1 else (depth // group, group)
    notes = {} if group == 1 else {PAIRS_FIT: int(format.saturates)}
    return Packed([relax.const(stored)], len(weights), lanes, steps, weight, notes)


def interleaved(weights: Array, format: Format, lanes: int) -> Array:
    """Return ``[block, ..., group, lane and place in the group]``."""
    *outer, depth = weights.shape
    stored = blocked(weights.reshape(*outer, depth // format.group, format.group), lanes)
    return np.ascontiguousarray(stored.swapaxes(-1, -2)).reshape(*stored.shape[:-2], -1)


def blocked(weights: Array, lanes: int) -> Array:
    """Turn ``[channel, ...]`` into ``[block, ..., lane]``, filling the last block with zeros."""
    blocks = np.zeros((-(-len(weights) // lanes), *weights.shape[1:], lanes), weights.dtype)
    whole, rest = divmod(len(weights), lanes)
    by_channel = np.moveaxis(blocks, -1, 1)
    by_channel[:whole] = weights[: whole * lanes].reshape(by_channel[:whole].shape)
    by_channel[whole:, :rest] = weights[whole * lanes :]
    return blocks
