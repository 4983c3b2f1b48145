"""Makes one kernel of a layer norm or an RMS norm that was exported as a chain of operators."""

from typing import Any

import tvm
from tvm import relax, te
from tvm.target import Target

from tunebook._ir.calls import dtype_of, op_name, rewrite, shape_of
from tunebook._ir.flow import Flow, number_of
from tunebook._ir.kernel_calls import ANCHOR
from tunebook._ir.statements import scalar


def fuse_norms(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    flow = Flow(mod)

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        found = _scaled_by_root_mean_square(flow, call) if dtype_of(var) == "float32" else None
        if found is None:
            return None
        source, epsilon = found
        difference = flow.maker(source, "subtract")
        averaged = None if difference is None else _averaged(flow, difference.args[1])
        is_centred = averaged is not None and averaged.same_as(difference.args[0])
        name = "layer_norm" if is_centred else "rms_norm"
        # The scale and the shift that follow are element-wise, and fuse with this kernel.
        operands = averaged if is_centred else source, epsilon, is_centred
        return builder.call_te(_norm, *operands, primfunc_name_hint=name, primfunc_attrs=ANCHOR)

    return rewrite(mod, rule)


def _averaged(flow: Flow, var: Any) -> Any:
    """Return the tensor of whose last axis this is the mean."""
    call = flow.maker(var, "mean")
    if call is None or not call.attrs.keepdims or call.attrs.axis is None:
        return None
    rank, sizes = var.ty.ndim, shape_of(call.args[0])
    is_last = [int(axis) % rank for axis in call.attrs.axis] == [rank - 1]
    return call.args[0] if is_last and sizes and sizes[-1] else None


def _scaled_by_root_mean_square(flow: Flow, call: Any) -> tuple[Any, float] | None:
    """Match ``x / sqrt(mean(x * x) + epsilon)``, or the product with that reciprocal."""
    name = op_name(call)
    orders = {"divide": [call.args], "multiply": [call.args, list(call.args)[::-1]]}.get(name, [])
    for source, factor in orders:
        if name == "multiply":
            inverse = flow.maker(factor, "divide")
            if inverse is None or number_of(inverse.args[0]) != 1:
                continue
            factor = inverse.args[1]
        root = flow.maker(factor, "sqrt")
        total = None if root is None else flow.maker(root.args[0], "add")
        if total is None or (epsilon := number_of(total.args[1])) is None:
            continue
        square = flow.maker(_averaged(flow, total.args[0]), "power", "multiply")
        if square is None or not square.args[0].same_as(source) or call.ty.ndim != source.ty.ndim:
            continue
        is_power = op_name(square) == "power"
        if number_of(square.args[1]) == 2 if is_power else square.args[1].same_as(source):
            return source, epsilon
    return None


def _norm(x: te.Tensor, epsilon: float, is_centred: bool) -> te.Tensor:
    *rows, size = x.shape
    share = scalar(1 / int(size), "float32")

    def sums(term: Any, name: str) -> te.Tensor:
        k = te.reduce_axis((0, size), "k")
        return te.compute(rows, lambda *row: te.sum(term(*row, k), k), name)

    totals = sums(x, "totals")

    def centred(*at: Any) -> Any:
        return x(*at) - totals(*at[:-1]) * share if is_centred else x(*at)

    squares = sums(lambda *at: centred(*at) * centred(*at), "squares")
    factors = te.compute(
        rows,
        lambda *row: 1 / te.sqrt(squares(*row) * share + scalar(epsilon, "float32")),
        "factors",
    )
    return te.compute(x.shape, lambda *at: centred(*at) * factors(*at[:-1]), "normal")
