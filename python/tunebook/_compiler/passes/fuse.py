"""Groups operators into kernels, and notes which variables of the graph each kernel computes.

TVM's pass renames variables and merges equal groups, so the names are found again afterwards: a
call is recognised by its function and, recursively, by its arguments.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import tvm
from tvm import relax, s_tir, tirx
from tvm.target import Target

from tunebook._ir.analysis import find
from tunebook._ir.calls import calls, graphs, op_name
from tunebook._ir.kernel_calls import ALONE

_VARIABLES = "tunebook.variables"


def fuse_operators(mod: tvm.IRModule, _target: Target) -> tvm.IRModule:
    """Run TVM's ``FuseOps``. The kernels are the same as without the notes."""
    fused = relax.transform.FuseOps()(mod)
    while apart := _unfusable(fused):
        mod = mod.clone()
        for name in apart:
            mod[mod.get_global_var(name)] = mod[name].with_attrs(ALONE)
        fused = relax.transform.FuseOps()(mod)
    computed: dict[str, dict[str, None]] = defaultdict(dict)  # each an ordered set
    for var, func in graphs(mod):
        numbering, names = _Numbering(), defaultdict(list)
        for _, number, name in numbering.calls(mod, func):
            names[number].append(name)
        for kernel, number, _ in numbering.calls(fused, fused[var.name_hint]):
            computed[kernel] |= dict.fromkeys(names[number])
    return fused.with_attr(_VARIABLES, {kernel: list(own) for kernel, own in computed.items()})


def is_fused(mod: tvm.IRModule) -> bool:
    """Tell whether stock TVM has fused a graph already.

    Stock first lowers every operator to a kernel, and gives each kernel an ``op_pattern``. A kernel
    that it then makes by fusing has no pattern, and has several blocks until it is scheduled.
    """
    kernels = [func for _, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)]
    bare = [func for func in kernels if "op_pattern" not in func.attrs]
    operators = (call.op for call in calls(mod) if isinstance(call.op, tvm.ir.Op))
    if not bare or any(op.get_attr("FLegalize") for op in operators):
        return False
    if len(bare) < len(kernels):
        return True
    unscheduled = (func for func in bare if "tirx.is_scheduled" not in func.attrs)
    return all(len(find(func.body, s_tir.SBlock)) > 2 for func in unscheduled)  # with the root


def _unfusable(fused: tvm.IRModule) -> set[str]:
    """Return the kernels that are handed a size, in groups that take both a size and a shape.

    TVM's ``FuseTIR`` fails on a group that has both kinds of parameter.
    """
    kernels = set()
    for _, func in fused.functions_items():
        if not isinstance(func, relax.Function) or not func.attrs.get("Primitive"):
            continue
        kinds = {type(param.ty) for param in func.params} - {relax.TensorType, relax.TupleType}
        if relax.ShapeType in kinds and len(kinds) > 1:
            for call in (binding.value for block in func.body.blocks for binding in block.bindings):
                is_kernel = isinstance(call, tvm.ir.Call) and op_name(call) == "call_tir"
                if is_kernel and any(
                    not isinstance(a.ty, relax.TensorType) for a in call.args[1].fields
                ):
                    kernels.add(str(call.args[0].name_hint))
    return kernels


def variables_of(mod: tvm.IRModule, function: str) -> list[str]:
    """Return the names of the variables that a kernel computes, over all of its calls."""
    return [str(name) for name in (mod.get_attr(_VARIABLES) or {}).get(function, ())]


def move_variables(mod: tvm.IRModule, heirs: Mapping[str, str]) -> tvm.IRModule:
    """Note that each kernel's heir now computes its variables."""
    computed: dict[str, dict[str, None]] = defaultdict(dict)
    for kernel, heir in heirs.items():
        computed[heir] |= dict.fromkeys(variables_of(mod, kernel))
    return mod.with_attr(_VARIABLES, {kernel: list(own) for kernel, own in computed.items()})


class _Numbering:
    """Gives one number to values that are computed in the same way."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def calls(self, mod: tvm.IRModule, func: Any) -> Iterator[tuple[str, int, str]]:
        """Yield the kernel, the number and the variable's name of each operator's call."""
        values = {param: self._number(("input", at)) for at, param in enumerate(func.params)}
        return self._walk(mod, func.body, values, None)

    def _walk(
        self, mod: tvm.IRModule, body: Any, values: dict[Any, Any], kernel: str | None
    ) -> Iterator[tuple[str, int, str]]:
        for binding in (binding for block in body.blocks for binding in block.bindings):
            value = binding.value
            if isinstance(value, relax.If):
                yield from self._walk(mod, value.true_branch, values, kernel)
                yield from self._walk(mod, value.false_branch, values, kernel)
            if group := _group_called(mod, value):
                arguments = [self._value(argument, values) for argument in value.args]
                inner = dict(zip(mod[group].params, arguments, strict=True))
                yield from self._walk(mod, mod[group].body, inner, group)
                values[binding.var] = self._value(mod[group].body.body, inner)
                continue
            values[binding.var] = self._value(value, values)
            if isinstance(value, tvm.ir.Call) and op_name(value).startswith("call_tir"):
                function = kernel or str(value.args[0].name_hint)
                yield function, values[binding.var], str(binding.var.name)

    def _value(self, expr: Any, values: dict[Any, Any]) -> Any:
        """Return a number, or for a tuple that is written out, a tuple of values."""
        if isinstance(expr, relax.Tuple):
            return tuple(self._value(field, values) for field in expr.fields)
        if isinstance(expr, relax.TupleGetItem):
            whole = self._value(expr.tuple_value, values)
            return (
                whole[expr.index] if isinstance(whole, tuple) else self._number((whole, expr.index))
            )
        if isinstance(expr, tvm.ir.Call) and op_name(expr).startswith("call_tir"):
            return self._number((str(expr.args[0].name_hint), self._value(expr.args[1], values)))
        if isinstance(expr, tvm.ir.Call):
            return self._number((op_name(expr), *(self._value(a, values) for a in expr.args)))
        if isinstance(expr, tvm.ir.GenericConst):
            return self._number(("constant", expr.__chandle__()))
        return values.get(expr, -1) if isinstance(expr, tvm.ir.Var) else -1

    def _number(self, key: Any) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _group_called(mod: tvm.IRModule, value: Any) -> str | None:
    if isinstance(value, tvm.ir.Call) and isinstance(value.op, tvm.ir.GlobalVar):
        callee = mod[value.op.name_hint]
        if isinstance(callee, relax.Function) and callee.attrs.get("Primitive"):
            return str(value.op.name_hint)
    return None
