"""Runs an ONNX file in ONNX Runtime."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tunebook import _real_onnxruntime as real
from tunebook._check.exact import make_exact
from tunebook._check.inputs import Engine, Inputs, nudged
from tunebook._check.nans import Doubt, doubts
from tunebook._check.noise import Noise
from tunebook._check.rounded_data import RIVAL_STEPS, round_data
from tunebook._compiler.frontend.onnx.editing import Replacement, replace_nodes
from tunebook._compiler.frontend.onnx.files import resolve_weights
from tunebook._compiler.frontend.onnx.order import all_nodes
from tunebook._errors import TunebookError
from tunebook._external_weights import read_model
from tunebook._runtime.arguments import Array

#: Operators whose float constants only scale or shift.
_SCALES = re.compile(r"(Add|Mul|\w*Normalization|\w*[Qq]uantize\w*|Q[A-Z]\w*|MatMulInteger\w*)$")
#: The share by which a weight is moved: a few roundings of its type.
_NUDGES = {onnx.TensorProto.FLOAT: 1e-6, onnx.TensorProto.FLOAT16: 1e-3}
_LARGEST_PROTO = 2**31 - 1


def as_file(model: Any, folder: Path) -> Path | None:
    """Return a model's file, which is written to ``folder`` if need be. None if it is too large."""
    from google.protobuf.message import EncodeError

    if isinstance(model, Path):
        return model
    try:
        data: bytes = model.SerializeToString()
    except (EncodeError, ValueError):
        return None
    if len(data) > _LARGEST_PROTO:
        return None
    (path := folder / "model.onnx").write_bytes(data)
    return path


def without_weights(path: str) -> Any:
    """Load a model, but neither its large weights nor those that it keeps in other files."""
    return read_model(Path(path))


def fastest(path: str, threads: int) -> Engine:
    """Return an engine that runs a model as ONNX Runtime's users do, for timing it."""
    session = _session(path, _options(threads))
    return lambda inputs: list(_attempt(session.run, None, inputs))


def onnx_runtime(
    path: str,
    threads: int,
    values: Sequence[str] | None = None,
    timeout_s: float | None = None,
    nudge_seed: int | None = None,
    data_steps: float | None = None,
) -> Engine:
    """Return an exact engine that gives the model's outputs, or else these values of its graph.

    With a ``nudge_seed``, the model's scales and shifts are moved by a few roundings. With
    ``data_steps``, matmuls that may round their data do so, to that many steps either side of zero.
    """
    options = _options(threads)
    # Its optimiser fuses some graphs that only look like a layer norm or an attention.
    options.graph_optimization_level = real.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False  # it would keep the memory of the largest run
    # Its idle threads would spin while the library runs, and while outputs are compared.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = without_weights(path)
    names = outputs_of(model) if values is None else list(values)
    declared = {value.name: value for value in model.graph.output}
    for node in model.graph.node:
        if node.op_type == "ZipMap":
            declared.pop(node.output[0], None)
    outputs = [declared.get(n) or onnx.helper.make_empty_tensor_value_info(n) for n in names]
    del model.graph.output[:]
    model.graph.output.extend(outputs)
    if nudge_seed is not None:
        _nudge_scales(model.graph, np.random.default_rng(nudge_seed))
    replace_nodes(model.graph, _without_maps)
    if data_steps is not None:
        round_data(model, data_steps)
    weights = make_exact(model, Path(path))
    # Given a model as bytes, it refuses links that leave the folder, as in a Hugging Face cache.
    folder = str(resolve_weights(model, Path(path)))
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    noise, source = Noise(model), model.SerializeToString()
    del model, declared, outputs
    session = _session(source, options)

    def run(inputs: Inputs) -> list[Array]:
        while True:
            try:
                return _run(session, names, inputs | weights | noise.inputs, timeout_s)
            except TunebookError as error:
                if not noise.lengthen_after(error.__cause__):
                    raise

    return run


def rivals_of(load: Callable[..., Engine]) -> Callable[[], Iterator[Engine]]:
    """Return ``Pair.rivals``. ``load`` is ``onnx_runtime`` with its first arguments."""
    first = cache(partial(load, data_steps=RIVAL_STEPS[0]))  # it is seldom not enough

    def rivals() -> Iterator[Engine]:
        yield first()
        yield from (load(data_steps=steps) for steps in RIVAL_STEPS[1:])

    return rivals


def _options(threads: int) -> Any:
    options = real.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return options


def _session(source: str | bytes, options: Any) -> Any:
    providers = ["CPUExecutionProvider"]
    return _attempt(real.InferenceSession, source, options, providers, enable_fallback=False)


def _run(session: Any, names: list[str], inputs: Inputs, timeout_s: float | None) -> list[Array]:
    switch = real.RunOptions()
    timer = threading.Timer(
        timeout_s or threading.TIMEOUT_MAX, setattr, (switch, "terminate", True)
    )
    timer.start()
    try:
        return list(_attempt(session.run, names, inputs, switch))
    except TunebookError as error:
        if switch.terminate:
            raise TunebookError(f"it does not end within {timeout_s:g} s") from error
        raise
    finally:
        timer.cancel()


def _without_maps(node: Any) -> Replacement | None:
    """A library gives a ZipMap's plain array."""
    if node.op_type != "ZipMap":
        return None
    return Replacement("", [onnx.helper.make_node("Identity", node.input, node.output)])


def _nudge_scales(graph: Any, rng: np.random.Generator) -> None:
    nodes = all_nodes(graph.node)
    # An exponent or a size may have to be a whole number.
    fixed = {name for node in nodes if not _SCALES.match(node.op_type) for name in node.input}
    for tensor in graph.initializer:
        if tensor.data_type in _NUDGES and not tensor.external_data and tensor.name not in fixed:
            moved = nudged(onnx.numpy_helper.to_array(tensor), rng, _NUDGES[tensor.data_type])
            tensor.CopyFrom(onnx.numpy_helper.from_array(moved, tensor.name))


def _attempt(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return call(*arguments, **options)
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise TunebookError(" ".join(str(error).split())[-300:].rstrip(".")) from error


def doubts_of(path: str, outputs: Sequence[str], inputs: Inputs) -> list[Doubt]:
    """Return what a NaN inside the model leaves open of each output, on these inputs."""
    return doubts(without_weights(path).graph, outputs, partial(onnx_runtime, path, 1), inputs)


def outputs_of(model: Any) -> list[str]:
    return [value.name for value in model.graph.output]
