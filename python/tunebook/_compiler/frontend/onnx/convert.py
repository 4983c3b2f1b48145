"""Gives an ONNX model's inputs their shapes, has its graph converted, and types its outputs."""

import functools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relax

from tunebook._compiler.frontend.builder import control
from tunebook._compiler.frontend.builder.broadcasts import Dominance
from tunebook._compiler.frontend.builder.emitter import tensor_type
from tunebook._compiler.frontend.builder.sizes import RefusalError, is_fixed
from tunebook._compiler.frontend.builder.tensor import WIDER, Graph, Tensor
from tunebook._compiler.frontend.dimensions import (
    Declared,
    GivenSizes,
    InputSizes,
    Learned,
    some_of,
)
from tunebook._compiler.frontend.model import Model
from tunebook._compiler.frontend.onnx import files
from tunebook._compiler.frontend.onnx.importer import (
    BranchInput,
    Importer,
    MissingValueError,
    Refusal,
    domain_of,
    opsets_of,
)
from tunebook._compiler.frontend.onnx.node import STANDARD
from tunebook._compiler.frontend.onnx.order import always_read, names_read
from tunebook._errors import TunebookError
from tunebook._runtime.sizes import Bounds
from tunebook._tvm.messages import reason

# Before this opset, operators broadcast by attributes of their own.
_OLDEST_OPSET = 7
_MOST_CONVERSIONS = 4
_MOST_NODES_NAMED, _MOST_MISFITS = 4, 3
_progress = logging.getLogger("tunebook.progress")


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
    proto = _upgraded(proto)
    # An initialiser may be listed as an input. Old exporters list every weight so, and a weight is
    # much faster as a constant. So it is an input only if it is given a shape.
    weights = {t.name: tuple(t.dims) for t in proto.graph.initializer if t.name not in given.shapes}
    stored = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in weights]
    inputs.sort(key=lambda value: value.name in stored)  # the true inputs keep their places
    defaults = {v.name: weights[v.name] for v in proto.graph.input if v.name in weights}
    dtypes = {value.name: _input_dtype(value) for value in inputs}
    declared = {value.name: _declared(value) for value in inputs}
    wanted = [*map(onnx.helper.make_empty_tensor_value_info, outputs or ())] or proto.graph.output
    in_branches = _read_in_branches(proto.graph, wanted) & declared.keys()

    # Converting a graph shows which varying sizes are equal, and knowing that makes a faster graph.
    known: tuple[Dominance, Learned] = set(), Learned()
    for _ in range(_MOST_CONVERSIONS):
        graph = Graph(known[0])
        sizes = InputSizes(graph.sizes, declared, given, known[1], in_branches)
        importer = Importer(proto, path, graph)
        mod = _module(graph, importer, sizes, dtypes, wanted)
        before, known = (
            known,
            (graph.broadcasts.dominance, sizes.learn(graph.compared, graph.pinned)),
        )
        if known == before:
            break
    if mod is None:
        raise TunebookError(_refusal_text(importer.refusals, sizes.bounds))
    return Model(
        mod,
        inputs=tuple(value.name for value in inputs),
        outputs=tuple(value.name for value in wanted),
        nodes=importer.nodes,
        bounds=sizes.bounds,
        dimensions=sizes.names,
        defaults=defaults,
        branch_inputs={
            name: tuple(size if is_fixed(size) else str(size.name) for size in shape)
            for name, shape in sizes.shapes.items()
            if name in in_branches
        },
    )


def _read_in_branches(graph: Any, wanted: Sequence[Any]) -> set[str]:
    """Return the values that some branches read and others do not."""
    read = set[str]().union(*(names_read(node) for node in graph.node if node.op_type == "If"))
    return read and read - always_read(graph.node, [value.name for value in wanted])


def _module(
    graph: Graph,
    importer: Importer,
    sizes: InputSizes,
    dtypes: Mapping[str, str],
    wanted: Sequence[Any],
) -> tvm.IRModule | None:
    """Return the graph from these inputs to these outputs, or None if there are refusals."""
    params = [
        relax.Var(
            f"input{place}",
            relax.TensorType(dtype=dtype)
            if name in sizes.in_branches
            else tensor_type(sizes.shapes[name], dtype),
        )
        for place, (name, dtype) in enumerate(dtypes.items())
    ]

    def read(name: str, param: Any) -> Tensor:
        return _widened(graph.shaped(param, sizes.shapes[name]))

    def body() -> Any:
        graph.unset, tensors = sizes.of_branches, dict[str, Tensor | BranchInput]()
        for name, param in zip(dtypes, params, strict=True):
            if name in sizes.in_branches:
                tensors[name] = BranchInput(functools.partial(read, name, param))
            else:
                graph.inputs.append(tensor := graph.wrap(param))
                tensors[name] = graph.require_shape(_widened(tensor), sizes.related(name))
        results = importer.convert(tensors, [value.name for value in wanted])
        typed = [_output(value, result) for value, result in zip(wanted, results, strict=True)]
        return typed[0] if len(typed) == 1 else relax.Tuple(typed)

    try:
        return control.finished(graph, params, body)
    except MissingValueError:
        return None
    except RefusalError as error:
        raise TunebookError(f"cannot convert the model: {error}") from error


def _upgraded(proto: Any) -> Any:
    opset = opsets_of(proto).get(STANDARD, _OLDEST_OPSET)
    if opset >= _OLDEST_OPSET or all(domain_of(node) != STANDARD for node in proto.graph.node):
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


def _refusal_text(refusals: Sequence[Refusal], bounds: Bounds) -> str:
    """Name every unsupported operator, but few misfits, since one wrong size makes many."""
    kinds: dict[tuple[str, str, int, str], list[Refusal]] = {}
    for refusal in refusals:
        kind = refusal.operator, refusal.domain or "ai.onnx", refusal.opset, refusal.cause
        kinds.setdefault(kind, []).append(refusal)
    unsupported, misfits = list[str](), list[str]()
    for (operator, domain, opset, cause), group in kinds.items():
        names = ", ".join(repr(refusal.node) for refusal in group[:_MOST_NODES_NAMED])
        more = f" and {len(group) - _MOST_NODES_NAMED} more" * (len(group) > _MOST_NODES_NAMED)
        nodes = f"node{'s' if len(group) > 1 else ''} {names}{more}"
        line = f"  {operator} (domain {domain}, opset {opset}), {nodes}: {cause}"
        (
            misfits if group[0].is_misfit and "cannot be converted" not in cause else unsupported
        ).append(line)
    if len(misfits) > _MOST_MISFITS:
        misfits[_MOST_MISFITS:] = ["  Later nodes do not fit their inputs either."]
    if not unsupported:
        remedy = "Check the sizes that were given, or leave them out: then any size is taken."
        return "\n".join(
            [f"the model does not fit its sizes: {misfits[0].strip()}", *misfits[1:], remedy]
        )
    count = len(refusals)
    subject = "1 node of the model is" if count == 1 else f"{count} nodes of the model are"
    remedy = "Change what is named in the model's source, or cut the model there, and export again."
    if bounds and any(re.search("be fixed|which sizes|varies", cause) for *_, cause in kinds):
        remedy += f"\nOr fix a size with --dim or --shape. These vary: {some_of(list(bounds))}."
    return "\n".join([f"{subject} not supported:", *sorted(unsupported), *misfits, remedy])
