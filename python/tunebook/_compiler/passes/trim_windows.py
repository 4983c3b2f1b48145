"""Drops the taps of a convolution that only ever meet its padding.

A dilated window is often wider than a small image, and the last layers of a video model have fewer
frames than their windows.
"""

from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from tunebook._ir.calls import op_name, rewrite, shape_of, values_of, with_attrs
from tunebook._kernels.dense.operators import LAYOUTS, is_packable


def trim_windows(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    return rewrite(mod, _trimmed)


def _trimmed(_builder: Any, _var: Any, call: Any) -> Any:
    if op_name(call) not in LAYOUTS or not is_packable(call):
        return None
    attrs, weights = call.attrs, values_of(call.args[1])
    if str(attrs.data_layout)[:2] + str(attrs.kernel_layout)[:2] != "NCOI":
        return None
    padding, rank = [int(width) for width in attrs.padding], weights.ndim - 2
    sizes = zip((shape_of(call.args[0]) or [])[2:], (shape_of(call) or [])[2:], strict=True)
    kept = [slice(None)] * weights.ndim
    for axis, (length, count) in enumerate(sizes):
        if length is None or count is None:
            continue
        taps, gap = weights.shape[2 + axis], int(attrs.dilation[axis])
        before, after = padding[axis], padding[rank + axis]
        span = (count - 1) * int(attrs.strides[axis])
        first = min(max(-((span - before) // gap), 0), before // gap, taps - 1)
        end = max(min((length - 1 + before) // gap + 1, taps), taps - after // gap, first + 1)
        kept[2 + axis] = slice(first, end)
        padding[axis], padding[rank + axis] = before - first * gap, after - (taps - end) * gap
    trimmed = weights[tuple(kept)]
    # A weight that is not finite makes a NaN of the padding.
    if trimmed.shape == weights.shape or not np.isfinite(weights).all():
        return None
    operands = [call.args[0], relax.const(np.ascontiguousarray(trimmed))]
    return tvm.ir.Call(call.op, operands, with_attrs(attrs, padding=padding))
