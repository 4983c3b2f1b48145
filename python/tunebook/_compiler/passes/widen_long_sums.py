"""Gives long float32 sums a float64 accumulator.

Once a sum is far larger than its terms, each addition rounds much of a term away. Equal terms, as
in a blank page, all round the same way, so that a million of them add up to several percent off.
Such sums wait for memory, so the wider arithmetic costs little, and it is right under any schedule.
"""

import math
from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.target import Target

from tunebook._ir.analysis import Stage, describe, find
from tunebook._ir.flow import bounds_of, size_at
from tunebook._kernels.kind import settings_of

# Over this many equal terms, one accumulator is off by up to 2e-5.
_MOST_TERMS = 1024
# A sum along memory is shared out among the lanes of a vector.
_LEAST_LANES = 8
# A matmul or a convolution is bound by its arithmetic, and would take several times as long.
_MOST_TERMS_OF_MATMUL = 2**16


def widen_long_sums(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    largest = {name: high for name, (_, high) in bounds_of(mod, are_sure=True).items()}
    mod = mod.clone()
    for var, func in mod.functions_items():
        is_open = isinstance(func, tirx.PrimFunc) and not settings_of(func)
        if is_open and any(map(_is_sum, blocks := find(func.body, s_tir.SBlock))):
            long = [s for s in describe(func) or () if _is_long(s, blocks[s.index], largest)]
            mod[var] = _widened(func, long) if long else func
    return mod


def _is_sum(block: Any) -> bool:
    store = block.body
    return (
        block.init is not None
        and isinstance(store, tirx.BufferStore)
        and isinstance(store.value, tirx.Add)
        and str(store.buffer.dtype) == "float32"
    )


def _is_matmul(block: Any) -> bool:
    """Tell whether a sum's terms are products of two different tensors, as in any convolution."""
    term = block.body.value.b
    if not isinstance(term, tirx.Mul):
        return False
    left, right = ({x.source for x in find(side, tvm.ir.TensorLoad)} for side in (term.a, term.b))
    return bool(left and right and left.isdisjoint(right))


def _is_long(stage: Stage, block: Any, largest: Mapping[str, int]) -> bool:
    if not _is_sum(block):
        return False
    if _is_matmul(block):
        return math.prod(stage.extents[a] or 1 for a in stage.reduced) > _MOST_TERMS_OF_MATMUL
    sizes = [size_at(block.iter_vars[axis].dom.extent, largest) for axis in stage.reduced]
    terms = math.prod(math.inf if size is None else size for size in sizes)
    # A sum over an image's pixels runs along memory only until the layout changes.
    is_along_memory = len(sizes) == 1 and all(
        read.strides.get(stage.reduced[0], 1) == 1 for read in stage.reads
    )
    return terms > _MOST_TERMS * (_LEAST_LANES if is_along_memory else 1)


def _widened(func: tirx.PrimFunc, stages: list[Stage]) -> tirx.PrimFunc:
    sch = s_tir.Schedule(func)
    blocks = sch.get_child_blocks(sch.get_sblock(func.body.block.name_hint))
    for stage in stages:
        if stage.is_output:
            sch.cache_write(blocks[stage.index], 0, "global")
        sch.unsafe_set_dtype(blocks[stage.index], 0, "float64")

    def add_widely(store: Any) -> Any:
        """TVM has put casts around the float32 addition."""
        total = store.value.value if isinstance(store.value, tirx.Cast) else None
        if not isinstance(total, tirx.Add) or not isinstance(total.a, tirx.Cast):
            return store
        own = total.a.value
        if not isinstance(own, tvm.ir.TensorLoad) or not own.source.same_as(store.buffer):
            return store
        return tirx.BufferStore(store.buffer, own + total.b.astype("float64"), store.indices)

    (wide,) = sch.mod.functions.values()
    # TVM recognises a sum only if it starts from a plain zero.
    folded = tirx.Cast, lambda cast: cast.value.astype(str(cast.ty.dtype))
    return wide.with_body(
        tvm_ffi.structural_map(wide.body, [folded, (tirx.BufferStore, add_widely)])
    )
