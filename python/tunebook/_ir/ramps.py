"""Keeps a vector's load whole where its index is divided by a multiple of the vector's length.

That is so where a block of packed weights holds two vectors. TVM would load lane by lane.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import constant, find


def with_whole_ramps(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Take a lowered kernel."""
    divisions = find(func.body, tirx.FloorDiv)
    if not any(isinstance(division.a, tirx.Ramp) for division in divisions):
        return func
    analyzer = tvm.sym.Analyzer()

    def divided(node: Any) -> Any:
        ramp, divisor = node.a, node.b
        if not isinstance(ramp, tirx.Ramp) or not isinstance(divisor, tirx.Broadcast):
            return node
        lanes, block = int(ramp.lanes), constant(divisor.value)
        if constant(ramp.stride) != 1 or not block or block % lanes:
            return node
        start = analyzer.modular_set(ramp.base)
        if start.coeff % lanes or start.base % lanes:
            return node
        part = type(node)(ramp.base, divisor.value)
        is_remainder = isinstance(node, tirx.FloorMod)
        return tirx.Ramp(part, ramp.stride, lanes) if is_remainder else tirx.Broadcast(part, lanes)

    def joined(load: Any) -> Any:
        """Simplifying makes one ramp of a sum of broadcasts and a ramp."""
        (index,) = load.indices if len(load.indices) == 1 else (None,)
        if index is None or index.ty.dtype.lanes == 1 or isinstance(index, tirx.Ramp):
            return load
        whole = analyzer.rewrite_simplify(index)
        return load.source[whole] if isinstance(whole, tirx.Ramp) else load

    rules = [((tirx.FloorDiv, tirx.FloorMod), divided), (tvm.ir.TensorLoad, joined)]
    return func.with_body(tvm_ffi.structural_map(func.body, rules))
