"""Random tensors. Each element is a hash of its place and of a key that is drawn for each run."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.kernels import sequential
from tunebook._compiler.frontend.builder.sizes import RefusalError, Size
from tunebook._compiler.frontend.builder.tensor import WIDER, Tensor
from tunebook._compiler.frontend.onnx.files import dtype_of
from tunebook._compiler.frontend.onnx.node import Node, converts
from tunebook._compiler.frontend.onnx.noise import (
    FIXED_NOISE,
    FRACTION_BITS,
    HASH_ROUNDS,
    fixed_key,
)
from tunebook._ir.statements import Variable, scalar, store, when


def _mixed(x: Any) -> Any:
    for shift, factor in HASH_ROUNDS:
        x = (x ^ (x >> scalar(shift, "uint32"))) * scalar(factor, "uint32")
    return x


def _uniform(node: Node, shape: Sequence[Size], draw: int = 0) -> Tensor:
    """Return float32 values between 0 and 1, and never either. With a seed, every run is alike."""
    graph, seed = node.graph, node.attribute("seed")
    fixed = fixed_key(node.name, seed, draw)
    if seed is None and not graph.inputs:
        raise RefusalError("a model with no inputs can be random only with a seed")

    def write(key: Any) -> None:
        # The label keeps two nodes' kernels from being equal, and so from being merged into one.
        drawn = Variable(fixed_key(graph.label, None, draw) ^ fixed, "uint32")
        # The system has no state that a fork would copy, as the C library's generator has.
        address, size = tirx.address_of(drawn.value), scalar(4, "uint64")
        T.evaluate(tirx.call_extern("int32", "getentropy", address, size))
        with when(tirx.Not(tirx.isnullptr(tirx.call_extern("handle", "getenv", FIXED_NOISE)))):
            drawn.set(fixed)
        store(key, 0, T.Bind(drawn.value))  # a GPU is handed the named value

    if seed is None:
        # Without an input of the model among its operands, the kernel would be run while compiling.
        (key,) = sequential(graph, [([1], "uint32")], write, "random_key", unread=graph.inputs[:1])
    else:
        key = graph.constant([fixed], "uint32")

    def element(place: Any) -> Any:
        bits = _mixed(_mixed(place.astype("uint32")) + key[0]) >> scalar(
            32 - FRACTION_BITS, "uint32"
        )
        return (bits.astype("float32") + 0.5) * 2.0**-FRACTION_BITS

    return arrays.reshape(graph.compute([graph.sizes.product(shape)], element, "random"), shape)


def _layout(node: Node, like: Tensor | None) -> tuple[Sequence[Size], str]:
    code = node.attribute("dtype")
    dtype = dtype_of(code) if code else like.dtype if like else "float32"
    return like.shape if like else node.attribute("shape", ()), WIDER.get(dtype, dtype)


@converts("RandomUniform", "RandomUniformLike")
def uniform(node: Node, like: Tensor | None, *, low: float = 0.0, high: float = 1.0) -> Tensor:
    shape, dtype = _layout(node, like)
    return _uniform(node, shape).astype(dtype) * (high - low) + low


@converts("RandomNormal", "RandomNormalLike")
def normal(node: Node, like: Tensor | None, *, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    shape, dtype = _layout(node, like)
    # The Box-Muller transform.
    radius = (-2 * _uniform(node, shape).apply("log")).apply("sqrt")
    angle = 2 * math.pi * _uniform(node, shape, draw=1)
    return (radius * angle.apply("cos")).astype(dtype) * scale + mean


@converts("Bernoulli")
def bernoulli(node: Node, chances: Tensor) -> Tensor:
    shape, dtype = _layout(node, chances)
    return (_uniform(node, shape).astype(chances.dtype) < chances).astype(dtype)
