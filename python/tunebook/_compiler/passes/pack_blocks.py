"""Keeps weights of 2, 4 or 8 bits packed, in a matmul whose other operand is float.

Where the model lets that operand be rounded to 8 bits, the kernel multiplies integers. Such matmuls
of one input become one kernel, which rounds the input once.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax, te
from tvm.target import Target

from tunebook._compiler.passes.tie_tables import tie_tables
from tunebook._ir.calls import calls, dtype_of, op_name, rewrite, shape_of, shared_name
from tunebook._ir.flow import Flow
from tunebook._ir.kernel_calls import ELEMENTWISE
from tunebook._ir.statements import as_expr
from tunebook._kernels.dense.blocks import block_format, block_matmul
from tunebook._kernels.formats.blocks import Blocks, in_blocks
from tunebook._kernels.formats.quantized import QuantizedWeights, quantized_weights
from tunebook._tvm.processor import cpu_of

# An activation that is spelled out in operators has no longer chain of them than this.
_LONGEST_ACTIVATION = 12


def pack_blocks(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    if not any(op_name(call) == "call_tir" and quantized_weights(mod, call) for call in calls(mod)):
        return mod
    packer = _Packer(mod, target)
    return tie_tables(rewrite(mod, packer.rule), packer.matrices)


class _Packer:
    def __init__(self, mod: tvm.IRModule, target: Target) -> None:
        self._mod, self._flow, self._cpu = mod, Flow(mod), cpu_of(target)
        #: The call that replaces each matmul whose columns another's kernel has computed.
        self._parts: dict[Any, Any] = {}
        self.matrices: list[tuple[QuantizedWeights, Blocks]] = []

    def rule(self, builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        if var in self._parts:
            return self._parts[var]
        if (weights := self._weights(call)) is None:
            return None
        group = self._siblings(var, call.args[0]) if weights.rounds_data else {}
        if not group or (merged := self._matmul(builder, call, _joined([*group.values()]))) is None:
            return self._matmul(builder, call, weights)
        merged, start, is_gated = builder.emit(merged, shared_name(group)), 0, self._is_gated(group)
        for member, own in group.items():
            end = start + len(own.values)
            self._parts[member] = (
                builder.call_te(_side, merged, start, end, primfunc_attrs=ELEMENTWISE)
                if is_gated
                else relax.op.strided_slice(merged, [merged.ty.ndim - 1], [start], [end])
            )
            start = end
        return self._parts[var]

    def _weights(self, call: Any) -> QuantizedWeights | None:
        """Return a matmul's weights, as ``[output channel, input channel]``."""
        if op_name(call) != "matmul" or dtype_of(call) != "float32" or call.args[1].ty.ndim != 2:
            return None
        weights = quantized_weights(self._mod, self._flow.value(call.args[1]))
        if weights is None or (shape_of(call.args[0]) or [None])[-1] != len(weights.values):
            return None
        rounds_data = weights.rounds_data and block_format(self._cpu) is not None
        return replace(weights.transposed((1, 0)), rounds_data=rounds_data)

    def _matmul(self, builder: relax.BlockBuilder, call: Any, weights: QuantizedWeights) -> Any:
        lanes = self._cpu.block_lanes(len(weights.values))
        if (blocks := in_blocks(weights, lanes, for_integers=weights.rounds_data)) is None:
            return None
        self.matrices.append((weights, blocks))
        return block_matmul(builder, call.args[0], blocks)

    def _siblings(self, var: Any, data: Any) -> dict[Any, QuantizedWeights]:
        """Return the matmuls that should share this one's kernel, or nothing if none should."""
        flow, group = self._flow, {}
        for user in flow.users(data):
            call = flow.maker(user, "matmul")
            weights = None if call is None else self._weights(call)
            if weights is not None and weights.rounds_data and call.args[0].same_as(data):
                group[user] = weights
        # Only within one dataflow block is the first matmul's result there for the others.
        if (
            len(group) < 2
            or not isinstance(data, relax.DataflowVar)
            or not var.same_as(next(iter(group)))
        ):
            return {}
        forms = {(w.block, w.values.dtype, int(w.values.max()) >> 4 > 0) for w in group.values()}
        is_worth_it = self._is_gated(group) or all(map(self._is_split_in_heads, group))
        return group if len(forms) == 1 and is_worth_it else {}

    def _is_split_in_heads(self, var: Any) -> bool:
        """A slice costs nothing only where the copy that splits the heads takes it in."""
        biased = self._flow.sole_user(var, "add")
        return self._flow.sole_user(var if biased is None else biased, "reshape") is not None

    def _is_gated(self, group: dict[Any, QuantizedWeights]) -> bool:
        """Tell whether two matmuls seem to meet in element-wise operators, which would fuse."""
        flow, widths = self._flow, {len(weights.values) for weights in group.values()}

        def reach(var: Any) -> set[Any]:
            found = {var}
            for _ in range(_LONGEST_ACTIVATION):
                users = (user for own in found for user in flow.users(own))
                alike = (user for user in users if shape_of(user) == shape_of(var))
                found |= {user for user in alike if flow.maker(user, "matmul") is None}
            return found

        if len(group) != 2 or len(widths) != 1 or widths.pop() % self._cpu.lanes(4):
            return False
        return bool(set.intersection(*map(reach, group)))


def _joined(parts: Sequence[QuantizedWeights]) -> QuantizedWeights:
    values, zero, scale = map(
        np.vstack, zip(*((p.values, p.zero, p.scale) for p in parts), strict=True)
    )
    return replace(parts[0], values=values, zero=zero, scale=scale)


def _side(merged: te.Tensor, start: int, end: int) -> te.Tensor:
    """Take some columns. TVM is told that this is element-wise, so it joins the matmul's kernel."""
    shape = *list(merged.shape)[:-1], as_expr(end - start)
    return te.compute(shape, lambda *at: merged[(*at[:-1], at[-1] + start)], "side")
