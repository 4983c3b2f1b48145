"""Gives an ONNX model's inputs their shapes, has its graph converted, and types its outputs."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from tvm import relax

from tunebook._compiler.frontend.builder import control
from tunebook._compiler.frontend.builder.graph import Graph, tensor_type
from tunebook._compiler.frontend.builder.sizes import RefusalError
from tunebook._compiler.frontend.builder.tensor import WIDER, Tensor
from tunebook._compiler.frontend.dimensions import Declared, GivenSizes, InputSizes
from tunebook._compiler.frontend.model import Model
from tunebook._compiler.frontend.onnx import files
from tunebook._compiler.frontend.onnx.importer import Importer, Refusal, opsets_of
from tunebook._compiler.frontend.onnx.node import STANDARD
from tunebook._errors import TunebookError
from tunebook._tvm.messages import reason

# Before this opset, operators broadcast by attributes of their own.
_OLDEST_OPSET = 7
_progress = logging.getLogger("tunebook.progress")


def inputs_of(graph: Any) -> list[Any]:
    """Return the true inputs. Old exporters list the weights among them too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def from_onnx(source: Path | Any, given: GivenSizes, outputs: Sequence[str] | None = None) -> Model:
    """Convert a file or a ``ModelProto``, which is left unchanged.

    With ``outputs``, only those values are computed, in the types that we compute them in.
    """
    _progress.info("reading the model")
    proto, path = files.open_model(source)
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "outputs"
        raise TunebookError(
            f"the ONNX model has no {missing}; the file may be cut short. "
            "Download or export it again."
        )
    proto, graph = _upgraded(proto), Graph()
    inputs = inputs_of(proto.graph)
    dtypes = [_input_dtype(value) for value in inputs]
    sizes = InputSizes(graph.sizes, {value.name: _declared(value) for value in inputs}, given)
    params = [
        relax.Var(f"input{place}", tensor_type(sizes.shapes[value.name], dtype))
        for place, (value, dtype) in enumerate(zip(inputs, dtypes, strict=True))
    ]
    importer = Importer(proto, path, graph)
    wanted = [*map(onnx.helper.make_empty_tensor_value_info, outputs or ())] or proto.graph.output

    def body() -> Any:
        graph.inputs = [graph.wrap(param) for param in params]
        tensors = {
            value.name: graph.require_shape(_widened(tensor), sizes.related(value.name))
            for value, tensor in zip(inputs, graph.inputs, strict=True)
        }
        results = importer.convert(tensors, [value.name for value in wanted])
        if results is None:
            raise TunebookError(_refusal_text(importer.refusals))
        typed = [_output(value, result) for value, result in zip(wanted, results, strict=True)]
        return typed[0] if len(typed) == 1 else relax.Tuple(typed)

    try:
        mod = control.finished(graph, params, body)
    except RefusalError as error:
        raise TunebookError(f"cannot convert the model: {error}") from error
    return Model(
        mod,
        inputs=tuple(value.name for value in inputs),
        outputs=tuple(value.name for value in wanted),
        nodes=importer.nodes,
        bounds=sizes.bounds,
        dimensions=sizes.names,
    )


def _upgraded(proto: Any) -> Any:
    opset = opsets_of(proto).get(STANDARD, _OLDEST_OPSET)
    if opset >= _OLDEST_OPSET:
        return proto
    try:
        return onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
    except Exception as error:  # the converter raises several kinds, from C++
        cause = f"onnx cannot bring it to opset {_OLDEST_OPSET}: {reason(error)}"
        raise TunebookError(f"the model has opset {opset}, and {cause}") from error


def _input_dtype(value: Any) -> str:
    kind = (value.type.WhichOneof("value") or "untyped_type").removesuffix("_type")
    if kind != "tensor":
        raise TunebookError(
            f"input {value.name!r} is of the kind {kind}, and only tensors can be inputs. "
            "Export the model with a tensor for each of its parts."
        )
    try:
        dtype = files.dtype_of(value.type.tensor_type.elem_type)
    except RefusalError as error:
        raise TunebookError(f"input {value.name!r}: {error}") from error
    if dtype.endswith("int4"):
        raise TunebookError(f"input {value.name!r}: only weights can be of the type {dtype}")
    return dtype


def _declared(value: Any) -> Declared:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in value.type.tensor_type.shape.dim
    ]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.astype(WIDER.get(tensor.dtype, tensor.dtype))


def _output(value: Any, result: Any) -> Any:
    """Return an output in its declared type, which may be narrower than it was computed in."""
    if not isinstance(result, Tensor):
        raise TunebookError(f"output {value.name!r} is a sequence, and only tensors can be outputs")
    code = value.type.tensor_type.elem_type
    dtype = files.dtype_of(code) if code else result.dtype
    if WIDER.get(dtype, dtype) != result.dtype or dtype.endswith("int4"):
        raise RefusalError(f"output {value.name!r} is declared as {dtype}, but is {result.dtype}")
    graph = result.graph
    graph.label = "output"
    if dtype == result.dtype:
        return result.expr if result.known is None else graph.bind(result.expr)
    return graph.bind(relax.op.astype(result.expr, dtype))


def _refusal_text(refusals: Sequence[Refusal]) -> str:
    def kind(refusal: Refusal) -> tuple[str, str, int, str]:
        return refusal.operator, refusal.domain or "ai.onnx", refusal.opset, refusal.cause

    lines = []
    for (operator, domain, opset, cause), group in itertools.groupby(
        sorted(refusals, key=kind), kind
    ):
        names = [repr(refusal.node) for refusal in group]
        nodes = f"node{'s' if len(names) > 1 else ''} {', '.join(names)}"
        lines.append(f"  {operator} (domain {domain}, opset {opset}), {nodes}: {cause}")
    count = len(refusals)
    subject = "1 node of the model is" if count == 1 else f"{count} nodes of the model are"
    remedy = "Change what is named in the model's source, or cut the model there, and export again."
    return "\n".join([f"{subject} not supported:", *lines, remedy])
