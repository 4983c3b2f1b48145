"""Takes the large weights out of a model, so that they can travel or be replaced as plain arrays.

TVM serialises weights as text, at some 20 MB a second.
"""

from typing import Any

import tvm
from tvm import relax

from tunebook._ir.calls import Array, array_of

# Smaller constants stay in the graph, where an operator may need to know their values.
_LARGE_BYTES = 4096


@relax.expr_functor.mutator
class _WeightsToParameters(relax.PyExprMutator):  # type: ignore[misc]
    def __init__(self, mod: tvm.IRModule) -> None:
        super().__init__(mod)
        #: The parameter that stands for each constant.
        self.parameters: dict[Any, Any] = {}
        self.arrays: list[Array] = []

    def visit_generic_const_(self, constant: Any) -> Any:
        if constant not in self.parameters:
            array = array_of(constant)
            if array is None or array.nbytes < _LARGE_BYTES:
                return constant
            self.parameters[constant] = relax.Var(f"weights_{len(self.arrays)}", constant.ty)
            self.arrays.append(array)
        return self.parameters[constant]


def without_weights(mod: tvm.IRModule) -> tuple[tvm.IRModule, list[Array]]:
    """Return a model whose ``main`` takes its large weights after its inputs, and those weights."""
    mod, lifter = mod.clone(), _WeightsToParameters(mod)
    main = lifter.visit_expr(mod["main"])
    parameters = [*main.params, *lifter.parameters.values()]
    mod["main"] = relax.Function(parameters, main.body, main.ret_ty, main.is_pure, main.attrs)
    return mod, lifter.arrays
