"""Runs the steps of PyTorch's ONNX exporter, with our corrections between them.

``torch.onnx.export`` cannot be used whole: it drops assertions, and its optimiser takes a constant
that is nearly 0 or 1 for exactly that, so ``x + 1e-9`` becomes ``x``.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import version_converter
from torch.onnx._internal.exporter import (
    _capture_strategies,
    _core,
    _decomp,
    _fx_passes,
    _registration,
)

from tunebook._compiler.frontend.aten.decompositions.table import DECOMPOSITIONS
from tunebook._compiler.frontend.aten.guards import add_guards
from tunebook._compiler.frontend.aten.translations import narrowed, translations
from tunebook._compiler.frontend.aten.trusted import is_trusted
from tunebook._compiler.frontend.onnx.node import OURS
from tunebook._errors import TunebookError

aten = torch.ops.aten

_OPSET = 20
#: What these give depends on how a caller's tensors lie in memory, which a library never sees.
_READ_MEMORY = "as_strided", "_reshape_alias", "resize_", "set_"
_LAYOUTS = aten.sym_stride.int, aten.sym_storage_offset.default
#: The types and ranges that these state are fixed, or else asserted by other nodes.
_NOTES = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


def write_onnx(program: Any, path: Path) -> None:
    for node in calls(program):
        is_operator = isinstance(node.target, torch._ops.OpOverload)
        if is_operator and node.target.__name__.startswith(_READ_MEMORY):
            raise TunebookError(f"its {node.target} depends on how tensors lie in memory")
    registry = _registry()
    decomposed = _decomposed(program, registry)
    add_guards(program, decomposed)
    _drop_assertions_on_layouts(decomposed)
    for node in list(calls(decomposed)):
        _adapt(node, registry)
    result = _core._exported_program_to_onnx_program(decomposed, registry=registry)
    for graph in (result.model.graph, *(f.graph for f in result.model.functions.values())):
        _keep_assertions(graph)
    version_converter.convert_version(result.model, _OPSET)  # which inlines the functions too
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(result.model)
    result.save(path, external_data=True)


def calls(program: Any) -> Iterator[Any]:
    """Yield the nodes that call an operator, in branches and loops too."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")


def _registry() -> Any:
    registry = _registration.ONNXRegistry.from_torchlib(_OPSET)

    def theirs(target: Any) -> Any:
        return next(m.onnx_function for m in registry.get_decomps(target) if not m.is_complex)

    ours = translations(theirs)
    registry.functions = {
        name: forms for name, forms in registry.functions.items() if is_trusted(forms[0].fx_target)
    }
    for target, function in ours.items():
        form = _registration.OnnxDecompMeta(
            function, target, None, is_custom=True, skip_signature_inference=True
        )
        registry._register(target, form)
    return registry


def _decomposed(program: Any, registry: Any) -> Any:
    """Return a copy of the program that has only operators with a translation, where it can."""
    translated = set(_decomp.get_onnx_implemented_overloads(registry))
    table = _decomp.create_onnx_friendly_decomposition_table(translated) | DECOMPOSITIONS
    # With these two, tracing again assumes no more about the sizes than the program does.
    with (
        torch.fx.experimental._config.patch(backed_size_oblivious=True),
        _capture_strategies.patch_dynamic_shape_rnn_decompositions(program.range_constraints),
    ):
        decomposed = program.run_decompositions(table)
        _fx_passes.insert_type_promotion_nodes(decomposed.graph_module)
    _refuse_changes(decomposed.graph_signature)  # decomposing has made them explicit
    return decomposed


def _refuse_changes(signature: Any) -> None:
    for name in (*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()):
        raise TunebookError(
            f"it changes its {name!r} as it runs, and a library keeps no state. "
            "Call eval() before exporting, or pass the state in and out"
        )
    for name in signature.user_inputs_to_mutate.values():
        raise TunebookError(
            f"it changes its input {name!r}, which a library never does. "
            "Change a clone() of it, and return that"
        )


def _drop_assertions_on_layouts(program: Any) -> None:
    """Tracing asserts facts about the strides of views. Any other use of a stride is refused."""
    dependent: set[Any] = set()
    for node in (nodes := list(calls(program))):
        if node.target in _LAYOUTS or dependent.intersection(node.all_input_nodes):
            dependent.add(node)
    for node in reversed(nodes):
        if node in dependent and not node.users:
            node.graph.erase_node(node)


def _adapt(node: Any, registry: Any) -> None:
    """Make a node ready for its translation, or refuse it."""
    node.meta.setdefault("nn_module_stack", {})  # or the exporter warns of each node that we add
    if node.target in _NOTES:
        node.graph.erase_node(node)
        return
    if not isinstance(node.target, torch._ops.OpOverload) or _core._is_onnx_op(node.target):
        return
    if not registry.is_registered(node.target):
        raise TunebookError(f"its operator {node.target} is not supported")
    if not node.target._schema.returns:  # an assertion, which is translated to its condition
        node.meta["val"] = torch.empty((), dtype=torch.bool)
    if node.target is not aten.scalar_tensor.default:
        for source in node.all_input_nodes:
            if isinstance(source.meta.get("val"), torch.SymFloat):
                with node.graph.inserting_before(node):
                    narrow = node.graph.call_function(narrowed, (source,))
                narrow.meta = dict(source.meta)
                node.replace_input_with(source, narrow)


def _keep_assertions(graph: Any) -> None:
    """Have an output depend on the assertions, since a node that none depends on is dropped."""
    if held := [node.outputs[0] for node in graph if node.op_type == "Assert"]:
        first = graph.outputs[0]
        graph.append(node := ir.node("After", [first, *held], domain=OURS, version=1))
        graph.outputs[0] = last = node.outputs[0]
        last.name, last.type, last.shape = f"{first.name}_checked", first.type, first.shape
