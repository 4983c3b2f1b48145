"""Conditions on the data, which make a call raise where they do not hold."""

from typing import Any

from tvm import relax, tirx

from tunebook._compiler.frontend.builder.sizes import ShapeError, Size, is_fixed
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.passes.check_indices import REQUIRED
from tunebook._ir.statements import scalar


def require(condition: Tensor, cause: str) -> None:
    """Raise ``cause`` at a call in which any element of a condition is false."""
    require_within(condition, 1, 1, cause)


def require_within(values: Tensor, low: Size, high: Size, cause: str) -> None:
    """Raise ``cause`` at a call in which a whole number lies outside ``low`` to ``high``.

    The test is a kernel of its own, which may run late and is left out on a GPU. So the kernels
    that use the values must still stay inside their tensors.
    """
    graph = values.graph
    if values.is_constant and is_fixed(low, high):
        if ((values.array < low) | (values.array > high)).any():
            raise ShapeError(cause)
        return

    def is_valid(*at: Any) -> Any:
        value = values[at].astype("int64")
        return tirx.And(value >= scalar(low, "int64"), value <= scalar(high, "int64"))

    verdict = graph.compute(values.shape, is_valid, "check", **{REQUIRED: cause}).expr
    # Nothing uses the verdict. TVM keeps it for a cast of a value whose type it cannot see.
    hidden = relax.op.call_pure_packed("vm.builtin.copy", verdict, ty_args=relax.AnyType())
    graph.builder.match_cast(graph.bind(hidden), relax.TensorType(dtype="bool"))
