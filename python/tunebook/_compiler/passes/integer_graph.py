"""Keeps a quantised model in integers between its first quantising and its last dequantising.

The frontend writes each operator as the standard defines it: dequantise, compute in floats, and
quantise. This pass follows which floats are only scaled integers. A product of two such becomes an
integer product, operators that move or pick elements do so on the bytes, and all that lies between
a product and the next quantising becomes one multiply-add. Rounding may differ by one step.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from tunebook._ir.calls import (
    BYTES,
    Array,
    calls,
    dtype_of,
    op_name,
    rewrite,
    shape_of,
)
from tunebook._ir.flow import Flow, number_of
from tunebook._kernels.dense.operators import LAYOUTS
from tunebook._kernels.formats.quantized import quantized_weights
from tunebook._kernels.formats.scaled import Scaled, Term, finite_constant, followed

#: The operators that give the same result before dequantising as after.
_KEEP_STEPS = {
    "expand_dims",
    "permute_dims",
    "reshape",
    "squeeze",
    "strided_slice",
    *(f"nn.max_pool{rank}d" for rank in (1, 2, 3)),
}
_LARGEST_SUM = 2**31 - 1


def integer_graph(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    casts = (call for call in calls(mod) if op_name(call) == "astype")
    if not any(dtype_of(cast.args[0]) in BYTES for cast in casts):
        return mod
    return rewrite(mod, _Rewriter(mod).rule)


class _Rewriter:
    def __init__(self, mod: tvm.IRModule) -> None:
        self._mod, self._flow = mod, Flow(mod)
        # Only dataflow variables are listed, so the integers behind each are still in scope.
        self._known: dict[Any, Scaled] = {}

    def rule(self, builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        if (found := followed(call, self._known)) is not None:
            self._note(var, found)
            return None
        if op_name(call) == "astype" and dtype_of(call) in BYTES:
            return self._requantized(builder, call)
        if (found := self._on_integers(builder, call)) is not None:
            self._note(var, found)
            return found.floats(builder)
        return self._with_own_floats(builder, call)

    def _note(self, var: Any, found: Scaled) -> None:
        if isinstance(var, relax.DataflowVar):
            self._known[var] = found

    def _quantized(self, var: Any) -> Term | None:
        is_known = var in self._known and dtype_of(var) == "float32"
        return self._known[var].quantized if is_known else None

    def _with_own_floats(self, builder: relax.BlockBuilder, call: Any) -> Any:
        """Dequantise anew for each user. Floats that two kernels shared would be written out."""
        shared = [self._quantized(a) and len(self._flow.users(a)) > 1 for a in call.args]
        if not any(shared):
            return None
        pairs = zip(call.args, shared, strict=True)
        args = [self._known[arg].floats(builder) if is_shared else arg for arg, is_shared in pairs]
        return tvm.ir.Call(call.op, args, call.attrs, call.ty_args)

    def _on_integers(self, builder: relax.BlockBuilder, call: Any) -> Scaled | None:
        name, data = op_name(call), self._quantized(call.args[0]) if call.args else None
        if data is None or not shape_of(call):
            return None
        if name in _KEEP_STEPS:
            moved = tvm.ir.Call(call.op, [data.values, *list(call.args)[1:]], call.attrs)
            return Scaled.of(builder.emit(moved), data.zero.item(), data.scale.item())
        if name == "nn.avg_pool2d":
            return _average(builder, call, data)
        if name == "mean":
            return _mean(builder, call, data)
        if name != "matmul" and (name not in LAYOUTS or str(call.attrs.data_layout)[1] != "C"):
            return None
        weights = quantized_weights(self._mod, self._flow.value(call.args[1]))
        if weights is None or (name == "matmul" and weights.values.ndim != 2):
            return None
        channel = 1 if name == "matmul" else 0
        if weights.scale.size != weights.scale.shape[channel] or (weights.zero % 1).any():
            return None
        centred = weights.values - weights.spread(weights.zero).astype("int32")
        by_channel = np.abs(np.moveaxis(centred, channel, 0)).reshape(centred.shape[channel], -1)
        if 255 * by_channel.sum(1, dtype="int64").max() > _LARGEST_SUM:
            return None
        operands = [_centred(builder, data), relax.const(centred)]
        scale = weights.spread(weights.scale).reshape(-1).astype("float64") * data.scale.item()
        if name != "matmul":
            scale = scale.reshape(1, -1, *[1] * (call.ty.ndim - 2))
        return Scaled.of(builder.emit(tvm.ir.Call(call.op, operands, call.attrs)), scale=scale)

    def _requantized(self, builder: relax.BlockBuilder, cast: Any) -> Any:
        """Match ``int32(minimum(maximum(round(x) + zero, low), high))``, which is quantising."""
        flow, dtype, chain = self._flow, dtype_of(cast) or "", [cast]
        for name in ("astype", "minimum", "maximum"):
            chain.append(flow.maker(chain[-1].args[0], name))
            if chain[-1] is None:
                return None
        _, whole, upper, lower = chain
        low, high = number_of(lower.args[1]), number_of(upper.args[1])
        shifted = flow.maker(lower.args[0], "add")
        zero = np.zeros(()) if shifted is None else finite_constant(shifted.args[1])
        rounding = flow.maker((lower if shifted is None else shifted).args[0], "round")
        if rounding is None or zero is None or low is None or high is None:
            return None
        is_whole = not ((zero % 1).any() or low % 1 or high % 1) and dtype_of(whole) == "int32"
        if not is_whole or shape_of(rounding) != shape_of(cast):
            return None
        parts, axis = self._parts(rounding.args[0])
        if not parts or (zero.size > 1 and (len(parts) > 1 or parts[0].is_clipped)):
            return None
        results = [part.rounded(builder, zero, (low, high), dtype) for part in parts]
        return results[0] if len(results) == 1 else relax.op.concat(results, axis)

    def _parts(self, steps: Any) -> tuple[list[Scaled], int]:
        """Return what is to be rounded: one tensor, or several that are joined along an axis."""
        if steps in self._known:
            return [self._known[steps]], 0
        quotient = self._flow.maker(steps, "divide")
        joined = None if quotient is None else self._flow.maker(quotient.args[0], "concat")
        if joined is None:
            return [], 0
        scale = number_of(quotient.args[1])
        if not scale or joined.attrs.axis is None or not isinstance(joined.args[0], relax.Tuple):
            return [], 0
        terms = [self._quantized(part) for part in joined.args[0].fields]
        parts = [Scaled((replace(t, scale=t.scale / scale),), np.zeros(())) for t in terms if t]
        return parts if len(parts) == len(terms) else [], int(joined.attrs.axis)


def _centred(builder: relax.BlockBuilder, data: Term) -> Any:
    wide = builder.emit(relax.op.astype(data.values, "int32"))
    return builder.emit(relax.op.subtract(wide, relax.const(int(data.zero.item()), "int32")))


def _mean(builder: relax.BlockBuilder, mean: Any, data: Term) -> Scaled | None:
    shape, axes = shape_of(data.values), mean.attrs.axis
    sizes = [shape[int(axis)] for axis in axes] if shape and axes else [None]
    count = math.prod(size or 0 for size in sizes)
    if not 0 < 255 * count <= _LARGEST_SUM:
        return None
    sums = relax.op.sum(_centred(builder, data), [int(a) for a in axes], bool(mean.attrs.keepdims))
    return Scaled.of(builder.emit(sums), scale=data.scale.item() / count)


def _average(builder: relax.BlockBuilder, pool: Any, data: Term) -> Scaled | None:
    """A pool whose windows all have the same count is a depthwise convolution with ones."""
    attrs, channels = pool.attrs, (shape_of(pool) or [None, None])[1]
    is_even = not attrs.ceil_mode and (attrs.count_include_pad or not any(map(int, attrs.padding)))
    if not is_even or not channels or (str(attrs.layout), str(attrs.out_layout)) != ("NCHW",) * 2:
        return None
    ones: Array = np.ones((channels, 1, *map(int, attrs.pool_size)), "int32")
    settings = [[int(n) for n in own] for own in (attrs.strides, attrs.padding, attrs.dilation)]
    sums = relax.op.nn.conv2d(_centred(builder, data), relax.const(ones), *settings, channels)
    return Scaled.of(builder.emit(sums), scale=data.scale.item() / ones[0].size)
