"""Keeps vector loops whole where they choose a value by position, as joins and pads do.

TVM makes a statement scalar if an ``if_then_else`` in it tests the lane. But such a test changes
its answer only at a border, so nearly all vectors can take the answer of their first lane.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunebook._ir.analysis import call_name, constant, find, position
from tunebook._ir.statements import Expr, is_variable, substituted

_ORDERS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE)


def with_whole_vectors(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, _in_loop)))


def _in_loop(loop: Any) -> Any:
    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    bound: dict[Expr, Expr] = {}
    for realize in find(loop.body, s_tir.SBlockRealize):
        axes = (axis.var for axis in realize.block.iter_vars)
        bound |= dict(zip(axes, realize.iter_values, strict=True))

    def in_division(division: Expr) -> Expr:
        """All lanes have one quotient if the divisor and the first lane are multiples of them."""
        dividend, lanes = substituted(division.a, bound), constant(loop.extent)
        if not lanes or (constant(division.b) or 1) % lanes or _step(dividend, loop.loop_var) != 1:
            return division
        first = substituted(dividend, {loop.loop_var: loop.min})
        form, dtype = tvm.sym.Analyzer().modular_set(first), str(first.ty.dtype)
        if form.coeff % lanes or form.base % lanes:
            return division
        if isinstance(division, tirx.FloorDiv):
            return tirx.FloorDiv(first, division.b)
        return tirx.FloorMod(first, division.b) + (loop.loop_var - loop.min).astype(dtype)

    def in_store(store: Any) -> Any:
        store = tvm_ffi.structural_map(store, ((tirx.FloorDiv, tirx.FloorMod), in_division))
        tests = {test: substituted(test, bound) for test in _tests(store.value)}
        tests = {
            test: own
            for test, own in tests.items()
            if _step(own.a - own.b, loop.loop_var) is not None
        }
        if not tests:
            return store
        firsts, lasts = (
            {test: substituted(own, {loop.loop_var: lane}) for test, own in tests.items()}
            for lane in (loop.min, loop.min + loop.extent - 1)
        )
        # TVM cannot compare two booleans for equality.
        ends = ((firsts[test], lasts[test]) for test in tests)
        is_whole = tirx.all(*(tirx.any(tirx.all(a, b), tirx.Not(tirx.any(a, b))) for a, b in ends))
        whole = tvm_ffi.structural_map(store, (_ORDERS, lambda t: firsts.get(t, t)), order="pre")
        return tirx.IfThenElse(is_whole, tvm_ffi.structural_map(whole, (tirx.Let, _renamed)), store)

    return tvm_ffi.structural_map(loop, (tirx.BufferStore, in_store))


def _tests(value: Expr) -> list[Expr]:
    """Return the comparisons of positions that decide which load is made."""
    guards = [c.args[0] for c in find(value, tvm.ir.Call) if call_name(c) == "if_then_else"]
    named = [let.var for let in find(value, tirx.Let)]
    return [
        test
        for test in find(guards, _ORDERS)
        if str(test.a.ty.dtype) in ("int32", "int64")
        and all(is_variable(load.source) for load in find(test, tvm.ir.TensorLoad))
        and all(position(named, var) is None for var in find(test, tvm.ir.Var))
    ]


def _step(value: Expr, lane: Expr) -> int | None:
    """Return by how much a value grows from each lane to the next, if it moves by a fixed step."""
    if position(find(value, tvm.ir.Var), lane) is None:
        return None
    other = tirx.Var("lane", str(lane.ty.dtype))
    step = substituted(value, {lane: other + 1}) - substituted(value, {lane: other})
    return constant(tvm.sym.Analyzer().simplify(step))


def _renamed(let: Any) -> Any:
    """A name may be given only one value."""
    var = tirx.Var("t", str(let.var.ty.dtype))
    return tirx.Let(var, let.value, substituted(let.body, {let.var: var}))
