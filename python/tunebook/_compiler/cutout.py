"""Cuts the part of a graph that a choice affects out of it, as a small model of its own."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from tunebook._ir.analysis import find
from tunebook._ir.calls import calls, graphs, op_name
from tunebook._ir.flow import USUAL_RANGES, Flow, number_of, sizes_of
from tunebook._ir.statements import as_expr

_VIEWS = {"broadcast_to", "expand_dims", "permute_dims", "reshape", "squeeze"}
#: Operators before a kernel that it may read its input through.
_BEFORE = {*_VIEWS, "concat", "image.resize2d", "nn.pad"}
#: Operators that may fuse after it. All are continuous, so options that round differently agree.
_AFTER = {
    *_VIEWS,
    *("add", "clip", "divide", "erf", "maximum", "minimum", "multiply", "subtract", "where"),
    *("nn.gelu", "nn.gelu_tanh", "nn.leakyrelu", "nn.prelu", "nn.relu", "nn.silu"),
    *("sigmoid", "tanh"),
}
_BOUNDS = ("tir_var_lower_bound", "tir_var_upper_bound", USUAL_RANGES)


def cut_out(mod: tvm.IRModule, variables: Sequence[Any]) -> tvm.IRModule | None:
    """Return a model that computes these variables, and the operators that could fuse with them.

    Return None if they lie in a branch, or their sizes depend on the data.
    """
    blocks = (block.bindings for _, func in graphs(mod) for block in func.body.blocks)
    block = next((b for b in blocks if {*variables} <= {binding.var for binding in b}), None)
    if block is None or "main" not in mod:
        return None
    flow = Flow(mod)
    reads = {
        binding.var: [x for x in relax.analysis.free_vars(binding.value) if not _is_size(x)]
        for binding in block
        if isinstance(binding, relax.VarBinding)
    }
    core = _between(variables, reads)
    inside = _with_copies(_with_epilogues(core, reads, flow), core, reads, flow)
    made = [var for var in reads if var in inside]
    inputs = list(dict.fromkeys(x for var in made for x in reads[var] if x not in inside))
    outputs = [var for var in made if not flow.users(var) or {*flow.users(var)} - inside]
    if any(sizes_of(var) is None for var in (*inputs, *made)):
        return None
    attrs = {name: mod["main"].attrs[name] for name in _BOUNDS if name in mod["main"].attrs}
    sizes = [as_expr(size) for var in (*inputs, *made) for size in sizes_of(var) or ()]
    used = (x for var in made for x in relax.analysis.free_vars(flow.value(var)))
    symbols = list(dict.fromkeys([*find(sizes, tvm.ir.Var), *filter(_is_size, used)]))
    if any(symbol.name not in attrs.get(_BOUNDS[1], ()) for symbol in symbols):
        return None

    # An input's sizes may all be formulas, so each symbol is also the length of an unused input.
    rulers = [relax.Var(f"size{n}", relax.TensorType([s], "uint8")) for n, s in enumerate(symbols)]
    params = [relax.Var(f"input{n}", var.ty) for n, var in enumerate(inputs)]
    kernels = {c.args[0]: mod[c.args[0]] for c in calls(mod) if op_name(c) == "call_tir"}
    builder = relax.BlockBuilder(tvm.IRModule(kernels))
    with builder.function("main", [*rulers, *params], attrs):
        with builder.dataflow():
            for var, value in (
                *zip(inputs, params, strict=True),
                *zip(made, map(flow.value, made), strict=True),
            ):
                builder.emit_normalized(relax.VarBinding(var, value))
            result = builder.emit_output(relax.Tuple(outputs))
        builder.emit_func_output(result)
    return relax.transform.DeadCodeElimination()(builder.get())


def _is_size(var: Any) -> bool:
    return isinstance(var.ty, tvm.ir.PrimType)


def _between(variables: Sequence[Any], reads: dict[Any, list[Any]]) -> set[Any]:
    after, before = set(variables), set(variables)
    for var, operands in reads.items():
        if after.intersection(operands):
            after.add(var)
    for var, operands in reversed(reads.items()):
        if var in before:
            before.update(operands)
    return after & before


def _with_epilogues(core: set[Any], reads: dict[Any, list[Any]], flow: Flow) -> set[Any]:
    """Add the element-wise operators after ``core``, up to a value that a heavier one reads."""

    def follows(var: Any) -> bool:
        call = flow.value(var) if var in reads else None
        return isinstance(call, tvm.ir.Call) and op_name(call) in _AFTER

    inside = set(core)
    for var in reads:
        if var in inside and all(user in inside or follows(user) for user in flow.users(var)):
            inside.update(flow.users(var))
    return inside


def _with_copies(
    inside: set[Any], core: set[Any], reads: dict[Any, list[Any]], flow: Flow
) -> set[Any]:
    """Add the copies before ``core`` that nothing else needs, and slices, which cost nothing."""
    inside, taken = set(inside), set(core)
    for var in reversed(reads):
        call, users = flow.maker(var), set(flow.users(var))
        if call is None or not users & taken:
            continue
        name = op_name(call)
        is_scaling = name in ("multiply", "divide") and any(map(number_of, call.args))
        if name == "strided_slice" or (users <= inside and (name in _BEFORE or is_scaling)):
            inside.add(var)
            taken.add(var)
    return inside
