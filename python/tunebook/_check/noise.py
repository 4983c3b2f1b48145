"""Gives ONNX Runtime the noise that a library makes during a check."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from tunebook._check.inputs import Inputs
from tunebook._check.lineage import RANDOM_OPERATORS
from tunebook._compiler.frontend.onnx.editing import Replacement, replace_nodes
from tunebook._compiler.frontend.onnx.noise import FRACTION_BITS, HASH_ROUNDS, fixed_key
from tunebook._compiler.frontend.onnx.order import name_of
from tunebook._runtime.arguments import Array

_PREFIX = "tunebook_noise"
_FIRST_LENGTH, _LONGEST = 2**16, 2**24
#: The first opsets in which Slice takes its ends as inputs, and that have CastLike.
_SLICE_OPSET, _CAST_LIKE_OPSET = 10, 15


@dataclass(frozen=True)
class _Source:
    node: str
    is_normal: bool
    attributes: dict[str, Any]

    def values(self, count: int) -> Array:
        get = self.attributes.get
        if not self.is_normal:
            low, high = get("low", 0.0), get("high", 1.0)
            return np.asarray(self._uniform(count, 0) * (high - low) + low)
        radius = np.sqrt(-2 * np.log(self._uniform(count, 0)))
        normal = radius * np.cos(2 * math.pi * self._uniform(count, 1))
        return np.asarray(normal * get("scale", 1.0) + get("mean", 0.0))

    def _uniform(self, count: int, draw: int) -> Array:
        key = np.uint32(fixed_key(self.node, self.attributes.get("seed"), draw))
        bits = _hashed(_hashed(np.arange(count, dtype="uint32")) + key) >> 32 - FRACTION_BITS
        return np.asarray((bits + 0.5) * 2.0**-FRACTION_BITS)


def _hashed(x: Array) -> Array:
    for shift, factor in HASH_ROUNDS:
        x = (x ^ x >> shift) * np.uint32(factor)
    return x


class Noise:
    """Changes a model, so that each random node takes the start of a long input of its own.

    A node in a local function or in a very old opset stays random.
    """

    def __init__(self, model: Any) -> None:
        self._sources: dict[str, _Source] = {}
        self._opset = max(e.version * (e.domain in ("", "ai.onnx")) for e in model.opset_import)
        if self._opset >= _SLICE_OPSET:
            replace_nodes(model.graph, self._reading)
        for name in self._sources:
            declared = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None])
            model.graph.input.append(declared)
        self._make(_FIRST_LENGTH)

    def lengthen_after(self, error: BaseException | None) -> bool:
        """Make more noise if the error says that it ran out. Only a run shows how much is used."""
        if _PREFIX not in str(error) or self._length >= _LONGEST:
            return False
        self._make(4 * self._length)
        return True

    def _make(self, length: int) -> None:
        self._length = length
        self.inputs: Inputs = {
            name: source.values(length).astype("float32") for name, source in self._sources.items()
        }

    def _reading(self, node: Any) -> Replacement | None:
        if not RANDOM_OPERATORS.match(node.op_type):
            return None
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        new = Replacement(noise := f"{_PREFIX}_{len(self._sources)}_input")
        self._sources[noise] = _Source(name_of(node), "Normal" in node.op_type, attributes)
        if node.input:
            shape = new.add("Shape", node.input[0])
        else:
            shape = new.constant(np.array(attributes["shape"], "int64"))
        start, count = new.constant(np.zeros(1, "int64")), new.add("ReduceProd", shape)
        result = new.add("Reshape", new.add("Slice", noise, start, count), shape)
        if node.op_type == "Bernoulli":
            chances = new.add("Cast", node.input[0], to=onnx.TensorProto.FLOAT)
            result = new.add("Less", result, chances)
        if "dtype" in attributes:
            new.add("Cast", result, to=attributes["dtype"])
        elif node.input and self._opset >= _CAST_LIKE_OPSET:
            new.add("CastLike", result, node.input[0])
        new.nodes[-1].output[0] = node.output[0]
        return new
