"""Constant weights that are whole numbers with scales, and the call that stands for their floats.

The frontend leaves that call in the graph. A pass may take the numbers as they are; if none does,
the call is folded like any other on constants.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, te

from tunebook._ir.calls import Array, op_name, values_of

_BLOCK = "tunebook.block"


@dataclass(frozen=True)
class QuantizedWeights:
    """The weights are ``(values - zero) * scale``."""

    values: Array
    #: Both are float32, and have an entry for each block.
    zero: Array
    scale: Array
    #: A block's length along each axis. The last block of an axis may be cut short.
    block: tuple[int, ...]

    def transposed(self, order: Sequence[int]) -> "QuantizedWeights":
        values, zero, scale = (a.transpose(order) for a in (self.values, self.zero, self.scale))
        return QuantizedWeights(values, zero, scale, tuple(self.block[axis] for axis in order))

    def spread(self, setting: Array) -> Array:
        """Repeat the zero points or the scales, until they broadcast over the values."""
        for axis, (length, size) in enumerate(zip(self.block, self.values.shape, strict=True)):
            if 1 < length < size:
                setting = setting.take(np.arange(size) // length, axis)
        return setting

    def floats(self) -> Array:
        return np.asarray((self.values - self.spread(self.zero)) * self.spread(self.scale))

    def call(self, builder: relax.BlockBuilder) -> Any:
        def dequantize(values: te.Tensor, zero: te.Tensor, scale: te.Tensor) -> te.Tensor:
            def element(*at: Any) -> Any:
                block = tuple(i // length for i, length in zip(at, self.block, strict=True))
                return (values[at].astype("float32") - zero[block]) * scale[block]

            return te.compute(values.shape, element, "dequantize")

        parts = (relax.const(np.ascontiguousarray(a)) for a in (self.values, self.zero, self.scale))
        return builder.call_te(dequantize, *parts, primfunc_attrs={_BLOCK: self.block})


def quantized_weights(mod: tvm.IRModule, call: Any) -> QuantizedWeights | None:
    """Return the weights that a call stands for, if it is such a call."""
    if not isinstance(call, tvm.ir.Call) or op_name(call) != "call_tir":
        return None
    if (block := mod[call.args[0]].attrs.get(_BLOCK)) is None:
        return None
    values, zero, scale = map(values_of, call.args[1].fields)
    return QuantizedWeights(values, zero, scale, tuple(map(int, block)))
