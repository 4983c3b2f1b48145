"""Counts a kernel's arithmetic and bytes, as formulas of the sizes that it is called with.

A formula names the sizes of all the kernel's arguments in order: ``n0``, ``n1`` and so on.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import tvm
from tvm import tirx

from tunebook._ir.analysis import constant, describe, find, item_bytes
from tunebook._ir.calls import calls, op_name
from tunebook._ir.formulas import formulas_of
from tunebook._ir.statements import Expr, as_expr
from tunebook._runtime.formulas import value_of

# The operations that a function such as exp takes, and what a size that varies is taken to be.
_COSTLY, _LIKELY = 24, 256
_SIGNS = {tirx.Add: "+", tirx.Sub: "-", tirx.Mul: "*", tirx.FloorDiv: "//", tirx.Div: "//"}


def weight_places(mod: tvm.IRModule) -> dict[str, set[int]]:
    """Return the places of the constants among each kernel's arguments."""
    places = defaultdict(set)
    for call in calls(mod):
        if op_name(call) == "call_tir":
            for place, operand in enumerate(getattr(call.args[1], "fields", ())):
                if isinstance(operand, tvm.ir.GenericConst):
                    places[str(call.args[0].name_hint)].add(place)
    return places


def work_of(func: tirx.PrimFunc, weights: set[int], rate: float = 1) -> dict[str, int | str]:
    """``rate`` is that of its number format's products, over float32's."""
    sizes = [n for p in func.params for n in (p.shape if tirx.is_buffer_var(p) else [p])]
    names = {size: f"n{place}" for place, size in enumerate(sizes) if isinstance(size, tvm.ir.Var)}
    formulas = formulas_of(func) if describe(func) else []
    products, others, touched = [], [], defaultdict(list)
    for formula in formulas:
        stage, every = formula.stage, range(len(formula.stage.extents))
        steps = _product(formula.extents(every))
        if stage.is_contraction:
            products.append(2 * steps)
        elif stage.is_costly or stage.reduced:
            others.append(steps * (_COSTLY if stage.is_costly else 2))
        for access in (*stage.reads, stage.write):
            touched[access.buffer].append(_product(formula.extents(list(access.strides))))

    def bytes_of(places: Iterable[int]) -> Expr:
        # A slice or a gather reads only a part of its operand.
        parts = (
            min([_product(param.shape), *[_sum(touched[n])] * bool(formulas)], key=_likely)
            * item_bytes(param.dtype)
            for n in places
            if tirx.is_buffer_var(param := func.params[n])
        )
        return _sum(parts)

    counts = {
        "flops": _sum(products),
        "float32_flops": _sum(products) * 10 // round(10 * rate) + _sum(others),
        "weight_bytes": bytes_of(weights),
        "bytes": bytes_of(set(range(len(func.params))) - weights),
    }
    return {name: _spelled(count, names) for name, count in counts.items()}


def _product(sizes: Iterable[Expr]) -> Expr:
    return math.prod((size.astype("int64") for size in sizes), start=as_expr(1))


def _sum(counts: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, counts, as_expr(0))


def _likely(count: Expr) -> int:
    names = dict.fromkeys(find(count, tvm.ir.Var), str(_LIKELY))
    return int(value_of(f"0+{_spelled(count, names)}", int))


def _spelled(count: Any, names: dict[Any, str]) -> int | str:
    def text(node: Any) -> str:
        if type(node) in _SIGNS:
            return f"({text(node.a)}{_SIGNS[type(node)]}{text(node.b)})"
        if isinstance(node, tirx.Cast):
            return text(node.value)
        if isinstance(node, tirx.Min | tirx.Max):  # these keep a size from its extremes
            return text(node.a if constant(node.a) is None else node.b)
        return str(constant(node)) if isinstance(node, tirx.IntImm) else names.get(node, "1")

    return int(count.value) if isinstance(count, tirx.IntImm) else text(count)
