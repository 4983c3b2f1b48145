"""Rewrites an exported language model into the graph that generation runs.

That graph takes the new tokens of one sequence, a marker whose length is that of the past, and each
layer's cache, with room to spare. It gives the last position's logits. The two operators that it
gains are functions of standard ones, so ONNX Runtime can check it, but we convert them ourselves.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from tunebook._compiler.frontend.onnx import files
from tunebook._compiler.frontend.onnx.editing import Replacement
from tunebook._compiler.frontend.onnx.importer import opsets_of
from tunebook._compiler.frontend.onnx.node import OURS, STANDARD
from tunebook._compiler.frontend.onnx.order import needed_nodes
from tunebook._errors import TunebookError
from tunebook._external_weights import tensors_in
from tunebook._onnx_file import refer_to

TOKENS, MARKER, LOGITS = "tokens", "past", "last_logits"
#: The dimension that counts the new tokens.
COUNT = "count"

_PAST = re.compile(r"past(_key_values)?(?=[._])")
# From this opset on, the operators that are added here keep their forms.
_OLDEST_OPSET, _FIRST_IR_WITH_FUNCTIONS = 13, 8
_ELEMENTWISE = ("Add", "Cast", "Div", "Identity", "Mul", "Sub", "Tanh")
_PRODUCTS = ("MatMul", "MatMulInteger", "MatMulNBits")
_END, _FEWEST_EXTERNAL = 2**31 - 1, 1024


def write_step(source: Path, path: Path, heads: int | None, head_size: int | None) -> None:
    """``heads`` and ``head_size`` stand in for sizes of the past that the model only names."""
    model = files.open_model(source)[0]
    graph, opset = model.graph, opsets_of(model).get(STANDARD, 0)
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in weights}
    pasts = {name: value for name, value in inputs.items() if _PAST.match(name)}
    _require_decoder(inputs, pasts, [value.name for value in graph.output], opset)

    before, after = Replacement("tunebook/before"), Replacement("tunebook/after")
    _feed_sequence(before, [value for name, value in inputs.items() if name not in pasts])
    logits = _last_row(after, {o: node for node in graph.node for o in node.output}, "logits")
    logits = after.add("Cast", _last(after, logits), to=TensorProto.FLOAT)
    taken = [
        helper.make_tensor_value_info(TOKENS, TensorProto.INT64, [1, COUNT]),
        helper.make_tensor_value_info(MARKER, TensorProto.UINT8, [MARKER]),
    ]
    for name, value in pasts.items():
        shape = _cache_shape(value, heads, head_size)
        taken.append(helper.make_tensor_value_info(f"cache.{name}", TensorProto.FLOAT, shape))
        before.nodes.append(helper.make_node("Past", [taken[-1].name, MARKER], [name], domain=OURS))
        logits = after.add("Kept", logits, name, _PAST.sub("present", name), domain=OURS)
        after.nodes[-1].name = name
    after.nodes[-1].output[0] = LOGITS

    nodes = needed_nodes([*before.nodes, *graph.node, *after.nodes], [LOGITS])
    result = helper.make_tensor_value_info(LOGITS, TensorProto.FLOAT, None)
    for field, items in (
        ("node", nodes),
        ("input", taken),
        ("output", [result]),
        ("value_info", ()),
    ):
        graph.ClearField(field)
        getattr(graph, field).extend(items)
    model.functions.extend(_functions(opset, next(iter(pasts.values())).type.tensor_type.elem_type))
    model.opset_import.append(helper.make_opsetid(OURS, 1))
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    _copy_weights(model, source, path.with_name(f"{path.name}.data"))
    onnx.save(model, path, "protobuf")


def _copy_weights(model: Any, source: Path, path: Path) -> None:
    """Move external tensors to another file. Small ones may be sizes, and go into the model."""
    with path.open("wb") as file:
        for tensor in tensors_in(model):
            if tensor.data_location != TensorProto.EXTERNAL:
                continue
            array = files.read_tensor(tensor, source)
            if array.nbytes < _FEWEST_EXTERNAL:
                tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
                continue
            is_packed = array.dtype.name.endswith("int4")
            data: Any = (
                onnx.numpy_helper.from_array(array).raw_data if is_packed else array.view("u1")
            )
            start = file.tell()
            refer_to(tensor, path.name, range(start, start + file.write(data)))


def _require_decoder(
    inputs: dict[str, Any], pasts: dict[str, Any], outputs: Sequence[str], opset: int
) -> None:
    known = {"input_ids", "attention_mask", "position_ids", "cache_position", "num_logits_to_keep"}
    missing = [name for name in pasts if _PAST.sub("present", name) not in outputs]
    if "input_ids" not in inputs or "logits" not in outputs:
        cause = "it does not take input_ids and give logits"
    elif others := sorted(inputs.keys() - known - pasts.keys()):
        cause = f"it also takes {others[0]!r}. For an encoder and a decoder, use Optimum"
    elif not pasts:
        cause = "it takes no past. Export it with the task text-generation-with-past"
    elif missing:
        cause = f"it takes {missing[0]!r}, but does not give it back"
    elif opset < _OLDEST_OPSET:
        cause = f"its opset is {opset}. Export it with {_OLDEST_OPSET} or later"
    else:
        return
    raise TunebookError(f"the model is no decoder that can generate text: {cause}")


def _cache_shape(past: Any, heads: int | None, head_size: int | None) -> list[int | str]:
    sizes = [dim.dim_value for dim in past.type.tensor_type.shape.dim]
    if len(sizes) != 4 or sizes[2]:
        raise TunebookError(f"the model's {past.name!r} is no past of keys or values that grows")
    if not (heads := sizes[1] or heads) or not (head_size := sizes[3] or head_size):
        raise TunebookError(
            f"the model leaves the shape of {past.name!r} open. Keep its config.json or "
            "genai_config.json beside it."
        )
    return [1, heads, "room", head_size]


def _feed_sequence(nodes: Replacement, inputs: Sequence[Any]) -> None:
    """Make the model's own inputs, for one sequence with no padding."""
    zero, one = nodes.constant([0]), nodes.constant([1])
    past = nodes.add("Shape", MARKER)
    total = nodes.add("Add", past, nodes.add("Gather", nodes.add("Shape", TOKENS), one))
    places = nodes.add("Range", *(nodes.add("Squeeze", n, zero) for n in (past, total, one)))
    made = {
        "input_ids": TOKENS,
        "attention_mask": nodes.add("Expand", nodes.constant([[1]]), total),
        "position_ids": nodes.add("Unsqueeze", places, zero),
        "cache_position": places,
        "num_logits_to_keep": nodes.constant(1),
    }
    for value in inputs:
        nodes.add("Cast", made[value.name], to=value.type.tensor_type.elem_type)
        nodes.nodes[-1].output[0] = value.name


def _last(nodes: Replacement, value: str) -> str:
    return nodes.add("Slice", value, *(nodes.constant([n]) for n in (-1, _END, -2)))


def _last_row(nodes: Replacement, makers: dict[str, Any], value: str) -> str:
    """Return a value with the same last row, whose product, if it is one, takes only that row."""
    if (node := makers.get(value)) is None or node.op_type not in (*_ELEMENTWISE, *_PRODUCTS):
        return value
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    if node.op_type in _PRODUCTS:
        copy.input[0] = _last(nodes, node.input[0])
    else:
        copy.input[:] = [_last_row(nodes, makers, name) for name in node.input]
    copy.name = copy.output[0] = f"{value}/last/{len(nodes.nodes)}"
    nodes.nodes.append(copy)
    return str(copy.output[0])


def _functions(opset: int, dtype: int) -> Iterator[Any]:
    past, kept = Replacement("past"), Replacement("kept")
    ends = past.constant([0]), past.add("Shape", "marker"), past.constant(np.array([2]))
    past.add("Cast", past.add("Slice", "cache", *ends), to=dtype)
    kept.add("Identity", "logits")
    opsets = [helper.make_opsetid(STANDARD, opset)]
    for name, inputs, body in (
        ("Past", ["cache", "marker"], past),
        ("Kept", ["logits", "before", "after"], kept),
    ):
        yield helper.make_function(OURS, name, inputs, body.nodes[-1].output, body.nodes, opsets)
