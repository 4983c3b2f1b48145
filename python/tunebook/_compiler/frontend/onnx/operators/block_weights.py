"""Microsoft's operators on weights that are quantised in blocks, several to a byte."""

from typing import Any

import numpy as np

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.sizes import RefusalError
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import MICROSOFT, Node, converts, one_of
from tunebook._kernels.formats.quantized import QuantizedWeights

_INT8_LEVEL = 4


def _unpacked(packed: Tensor, bits: int, count: int) -> Tensor:
    """Return the first ``count`` fields of each row of bytes, lowest bits first."""
    shifts = np.arange(0, 8, one_of("bits", bits, 2, 4, 8), dtype="uint8")
    fields = np.stack([packed.array >> shift & np.uint8(2**bits - 1) for shift in shifts], -1)
    return packed.graph.constant(fields.reshape(*packed.shape[:-1], -1)[..., :count])


@converts("MatMulNBits", domain=MICROSOFT)
def block_matmul(
    node: Node,
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
    bias: Tensor | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least that will do; any below 4 is computed in float32
) -> Tensor:
    node.only(weight_prepacked=0)
    graph, blocks = a.graph, -(-K // block_size)
    values = _unpacked(arrays.reshape(packed, [N, -1]), bits, K)
    # ONNX Runtime, too, keeps float32 where the zero points are floats.
    rounds_data = accuracy_level == _INT8_LEVEL and not (zeros and zeros.is_float)
    if zeros is None:
        zeros = arrays.full(graph, [N, blocks], 2 ** (bits - 1), "uint8")
    elif not zeros.is_float:
        zeros = _unpacked(arrays.reshape(zeros, [N, -1]), bits, blocks)
    origins, steps = (t.array.reshape(N, blocks).astype("float32") for t in (zeros, scales))
    weights = QuantizedWeights(values.array, origins, steps, (1, block_size), rounds_data)
    if groups and (groups.array[:K] != np.arange(K) // block_size).any():
        # Blocks that are scattered over a row are widened now.
        own = (setting[:, groups.array[:K]] for setting in (origins, steps))
        weights = QuantizedWeights(values.array, next(own), next(own), (1, 1))
    y = arrays.matmul(a, graph.emit(weights.transposed((1, 0)).call(graph.builder)))
    return y + bias if bias else y


@converts("GatherBlockQuantized", domain=MICROSOFT)
def gather_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    gathered, blocked = table.axis(gather_axis), table.axis(quantize_axis)
    if gathered == blocked:
        raise RefusalError("it gathers along the axis of its blocks")
    graph, is_signed, width = table.graph, table.dtype == "int8", table.shape[-1]
    middle = 0
    if table.stored_dtype == "uint8":
        width = width * 8 // one_of("bits", bits, 2, 4, 8)
        middle, zeros = 2 ** (bits - 1), zeros and _unpacked(zeros, bits, scales.shape[-1])
    elif gathered == table.rank - 1:
        bits = 8
    else:
        # The table goes back to two values a byte, as the model has it.
        fields = np.pad(table.array, [(0, 0)] * (table.rank - 1) + [(0, width % 2)]).view("uint8")
        table, bits = graph.constant(fields[..., ::2] & 15 | fields[..., 1::2] << 4), 4
    if gathered == table.rank - 1 and bits < 8:
        table, bits = _unpacked(table, bits, width), 8
    octets, scales = (arrays.take(t, indices, gathered) for t in (table, scales))
    zeros = zeros and arrays.take(zeros, indices, gathered)
    axis, each = blocked + (indices.rank - 1) * (blocked > gathered), 8 // bits

    def element(*at: Any) -> Any:
        octet = octets[(*at[:-1], at[-1] // each)].astype("int32" if is_signed else "uint32")
        # Shifting to the top and back extends the sign of a signed field.
        above = (32 - bits - at[-1] % each * bits).astype(str(octet.ty.dtype))
        value = (octet << above >> (32 - bits)).astype("float32")
        block = arrays.replaced(at, axis, at[axis] // block_size)
        return (value - (zeros[block].astype("float32") if zeros else middle)) * scales[block]

    shape = [*octets.shape[:-1], octets.shape[-1] if bits == 8 else width]
    return graph.compute(shape, element, "dequantize")
