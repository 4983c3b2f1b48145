"""Runs an ONNX file in ONNX Runtime."""

import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tunebook._check.inputs import Inputs
from tunebook._check.verdict import Engine, nudged
from tunebook._compiler.frontend.onnx.order import all_nodes
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array

#: Operators that turn some numbers into NaN.
_PARTIAL = ("Acos", "Acosh", "Asin", "Atanh", "Div", "Log", "Log1p", "Pow", "ReduceLogSum", "Sqrt")
#: Operators whose float constants only scale or shift.
_SCALES = re.compile(r"(Add|Mul|\w*Normalization|\w*[Qq]uantize\w*|Q[A-Z]\w*|MatMulInteger\w*)$")


def without_weights(path: str) -> Any:
    """Load a model, but not the weights that it keeps in other files."""
    return onnx.load(path, format="protobuf", load_external_data=False)


def onnx_runtime(
    path: str,
    threads: int,
    values: Sequence[str] | None = None,
    is_exact: bool = True,
    timeout_s: float | None = None,
    nudge_seed: int | None = None,
) -> Engine:
    """Return an engine that gives the model's outputs, or else these values of its graph.

    With a ``nudge_seed``, the model's scales and shifts are moved by a few roundings.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if is_exact:
        # Without VNNI, its faster 8-bit kernels saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
    source: str | bytes = path
    if values is not None or nudge_seed is not None:
        model, folder = without_weights(path), str(Path(path).parent.absolute())
        if values is not None:
            del model.graph.output[:]
            model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, values))
        if nudge_seed is not None:
            _nudge_scales(model.graph, np.random.default_rng(nudge_seed))
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
        source = model.SerializeToString()
    providers = ["CPUExecutionProvider"]
    session = _attempt(
        onnxruntime.InferenceSession, source, options, providers, enable_fallback=False
    )

    def run(inputs: Inputs) -> list[Array]:
        if timeout_s is None:
            return list(_attempt(session.run, None, inputs))
        switch = onnxruntime.RunOptions()
        (timer := threading.Timer(timeout_s, setattr, (switch, "terminate", True))).start()
        try:
            return list(_attempt(session.run, None, inputs, switch))
        except TunebookError as error:
            if switch.terminate:
                raise TunebookError(f"it does not end within {timeout_s:g} s") from error
            raise
        finally:
            timer.cancel()

    return run


def _nudge_scales(graph: Any, rng: np.random.Generator) -> None:
    nodes = all_nodes(graph.node)
    # An exponent or a size may have to be a whole number.
    fixed = {name for node in nodes if not _SCALES.match(node.op_type) for name in node.input}
    for tensor in graph.initializer:
        is_at_hand = tensor.data_type == onnx.TensorProto.FLOAT and not tensor.external_data
        if is_at_hand and tensor.name not in fixed:
            moved = nudged(onnx.numpy_helper.to_array(tensor), rng)
            tensor.CopyFrom(onnx.numpy_helper.from_array(moved, tensor.name))


def _attempt(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return call(*arguments, **options)
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise TunebookError(" ".join(str(error).split())[-300:].rstrip(".")) from error


def makes_nan(path: str, inputs: Inputs) -> bool:
    """Tell whether a NaN arises inside a model. What a maximum or a cast makes of one is open."""
    values = [n.output[0] for n in without_weights(path).graph.node if n.op_type in _PARTIAL]
    try:
        return bool(values) and any(
            np.isnan(array).any() for array in onnx_runtime(path, 1, values)(inputs)
        )
    except TunebookError:
        return False
