"""Lays 8-bit weights out for the fastest of a processor's dot products that is exact on them."""

from dataclasses import dataclass

import numpy as np

from tunebook._ir.calls import Array
from tunebook._kernels.formats.packing import Packed, pack
from tunebook._kernels.formats.table import INT8, INT16, Format, as_shared
from tunebook._tvm.processor import Cpu

# With data of up to 255, two weights of one sign may add up to this, and the sum fits in 16 bits.
_LARGEST_PAIR = 128
# Beyond this share of repeated channels, the 16-bit instructions are faster.
_MOST_REPEATED = 1 / 3
# Their number is rounded up to this, so that more layers have the same kernel.
_REPEATED_IN = 16


@dataclass(frozen=True)
class IntegerWeights:
    format: Format
    packed: Packed
    #: Input channels that the data must hold a second time, after all its own.
    repeated: Array


def integer_weights(weights: Array, cpu: Cpu, may_repeat: bool) -> IntegerWeights:
    """Pack ``[output channel, ..., input channel]``, with values that int8 holds."""
    weights, repeated = weights.astype("int16"), np.zeros(0, "int32")
    formats = [f for f in (*INT8, *INT16) if f.weights == "int8" and f.runs_on(cpu)]
    for format in dict.fromkeys([as_shared(formats[0], cpu), *formats]):
        whole = _filled(weights, format.group)
        if not format.saturates or not _excess(whole).any():
            break
        if may_repeat and (spread := _without_excess(weights)) is not None:
            whole, repeated = spread
            break
    packed = pack(whole.astype("int8"), format, cpu.block_lanes(len(whole)))
    return IntegerWeights(format, packed, repeated)


def _filled(array: Array, multiple: int) -> Array:
    """Add zeros to the last axis."""
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])


def _excess(weights: Array) -> Array:
    """Return by how much each pair is too large. One with both signs never is."""
    pairs = weights[..., 0::2] + weights[..., 1::2]
    return np.asarray(pairs - pairs.clip(-_LARGEST_PAIR, _LARGEST_PAIR))


def _without_excess(weights: Array) -> tuple[Array, Array] | None:
    """Move what makes pairs too large into channels of its own, if those are few enough.

    Trained weights are seldom near their limits, so most channels have no such pair in any filter.
    """
    depth = weights.shape[-1]
    if depth % _REPEATED_IN:
        return None
    excess = _excess(weights)
    pairs = np.flatnonzero(excess.reshape(-1, depth // 2).any(0))
    moved = _filled(excess[..., pairs], _REPEATED_IN)
    if moved.shape[-1] > _MOST_REPEATED * depth or _excess(moved).any():
        return None
    kept = weights.copy()
    kept[..., 1::2] -= excess
    return np.concatenate([kept, moved], -1), _filled(2 * pairs + 1, _REPEATED_IN).astype("int32")
