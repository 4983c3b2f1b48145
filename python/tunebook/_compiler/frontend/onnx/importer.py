"""Walks an ONNX graph and converts its nodes, following every value that is known already."""

import functools
import math
import re
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tunebook._compiler.frontend.onnx.operators  # noqa: F401 (registers the converters)
from tunebook._compiler.frontend.builder.sizes import RefusalError, ShapeError, is_fixed
from tunebook._compiler.frontend.builder.tensor import Graph, Tensor
from tunebook._compiler.frontend.onnx import files
from tunebook._compiler.frontend.onnx.evaluate import evaluate
from tunebook._compiler.frontend.onnx.node import (
    CONVERTERS,
    OURS,
    STANDARD,
    FailingGraphError,
    Node,
    plain,
    schema_of,
)
from tunebook._compiler.frontend.onnx.order import all_nodes, name_of, names_read, needed_nodes
from tunebook._errors import TunebookError
from tunebook._tvm.messages import reason

# A node on constants is worked out now, unless its result is larger than this and its inputs.
_LARGEST_FOLDED = 2**22
_NEVER_FOLDED = re.compile(r"Random|Bernoulli|Multinomial|DequantizeLinear|If$|Loop$|Scan$")
_DEEPEST_CALL = 64


class MissingValueError(Exception):
    """A value cannot be computed, because a node that it needs was refused."""


@dataclass(frozen=True)
class Refusal:
    node: str
    operator: str
    domain: str
    opset: int
    cause: str
    #: Whether the node makes no sense at its inputs' shapes, and so is not merely unsupported.
    is_misfit: bool = False


@dataclass(frozen=True)
class BranchInput:
    """An input that is given its shape in each branch that reads it."""

    read: Callable[[], Tensor]


@dataclass(frozen=True)
class _Scope:
    #: A value is a tensor, a list, a function that reads a weight, or None after a refusal.
    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    #: The attributes of the function call that this is the body of.
    attributes: Mapping[str, Any]
    #: The model's nodes that were expanded to get here, outermost first, each with its opset.
    callers: tuple[tuple[Any, int], ...] = ()


def domain_of(item: Any) -> str:
    return STANDARD if item.domain == "ai.onnx" else str(item.domain)


def opsets_of(owner: Any) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


class Importer:
    """Converts one model. It goes on after a refusal, so that one error can list them all."""

    def __init__(self, model: Any, path: Path | None, graph: Graph) -> None:
        self._model, self._path, self._graph = model, path, graph
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.refusals: list[Refusal] = []
        #: For each name of a Relax variable, the node that made it.
        self.nodes: dict[str, str] = {}

    def convert(
        self, inputs: Mapping[str, Tensor | BranchInput], wanted: Sequence[str]
    ) -> list[Any]:
        """Return these values of the model, or raise ``MissingValueError`` after any refusal."""
        scope = _Scope(ChainMap(), opsets_of(self._model), {})
        outputs = self._run_graph(self._model.graph, scope, inputs, wanted)
        if self.refusals:
            raise MissingValueError
        return outputs

    def _run_graph(
        self, graph: Any, outer: _Scope, inputs: Mapping[str, Any], wanted: Sequence[str]
    ) -> list[Any]:
        values: dict[str, Any] = {}
        for tensor in graph.initializer:
            values[tensor.name] = functools.partial(files.read_tensor, tensor)
        for sparse in graph.sparse_initializer:
            values[sparse.values.name] = functools.partial(files.read_sparse_tensor, sparse)
        scope = replace(outer, values=outer.values.new_child(values | dict(inputs)))
        return self._run_nodes(graph.node, wanted, scope)

    def _run_nodes(self, protos: Sequence[Any], outputs: Sequence[str], scope: _Scope) -> list[Any]:
        nodes = needed_nodes(protos, outputs)
        reads = [names_read(node) for node in nodes]
        last_use = {name: place for place, names in enumerate(reads) for name in names}
        last_use |= dict.fromkeys(outputs, len(nodes))
        for place, proto in enumerate(nodes):
            results = self._try_node(proto, [name in last_use for name in proto.output], scope)
            scope.values.update(zip(proto.output, results, strict=False))
            # Letting go of a weight after its last use keeps a single copy of it in memory.
            for name in reads[place]:
                if last_use[name] == place:
                    scope.values.maps[0].pop(name, None)
        return [self._value(name, scope) for name in outputs]

    def _value(self, name: str, scope: _Scope) -> Any:
        if not name:
            return None
        holder = next((values for values in scope.values.maps if name in values), None)
        if holder is None:
            raise TunebookError(f"the model uses the value {name!r}, which nothing in it makes")
        if isinstance(holder[name], BranchInput):
            scope.values[name] = holder[name].read()  # in the innermost scope
            return scope.values[name]
        if callable(holder[name]):
            holder[name] = self._graph.constant(holder[name](self._path))
        if holder[name] is None:
            raise MissingValueError
        return holder[name]

    def _try_node(self, proto: Any, used: list[bool], scope: _Scope) -> Sequence[Any]:
        inputs: list[Any] = []
        try:
            # An absent optional input of a function is an absent input of the nodes in its body.
            inputs += [self._value(name, scope) for name in proto.input]
            return self._run_node(proto, [None if v is _ABSENT else v for v in inputs], used, scope)
        except MissingValueError:
            for inner in all_nodes([proto]):
                if not self._is_known(inner, scope):
                    self._refuse(inner, scope, "the operator is not supported")
        except RefusalError as error:
            self._refuse(
                proto, scope, f"{error}{self._hint(inputs)}", isinstance(error, ShapeError)
            )
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            # TVM and NumPy object to inputs or attributes that make no sense for the operator.
            self._refuse(proto, scope, f"it cannot be converted: {reason(error)}", is_misfit=True)
        return [None] * len(used)

    def _refuse(self, proto: Any, scope: _Scope, cause: str, is_misfit: bool = False) -> None:
        opset = scope.opsets.get(domain_of(proto), 0)
        if scope.callers:
            cause = f"in its expansion, at {proto.op_type}, {cause}"
            proto, opset = scope.callers[0]
        refusal = Refusal(name_of(proto), proto.op_type, domain_of(proto), opset, cause, is_misfit)
        if refusal not in self.refusals:
            self.refusals.append(refusal)

    def _hint(self, inputs: Sequence[Any]) -> str:
        """Explain sizes that disagree because a slice ran past the end of a table."""
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        sizes = {size for tensor in tensors for size in tensor.shape if is_fixed(size)}
        for wanted, length in self._graph.short_tables:
            if {wanted, length} <= sizes:
                return (
                    f". The model took {wanted} entries from a table that has {length}, such as "
                    f"its table of positions, so an input can be at most {length} long"
                )
        return ""

    def _is_known(self, proto: Any, scope: _Scope) -> bool:
        domain = domain_of(proto)
        if (domain, proto.op_type) in CONVERTERS or self._local_function(proto):
            return True
        return has_expansion(schema_of(domain, proto.op_type, scope.opsets.get(domain, 0)))

    def _local_function(self, proto: Any) -> Any:
        return self._functions.get((proto.domain, proto.op_type, proto.overload))

    def _run_node(
        self, proto: Any, inputs: list[Any], used: list[bool], scope: _Scope
    ) -> Sequence[Any]:
        proto, domain = _with_attributes(proto, scope.attributes), domain_of(proto)
        opset = scope.opsets.get(domain, 0)
        if not scope.callers:
            self._label(name_of(proto))
        # An operator of ours may have a function too, for other engines to run.
        is_ours = domain == OURS and (domain, proto.op_type) in CONVERTERS
        if not is_ours and (function := self._local_function(proto)):
            return self._call(function, proto, inputs, used, scope)
        if opset > onnx.defs.onnx_opset_version() and domain == STANDARD:
            raise RefusalError("its opset is newer than the installed onnx package knows")
        fold = functools.partial(self._fold, proto, opset, inputs)
        if converter := CONVERTERS.get((domain, proto.op_type)):
            attributes = {a.name: self._attribute(a, scope) for a in proto.attribute}
            node = Node(self._graph, proto.op_type, domain, opset, inputs, used, attributes)
            node.name = name_of(proto)
            try:
                results = node.convert(converter)
            except RefusalError:
                if (folded := fold()) is None:
                    raise
                return folded
            return (fold() if _is_worth_folding(results, inputs) else None) or results
        if folded := fold():
            return folded
        schema = schema_of(domain, proto.op_type, opset)
        if not has_expansion(schema):
            raise RefusalError("the operator is not supported")
        return self._call(_expansion(schema, proto, opset, inputs), proto, inputs, used, scope)

    def _label(self, name: str) -> None:
        # A name may reach generated source code, so it holds only what an identifier can.
        label = f"n{len(self.nodes)}_" + re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-40:]
        self.nodes[label], self._graph.label = name, label

    def _fold(self, proto: Any, opset: int, inputs: Sequence[Any]) -> list[Any] | None:
        given = [value for value in inputs if value is not None]
        is_constant = all(isinstance(value, Tensor) and value.is_constant for value in given)
        if not given or not is_constant or _NEVER_FOLDED.match(proto.op_type):
            return None
        arrays = evaluate(proto, opset, [value and value.array for value in inputs])
        return arrays and [None if a is None else self._graph.constant(a) for a in arrays]

    def _attribute(self, attribute: Any, scope: _Scope) -> Any:
        if attribute.HasField("t"):
            return self._graph.constant(files.read_tensor(attribute.t, self._path))
        if attribute.HasField("sparse_tensor"):
            dense = files.read_sparse_tensor(attribute.sparse_tensor, self._path)
            return self._graph.constant(dense)
        if attribute.HasField("g"):
            return self._subgraph(attribute.g, scope)
        return plain(onnx.helper.get_attribute_value(attribute))

    def _subgraph(self, graph: Any, scope: _Scope) -> Callable[..., list[Any]]:
        names = [value.name for value in graph.input]

        def run(*inputs: Any) -> list[Any]:
            if len(inputs) != len(names):
                raise RefusalError(f"its graph takes {len(names)} inputs, not {len(inputs)}")
            given, earlier = dict(zip(names, inputs, strict=True)), len(self.refusals)
            try:
                return self._run_graph(graph, scope, given, [value.name for value in graph.output])
            except MissingValueError:
                if not (misfit := next((r for r in self.refusals[earlier:] if r.is_misfit), None)):
                    raise
                # This graph can never run, so what else it holds does not matter.
                del self.refusals[earlier:]
                cause = f"at its node {misfit.node!r} ({misfit.operator}), {misfit.cause}"
                raise FailingGraphError(cause, run) from None

        return run

    def _call(
        self, function: Any, proto: Any, inputs: list[Any], used: list[bool], scope: _Scope
    ) -> list[Any]:
        """Convert a function's body in place of the node that calls it."""
        if len(scope.callers) > _DEEPEST_CALL:
            raise RefusalError("its function calls itself")
        if any(value is not None for value in inputs[len(function.input) :]):
            raise RefusalError("it has more inputs than its function takes")
        attributes = {a.name: a for a in (*function.attribute_proto, *proto.attribute)}
        values = dict.fromkeys(function.input, _ABSENT)
        values |= {n: v for n, v in zip(function.input, inputs, strict=False) if v is not None}
        caller = proto, scope.opsets.get(domain_of(proto), 0)
        opsets = {**scope.opsets, **opsets_of(function)}
        inner = _Scope(ChainMap(values), opsets, attributes, (*scope.callers, caller))
        if any(used[len(function.output) :]):
            raise RefusalError("it has more outputs than its function gives")
        wanted = [name if use else "" for name, use in zip(function.output, used, strict=False)]
        return self._run_nodes(function.node, wanted, inner)


_ABSENT: Any = object()


def has_expansion(schema: Any) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _expansion(schema: Any, proto: Any, opset: int, inputs: Sequence[Any]) -> Any:
    """Return the standard's own definition of an operator in terms of simpler ones."""
    if unknown := [a.name for a in proto.attribute if a.name not in schema.attributes]:
        raise RefusalError(f"its attribute {', '.join(unknown)} is not supported")
    if schema.has_context_dependent_function:
        versions = schema.context_dependent_function_opset_versions
        version = max((v for v in versions if v <= opset), default=min(versions))
        types = [_type_of(value).SerializeToString() for value in inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            version, proto.SerializeToString(), types
        )
    else:
        versions = schema.function_opset_versions
        version = max((v for v in versions if v <= opset), default=min(versions))
        body = schema.get_function_with_opset_version(version)
    if not body:
        raise RefusalError("the standard defines no expansion for this use of the operator")
    function = onnx.FunctionProto.FromString(body)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def _type_of(value: Any) -> Any:
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type_of(value[0] if value else None))
    if value is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return onnx.helper.make_tensor_type_proto(
        code, [n if is_fixed(n) else None for n in value.shape]
    )


def _with_attributes(proto: Any, given: Mapping[str, Any]) -> Any:
    """Return a node of a function's body, with the caller's attributes where it refers to them."""
    if not any(attribute.ref_attr_name for attribute in proto.attribute):
        return proto
    resolved = onnx.NodeProto()
    resolved.CopyFrom(proto)
    del resolved.attribute[:]
    for attribute in proto.attribute:
        source = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = attribute.name
    return resolved


def _is_worth_folding(results: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """Tell whether a converter left work to a kernel, on tensors small enough to store instead."""
    computed = [value for value in results if isinstance(value, Tensor) and not value.is_constant]
    given = [value for value in inputs if isinstance(value, Tensor) and value.is_constant]
    limit = max(_LARGEST_FOLDED, sum(math.prod(value.shape) for value in given))
    sizes = (math.prod(value.shape) for value in computed if is_fixed(*value.shape))
    return bool(computed) and sum(sizes) <= limit
