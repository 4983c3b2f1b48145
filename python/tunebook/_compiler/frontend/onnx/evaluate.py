"""Works out a node whose inputs are all constants, with ONNX Runtime."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from tunebook._compiler.frontend.builder.tensor import Array


def evaluate(proto: Any, opset: int, inputs: Sequence[Array | None]) -> list[Array | None] | None:
    """Return the node's outputs, or None if ONNX Runtime cannot compute them as tensors."""
    from tunebook import _real_onnxruntime as onnxruntime

    helper = onnx.helper
    names = ["" if array is None else f"in{place}" for place, array in enumerate(inputs)]
    feeds = {name: array for name, array in zip(names, inputs, strict=True) if array is not None}
    outputs = [name and f"out{place}" for place, name in enumerate(proto.output)]
    node = helper.make_node(proto.op_type, names, outputs, domain=proto.domain)
    node.attribute.extend(proto.attribute)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
    model = helper.make_model(
        helper.make_graph([node], "constant", declared, results),
        opset_imports=[helper.make_opsetid(proto.domain, opset)],
        ir_version=8,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
        )
        arrays = session.run(None, {name: np.asarray(a, order="C") for name, a in feeds.items()})
    except Exception:  # ONNX Runtime's errors have no common base
        return None
    if not all(isinstance(array, np.ndarray) and array.dtype.kind in "biuf" for array in arrays):
        return None
    found = iter(arrays)
    return [next(found) if name else None for name in outputs]
