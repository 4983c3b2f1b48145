"""Reading and replacing the calls of a Relax graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import tvm
from tvm import relax

from tunebook._ir.analysis import constant

Array = npt.NDArray[Any]
#: Given the builder, the variable being bound and its call, returns a replacement or None.
Rule = Callable[[relax.BlockBuilder, Any, Any], Any]

BYTES = ("int8", "uint8")
#: No label of a node has three underscores in a row.
NAME_SEPARATOR = "___"


def op_name(call: Any) -> str:
    return str(getattr(call.op, "name", "")).removeprefix("relax.")


def array_of(expr: Any) -> Array | None:
    """Return the value of a constant tensor. It may be the constant's own memory."""
    if not (isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.value, tvm.runtime.Tensor)):
        return None
    if dtype_of(expr) not in ("float16", "float32", "int32", *BYTES):
        return np.asarray(expr.value.numpy())
    view = np.from_dlpack(expr.value)
    view.flags.writeable = False
    return view


def values_of(constant: Any) -> Array:
    array = array_of(constant)
    assert array is not None, "it is known to be a constant"
    return array


def with_attrs(attrs: Any, **changes: Any) -> Any:
    """Return a copy of an operator's attributes, with some of them changed."""
    kind = attrs.__tvm_ffi_type_info__
    fields = {field.name: getattr(attrs, field.name) for field in kind.fields}
    return tvm.ir.make_node(kind.type_key, **fields | changes)


def is_weights(expr: Any) -> bool:
    is_constant = isinstance(expr, tvm.ir.GenericConst) and dtype_of(expr) == "float32"
    return is_constant and 0 not in (shape_of(expr) or ())


def dtype_of(expr: Any) -> str | None:
    is_known = isinstance(expr.ty, relax.TensorType) and expr.ty.dtype is not None
    return str(expr.ty.dtype.dtype) if is_known else None


def shape_of(expr: Any) -> list[int | None] | None:
    """Return a tensor's sizes, None standing for a symbolic one or for an unknown shape."""
    shape = getattr(expr.ty, "shape", None)
    return [constant(size) for size in shape.values] if isinstance(shape, relax.ShapeExpr) else None


def graphs(mod: tvm.IRModule) -> Iterator[tuple[Any, Any]]:
    return ((var, func) for var, func in mod.functions_items() if isinstance(func, relax.Function))


def calls(mod: tvm.IRModule) -> list[Any]:
    """Return the calls of every graph function, in order."""
    found: list[Any] = []
    for _, func in graphs(mod):
        relax.analysis.post_order_visit(func, found.append)
    return [expr for expr in found if isinstance(expr, tvm.ir.Call)]


def shared_name(variables: Iterable[Any]) -> str:
    """Return a name for one variable that does the work of all these."""
    return NAME_SEPARATOR.join(str(var.name) for var in variables)


class _NamingBuilder:
    """A builder that names new variables after the one that they replace.

    A variable's name is all that ties a kernel to the nodes of the user's model.
    """

    def __init__(self, builder: relax.BlockBuilder, replaced: Any) -> None:
        self._builder, self._replaced = builder, replaced

    def emit(self, expr: Any, name_hint: str = "") -> Any:
        return self._builder.emit(expr, name_hint or str(self._replaced.name))

    def emit_te(self, *args: Any, **kwargs: Any) -> Any:
        return self.emit(self._builder.call_te(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._builder, name)


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):  # type: ignore[misc]
    def __init__(self, mod: tvm.IRModule, rule: Rule) -> None:
        super().__init__(mod)
        self._rule = rule

    def visit_var_binding_(self, binding: Any) -> None:
        builder, var, value = self.builder_, binding.var, binding.value
        # No variable is ever replaced, so a call's arguments need no visit.
        if not isinstance(value, tvm.ir.Call):
            binding = relax.VarBinding(var, self.visit_expr(value))
        elif (replacement := self._rule(_NamingBuilder(builder, var), var, value)) is not None:
            binding = relax.VarBinding(var, builder.normalize(replacement))
        builder.emit_normalized(binding)


def rewrite(mod: tvm.IRModule, rule: Rule) -> tvm.IRModule:
    """Offer each call to ``rule``. A replacement must have the type of the call it replaces."""
    rewriter = _Rewriter(mod, rule)
    for var, func in graphs(mod):
        rewriter.builder_.update_func(var, rewriter.visit_expr(func))
    return rewriter.builder_.finalize()
