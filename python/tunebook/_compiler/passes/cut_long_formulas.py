"""Ends a fused kernel where its formula would grow too large.

A schedule inlines a kernel's element-wise operators into one expression, which holds a value once
for each use. A chain whose steps each use their input twice would double at every step.
"""

import functools
from typing import Any, NamedTuple

import tvm
from tvm import relax, tirx
from tvm.target import Target

from tunebook._ir.analysis import call_name, find, position
from tunebook._ir.calls import op_name, rewrite
from tunebook._ir.kernel_calls import ANCHOR, INJECTIVE

# In operations and loads. The largest formulas of ordinary models have a few hundred.
_LARGEST = 1500
# These functions become polynomials, and TVM's code generator copies the argument into each term.
_POLYNOMIALS = {"exp", "sigmoid", "erf", "tanh", "sinh", "cosh", "tan", "asin", "acos"}
_COPIES_IN_POLYNOMIAL = 24
# TVM simplifies a condition several times over, and again for each condition around that one.
_COPIES_IN_CONDITION = 16


class _Formula(NamedTuple):
    operations: int
    #: For each parameter, how many copies of its own formula the kernel would hold.
    uses: list[int]


def cut_long_formulas(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    sizes: dict[Any, int] = {}

    @functools.cache
    def formula_of(kernel: Any) -> _Formula | None:
        func = mod[kernel]
        is_inlined = int(func.attrs.get("op_pattern", 8)) <= INJECTIVE["op_pattern"]
        return _formula(func) if is_inlined else None

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        if op_name(call) != "call_tir" or (formula := formula_of(call.args[0])) is None:
            return None
        kernel, operands, *others = call.args
        pairs = zip(operands.fields, formula.uses, strict=False)
        sizes[var] = formula.operations + sum(uses * sizes.get(x, 1) for x, uses in pairs)
        alone = formula.operations + sum(formula.uses)
        if sizes[var] <= max(_LARGEST, alone):
            return None
        # An anchor takes in the operators after it, but none before it.
        sizes.update(dict.fromkeys(operands.fields, 1) | {var: alone})
        first = builder.add_func(mod[kernel].with_attrs(ANCHOR), kernel.name_hint)
        return tvm.ir.Call(call.op, [first, operands, *others], call.attrs, call.ty_args)

    return rewrite(mod, rule)


def _formula(func: tirx.PrimFunc) -> _Formula:
    values = [store.value for store in find(func.body, tirx.BufferStore)]
    arguments = [c.args for c in find(values, tvm.ir.Call) if call_name(c) in _POLYNOMIALS]
    conditions = [select.condition for select in find(values, tirx.Select)]
    parts = (
        (values, 1),
        (arguments, _COPIES_IN_POLYNOMIAL - 1),
        (conditions, _COPIES_IN_CONDITION - 1),
    )
    uses = [0] * len(func.params)
    for root, copies in parts:
        for load in find(root, tvm.ir.TensorLoad):
            # A reshape's index is a formula, which is copied into each index before it.
            is_regrouped = bool(find(load.indices, tirx.FloorMod))
            if (place := position(func.params, load.source)) is not None:
                uses[place] += copies * (1 + is_regrouped)
    kinds = (
        tirx.Add,
        tirx.Sub,
        tirx.Mul,
        tirx.Div,
        tirx.Max,
        tirx.Min,
        tvm.ir.Call,
        tirx.Select,
        tirx.Cast,
    )
    return _Formula(sum(len(find(values, kind)) for kind in kinds), uses)
