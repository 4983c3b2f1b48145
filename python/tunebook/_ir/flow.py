"""What makes each variable of a graph, and what uses it."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from tunebook._ir.analysis import constant, find
from tunebook._ir.calls import array_of, graphs, op_name
from tunebook._ir.statements import as_expr, substituted

#: The attribute of ``main`` with the ranges to tile for, if some dimension has no upper bound.
USUAL_RANGES = "tunebook.usual_ranges"
_SIZE_FROM_DATA = 256


class Flow:
    """Only dataflow variables are followed, so a pattern never reaches into another block."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self._values: dict[Any, Any] = {}
        self._users: dict[Any, list[Any]] = defaultdict(list)
        for _, func in graphs(mod):
            for binding in (binding for block in func.body.blocks for binding in block.bindings):
                if isinstance(binding, relax.VarBinding):
                    self._values[binding.var] = binding.value
                for var in relax.analysis.free_vars(binding.value):
                    self._users[var].append(binding.var)

    def value(self, var: Any) -> Any:
        return self._values.get(var)

    def maker(self, expr: Any, *names: str) -> Any:
        """Return the call that makes a value, if it is of one of these operators, or of any."""
        call = self._values.get(expr) if isinstance(expr, relax.DataflowVar) else None
        return (
            call
            if isinstance(call, tvm.ir.Call) and op_name(call) in (names or [op_name(call)])
            else None
        )

    def users(self, var: Any) -> list[Any]:
        """Return the variables whose values read this one."""
        return self._users[var]

    def sole_user(self, var: Any, *names: str) -> Any:
        """Return the one variable that reads this one, if one of these operators makes it."""
        if not isinstance(var, relax.DataflowVar) or len(self._users[var]) != 1:
            return None
        (user,) = self._users[var]
        call = self._values.get(user)
        return user if isinstance(call, tvm.ir.Call) and op_name(call) in names else None


def sizes_of(expr: Any) -> list[Any] | None:
    """Return a tensor's sizes, as numbers where they are fixed."""
    shape = getattr(expr.ty, "shape", None)
    if not isinstance(shape, relax.ShapeExpr):
        return None
    return [size if constant(size) is None else constant(size) for size in shape.values]


def number_of(expr: Any) -> float | None:
    """Return the value of a constant that has one element."""
    is_single = isinstance(expr, tvm.ir.GenericConst) and all(
        size == 1 for size in sizes_of(expr) or ()
    )
    array = array_of(expr) if is_single else None
    return None if array is None else float(array.item())


def likely_size(low: int, high: int) -> int:
    """Return the middle of a range by ratio, since sizes matter by their order of magnitude."""
    return max(low, round(math.sqrt(max(low, 1) * high)))


def bounds_of(mod: tvm.IRModule, *, are_sure: bool = False) -> dict[str, tuple[int, int]]:
    """Return each varying dimension's range. Unless they ``are_sure``, some are guesses."""
    attrs = mod["main"].attrs if "main" in mod else {}
    if not are_sure and (usual := attrs.get(USUAL_RANGES)):
        return {str(name): (int(low), int(high)) for name, (low, high) in usual.items()}
    lowest, highest = (attrs.get(f"tir_var_{side}_bound") or {} for side in ("lower", "upper"))
    return {str(name): (int(lowest.get(name, 1)), int(highest[name])) for name in highest}


def likely_shape(mod: tvm.IRModule, tensor: Any) -> list[int] | None:
    """Return a tensor's sizes when those of the inputs are in the middle of their ranges."""
    shape = shape_at(tensor, {name: likely_size(*ends) for name, ends in bounds_of(mod).items()})
    return shape and [max(size, 1) for size in shape]


def guessed_shape(mod: tvm.IRModule, tensor: Any) -> list[int]:
    """As ``likely_shape``, with a guess for each size that depends on the data."""
    return [guessed_size(mod, as_expr(size)) for size in sizes_of(tensor) or ()]


def guessed_size(mod: tvm.IRModule, size: Any) -> int:
    dims = {str(var.name): _SIZE_FROM_DATA for var in find(size, tvm.ir.Var)}
    dims |= {name: likely_size(*ends) for name, ends in bounds_of(mod).items()}
    return max(size_at(size, dims) or 1, 1)


def shape_at(tensor: Any, dims: Mapping[str, int]) -> list[int] | None:
    """Return a tensor's sizes when the named dimensions have these, or None if that leaves any."""
    numbers = [size_at(as_expr(size), dims) for size in sizes_of(tensor) or ()]
    return None if None in numbers else [number or 0 for number in numbers]


def size_at(size: Any, dims: Mapping[str, int]) -> int | None:
    values = {var: as_expr(dims[var.name]) for var in find(size, tvm.ir.Var) if var.name in dims}
    return constant(tvm.sym.Analyzer().simplify(substituted(size, values)))
