"""Makes one matmul of those that project the same input into heads, such as attention's three."""

from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.target import Target

from tunebook._ir.calls import (
    Array,
    array_of,
    is_weights,
    op_name,
    rewrite,
    shape_of,
    shared_name,
)
from tunebook._ir.flow import Flow


def merge_projections(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    flow = Flow(mod)
    #: For each projection's last variable, the merged result and its own columns in that.
    places: dict[Any, tuple[Any, int, int]] = {}

    def rule(builder: relax.BlockBuilder, var: Any, call: Any) -> Any:
        if op_name(call) == "matmul" and isinstance(call.args[0], relax.DataflowVar):
            found = (_projection(flow, user, call.args[0]) for user in flow.users(call.args[0]))
            group = [entry for entry in found if entry is not None]
            if len(group) > 1 and group[0][0] not in places:
                results, products, weights, biases = zip(*group, strict=True)
                product = relax.op.matmul(call.args[0], relax.const(np.hstack(weights)))
                merged = builder.emit(product, shared_name(products))
                if any(bias.any() for bias in biases):
                    biased = relax.op.add(merged, relax.const(np.hstack(biases)))
                    merged = builder.emit(biased, shared_name(results))
                ends = np.cumsum([len(bias) for bias in biases]).tolist()
                for result, start, end in zip(results, [0, *ends], ends, strict=False):
                    places[result] = merged, start, end
        if var not in places:
            return None
        merged, start, end = places[var]
        return relax.op.strided_slice(merged, [merged.ty.ndim - 1], [start], [end])

    return rewrite(mod, rule)


def _projection(flow: Flow, var: Any, source: Any) -> tuple[Any, Any, Array, Array] | None:
    """Return the result, product, weights and bias of a projection that is then split in heads."""
    call = flow.maker(var, "matmul")
    if call is None or not call.args[0].same_as(source) or not is_weights(call.args[1]):
        return None
    weights = array_of(call.args[1])
    if weights is None or weights.ndim != 2:
        return None
    result, bias = var, np.zeros(weights.shape[1], "float32")
    if (biased := flow.sole_user(var, "add")) is not None:
        added = next((array_of(arg) for arg in flow.value(biased).args if is_weights(arg)), None)
        is_bias = added is not None and added.size == len(bias) and added.shape[-1:] == bias.shape
        if added is None or not is_bias or shape_of(biased) != shape_of(var):
            return None
        result, bias = biased, added.reshape(-1)
    # A slice costs nothing only where the copy that splits the heads takes it in.
    return (result, var, weights, bias) if flow.sole_user(result, "reshape") is not None else None
