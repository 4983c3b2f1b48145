"""Gives kernels 32-bit loops where that is safe, since TVM can peel only those."""

import math

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from tunebook._ir.analysis import constant, describe, find
from tunebook._kernels.kind import settings_of

_LIMIT = 2**30


def narrow_indices(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    mod = mod.clone()
    for var, func in mod.functions_items():
        if isinstance(func, tirx.PrimFunc) and not settings_of(func) and _fits_32_bits(func):
            alone = tvm.IRModule({"main": func})
            mod[var] = tirx.transform.ForceNarrowIndexToInt32()(alone)["main"]
    return mod


def _fits_32_bits(func: tirx.PrimFunc) -> bool:
    # The pass narrows every integer, so a kernel that has 64-bit data must stay as it is.
    if not all(map(tirx.is_buffer_var, func.params)) or describe(func) is None:
        return False
    # A stage that computes a scalar has an axis but no loop, and TVM narrows only half of that.
    nests = find(func.body, s_tir.SBlockRealize)
    if any(isinstance(value, tirx.IntImm) for nest in nests for value in nest.iter_values):
        return False
    buffers = [*func.params, *func.body.block.alloc_buffers]
    sizes = [math.prod(constant(n) or _LIMIT for n in buffer.shape) for buffer in buffers]
    if max(sizes) >= _LIMIT or any("int64" in str(buffer.dtype) for buffer in buffers):
        return False
    is_small = all(abs(n.value) < _LIMIT for n in find(func, tirx.IntImm))
    return is_small and all(map(_computes_small_integers, find(func.body.block.body, s_tir.SBlock)))


def _computes_small_integers(block: s_tir.SBlock) -> bool:
    """A formula may multiply its indices, or turn a float into an integer."""
    analyzer = tvm.sym.Analyzer()
    for axis in block.iter_vars:
        analyzer.bind(axis.var, axis.dom)
    values = [e for kind in (tirx.Mul, tirx.Cast, tvm.ir.Call) for e in find(block.body, kind)]
    bounds = (analyzer.const_int_bound(e) for e in values if "int64" in str(e.ty.dtype))
    return all(-_LIMIT < bound.min_value <= bound.max_value < _LIMIT for bound in bounds)
