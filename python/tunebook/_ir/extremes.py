"""Starts maxima at minus infinity and minima at infinity, where TVM takes the last finite float.

This is a step of building, after scheduling, so a kernel keeps its identity in a database.
"""

import math
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunebook._ir.analysis import call_name, find

_LARGEST = {name: float(np.finfo(name).max) for name in ("float16", "float32", "float64")}
_MAX_POOL = "meta_schedule.pool_max"


def start_at_infinity(func: tirx.PrimFunc) -> tirx.PrimFunc:
    stores = find(func.body, tirx.BufferStore)
    accumulators = {store.buffer for store in stores if _updates_extreme(store)}
    if not accumulators:
        return func

    # A pool pads with the same value, in a store of its own or beside the image's pixels.
    blocks = find(func.body, s_tir.SBlock)
    is_pool = any(block.annotations.get("schedule_rule") == _MAX_POOL for block in blocks)

    def first_value(store: Any) -> Any:
        if not is_pool and store.buffer not in accumulators:
            return store
        return tirx.BufferStore(store.buffer, _unbounded(store.value), store.indices)

    def padding(call: Any) -> Any:
        if not is_pool or call_name(call) != "if_then_else":
            return call
        return tirx.if_then_else(*call.args[:2], _unbounded(call.args[2]))

    changes = [(tirx.BufferStore, first_value), (tvm.ir.Call, padding)]
    return func.with_body(tvm_ffi.structural_map(func.body, changes))


def _updates_extreme(store: Any) -> bool:
    own = store.value.a if isinstance(store.value, tirx.Max | tirx.Min) else None
    return isinstance(own, tvm.ir.TensorLoad) and own.source.same_as(store.buffer)


def _unbounded(value: Any) -> Any:
    if isinstance(value, tirx.FloatImm) and abs(value.value) == _LARGEST.get(str(value.ty.dtype)):
        return tirx.const(math.copysign(math.inf, value.value), str(value.ty.dtype))
    return value
