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
from tunebook._ir.statements import as_expr

_BLOCK, _ROUNDS_DATA, _ORDER = "tunebook.block", "tunebook.rounds_data", "tunebook.order"


@dataclass(frozen=True)
class QuantizedWeights:
    """The weights are ``(values - zero) * scale``."""

    values: Array
    #: Both are float32, and have an entry for each block.
    zero: Array
    scale: Array
    #: A block's length along each axis. The last block of an axis may be cut short.
    block: tuple[int, ...]
    #: Whether the model lets a matmul with them round its other operand to 8 bits.
    rounds_data: bool = False

    def transposed(self, order: Sequence[int]) -> "QuantizedWeights":
        values, zero, scale = (a.transpose(order) for a in (self.values, self.zero, self.scale))
        block = tuple(self.block[axis] for axis in order)
        return QuantizedWeights(values, zero, scale, block, self.rounds_data)

    def spread(self, setting: Array) -> Array:
        """Repeat the zero points or the scales, until they broadcast over the values."""
        for axis, (length, size) in enumerate(zip(self.block, self.values.shape, strict=True)):
            if 1 < length < size:
                setting = setting.take(np.arange(size) // length, axis)
        return setting

    def floats(self) -> Array:
        return np.asarray((self.values - self.spread(self.zero)) * self.spread(self.scale))

    def call(self, builder: relax.BlockBuilder) -> Any:
        # The axes stay in the order that they have in memory, as transposing bytes is slow.
        order = np.argsort([-stride for stride in self.values.strides], kind="stable").tolist()
        stored = self.transposed(order)

        def dequantize(values: te.Tensor, zero: te.Tensor, scale: te.Tensor) -> te.Tensor:
            def element(*at: Any) -> Any:
                at = tuple(at[axis] for axis in order)
                block = tuple(i // length for i, length in zip(at, stored.block, strict=True))
                return (values[at].astype("float32") - zero[block]) * scale[block]

            return te.compute(list(map(as_expr, self.values.shape)), element, "dequantize")

        parts = map(np.ascontiguousarray, (stored.values, stored.zero, stored.scale))
        notes = {_BLOCK: stored.block, _ROUNDS_DATA: self.rounds_data, _ORDER: order}
        return builder.call_te(dequantize, *map(relax.const, parts), primfunc_attrs=notes)


def quantized_weights(mod: tvm.IRModule, call: Any) -> QuantizedWeights | None:
    """Return the weights that a call stands for, if it is such a call."""
    if not isinstance(call, tvm.ir.Call) or op_name(call) != "call_tir":
        return None
    notes = mod[call.args[0]].attrs
    if (block := notes.get(_BLOCK)) is None:
        return None
    values, zero, scale = map(values_of, call.args[1].fields)
    stored = QuantizedWeights(
        values, zero, scale, tuple(map(int, block)), bool(notes[_ROUNDS_DATA])
    )
    return stored.transposed(np.argsort(list(map(int, notes[_ORDER]))).tolist())
