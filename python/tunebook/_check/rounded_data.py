"""Judges the outputs of a model that lets ``MatMulNBits`` round its data to 8 bits.

A library may be as far from the exact result as ONNX Runtime's own rounding takes it. Whether
ONNX Runtime does round depends on its release and on the processor. So a *rival* is the exact model
with that rounding spelled out in standard operators.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from tunebook._comparing import Comparison, compare, squared_errors
from tunebook._compiler.frontend.onnx.editing import Replacement, replace_nodes
from tunebook._compiler.frontend.onnx.order import all_nodes
from tunebook._runtime.arguments import Array

#: ONNX Runtime scales a block's largest magnitude to the first. The others round each value
#: differently, which shows how much of an error is chance. Their errors are scaled to the first's.
RIVAL_STEPS = (127, 101, 160, 113, 143, 90, 180, 80)
# Over the worst rival's, the library's largest error may be this, and its root mean square this.
_LARGEST, _MEAN = 2.5, 1.25
# The latter grows by the ratio of the worst rival's error to the best's, up to this.
_MOST_SPREAD = 4.0
# With an error above this share, rounding could hide a fault.
_UNSTABLE = 0.2
_ANY = 1e9


def may_round_data(node: Any) -> bool:
    is_low = any(a.name == "accuracy_level" and a.i == 4 for a in node.attribute)
    return bool(node.op_type == "MatMulNBits" and is_low)


def round_data(model: Any, steps: float) -> None:
    """Round the data of each matmul that may, in blocks as long as those of its weights."""
    numbers = itertools.count()
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    constants = (node for node in all_nodes(model.graph.node) if node.op_type == "Constant")
    types |= {node.output[0]: node.attribute[0].t.data_type for node in constants}

    def rounded(node: Any) -> Replacement | None:
        if not may_round_data(node):
            return None
        new, sizes = (
            Replacement(f"tunebook_rounded_{next(numbers)}"),
            {a.name: a.i for a in node.attribute},
        )
        data = _rounded(new, node.input[0], sizes["K"], sizes["block_size"], steps)
        if dtype := types.get(node.input[2]):  # the scales have the data's type
            data = new.add("Cast", data, to=dtype)
        else:
            data = new.add("CastLike", data, node.input[0])
        new.nodes.append(changed := onnx.NodeProto())
        changed.CopyFrom(node)
        changed.input[0] = data
        return new

    for owner in (model.graph, *model.functions):
        replace_nodes(owner, rounded)


def _rounded(new: Replacement, data: str, depth: int, block: int, steps: float) -> str:
    def whole(*numbers: int) -> str:
        return new.constant(np.array(numbers, "int64"))

    rows = new.add("Reshape", new.add("Cast", data, to=TensorProto.FLOAT), whole(-1, depth))
    padded = new.add("Pad", rows, whole(0, 0, 0, -depth % block))
    blocks = new.add("Reshape", padded, whole(-1, 1, block))
    largest = new.add("GlobalMaxPool", new.add("Abs", blocks))  # the same in every opset
    step = new.add("Div", largest, new.constant(np.float32(steps)))
    step = new.add("Max", step, new.constant(np.finfo("float32").tiny))
    blocks = new.add("Mul", new.add("Round", new.add("Div", blocks, step)), step)
    padded = new.add("Reshape", blocks, new.add("Shape", padded))
    rows = new.add("Slice", padded, whole(0), whole(depth), whole(1))
    return new.add("Reshape", rows, new.add("Shape", data))


def compared_with_rivals(
    got: Array, wanted: Array, rivals: Iterable[Array], tolerance: float
) -> Comparison | None:
    """Take rivals until their errors explain the library's. With none, return None."""
    result, largest, means = None, list[float](), list[float]()
    # The error of a few values is mostly chance.
    margin, is_float = _MEAN + 4 / math.sqrt(max(wanted.size, 1)), wanted.dtype.kind == "f"
    for steps, rival in zip(RIVAL_STEPS, rivals, strict=False):
        share = steps / RIVAL_STEPS[0]
        largest.append(share * compare(rival, wanted, _ANY, flips=1, least_scale=0).error)
        if not math.isfinite(largest[-1]):  # rounding changes even its shape, or where it is NaN
            return Comparison(math.inf, tolerance, is_decided=False)
        means.append(share * _mean_error(rival, wanted) if is_float else largest[-1])
        # In a deep model a few roundings decide the error, so it varies widely from run to run.
        spread = min(max(means) / min(means), _MOST_SPREAD) if min(means) else _MOST_SPREAD
        limit = max(tolerance, max(_LARGEST, margin * spread) * max(largest))
        result = compare(got, wanted, limit, flips=limit, least_scale=0)
        if is_float and not result.mismatch:
            ours, limit = _mean_error(got, wanted), max(tolerance, margin * spread * max(means))
            if ours > limit:
                cause = f"is off by {ours:.2g} on average, where 8-bit data explains {limit:.2g}"
                result = Comparison(ours, limit, mismatch=cause)
        if not result.mismatch:
            return replace(result, is_decided=result.error <= _UNSTABLE)
    return result


def _mean_error(got: Array, wanted: Array) -> float:
    gaps, sizes = squared_errors(got, wanted, [])[0]
    return math.sqrt(gaps / (sizes or 1))
