"""Folds constant scales and shifts, such as a batch norm's, into the weights before them."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from tunebook._ir.calls import (
    Array,
    array_of,
    dtype_of,
    graphs,
    is_weights,
    op_name,
    rewrite,
    shape_of,
)
from tunebook._kernels.formats.halves import narrowest
from tunebook._tvm.processor import Cpu, cpu_of


@dataclass(frozen=True)
class _Affine:
    """A convolution or matmul with constant weights, times ``scale``, plus ``shift``."""

    call: Any
    #: Of the variable that the call is bound to.
    name: str
    #: The result's channel axis, counted from the end, and the same axis of the weights.
    axis: int
    weight_axis: int
    scale: Array
    shift: Array
    steps: int = 0


def fold_into_weights(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    uses: Counter[Any] = Counter()
    for binding in _bindings(mod):
        uses.update(relax.analysis.free_vars(binding.value))
    chains = _chains(mod, uses)

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        chain = chains.get(var)
        is_bias = chain is not None and chain.steps == 1 and op_name(call) == "add"
        if not chain or not chain.steps or is_bias:
            return None
        return _emit(builder, chain, cpu_of(target))

    return rewrite(mod, rule)


def _chains(mod: tvm.IRModule, uses: Counter[Any]) -> dict[Any, _Affine]:
    """Return each chain of scales and shifts, by the variable that it ends in."""
    chains: dict[Any, _Affine] = {}
    for binding in _bindings(mod):
        if isinstance(binding, relax.VarBinding) and isinstance(call := binding.value, tvm.ir.Call):
            if start := _start(binding.var, call):
                chains[binding.var] = start
            elif step := _step(call, chains, uses):
                before, chains[binding.var] = step
                del chains[before]
    return chains


def _bindings(mod: tvm.IRModule) -> list[Any]:
    return [b for _, func in graphs(mod) for block in func.body.blocks for b in block.bindings]


def _start(var: Any, call: Any) -> _Affine | None:
    name = op_name(call)
    if name not in ("nn.conv2d", "matmul") or not is_weights(call.args[1]):
        return None
    shape = shape_of(call.args[1]) or []
    if name == "nn.conv2d":
        axis = str(call.attrs.out_layout).index("C") - 4
        weight_axis = str(call.attrs.kernel_layout).index("O")
    else:
        axis, weight_axis = -1, 1
    if len(shape) != (4 if name == "nn.conv2d" else 2) or dtype_of(call) != "float32":
        return None
    channels = shape[weight_axis] or 0
    return _Affine(call, str(var.name), axis, weight_axis, np.ones(channels), np.zeros(channels))


def _step(call: Any, affine: dict[Any, _Affine], uses: Counter[Any]) -> tuple[Any, _Affine] | None:
    """Return the operand whose chain the call continues, and the longer chain."""
    name = op_name(call)
    if name not in ("add", "subtract", "multiply", "divide"):
        return None
    left, right = call.args
    if name in ("add", "multiply") and is_weights(left):
        left, right = right, left
    # With a second user, folding would compute the convolution twice.
    if not is_weights(right) or left not in affine or uses[left] != 1:
        return None
    # In another block, the convolution's own operand may be out of scope.
    if not isinstance(left, relax.DataflowVar) or shape_of(left) is None:
        return None
    before, value = affine[left], array_of(right)
    assert value is not None
    is_per_channel = value.ndim >= -before.axis and value.shape[before.axis] == value.size
    if not (value.size == 1 or is_per_channel) or shape_of(call) != shape_of(left):
        return None
    value = value.reshape(-1).astype("float64")
    if not np.isfinite(value).all() or (name == "divide" and not value.all()):
        return None
    after = replace(before, steps=before.steps + 1)
    if name in ("add", "subtract"):
        return left, replace(after, shift=before.shift + (value if name == "add" else -value))
    factor = value if name == "multiply" else 1 / value
    return left, replace(after, scale=before.scale * factor, shift=before.shift * factor)


def _emit(builder: relax.BlockBuilder, affine: _Affine, cpu: Cpu) -> Any:
    call, weights = affine.call, array_of(affine.call.args[1])
    assert weights is not None
    shape = [1] * call.ty.ndim
    shape[affine.axis] = -1
    if not narrowest(weights, cpu)[0].is_widened:
        scale = affine.scale.reshape(-1, *[1] * (weights.ndim - 1 - affine.weight_axis))
        scaled = relax.const(np.multiply(weights, scale, out=np.empty_like(weights)))
        result = builder.emit(tvm.ir.Call(call.op, [call.args[0], scaled], call.attrs), affine.name)
    else:
        # Scaled, these weights would no longer fit in 16 bits.
        factor = relax.const(affine.scale.reshape(shape).astype("float32"))
        result = builder.emit(relax.op.multiply(builder.emit(call, affine.name), factor))
    shift = affine.shift.reshape(shape).astype("float32")
    return relax.op.add(result, relax.const(shift))
