"""A recurrent kernel as a layer of a plan: its costs, and its form with integer weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from tunebook._ir.analysis import position
from tunebook._ir.calls import Array, is_weights, values_of
from tunebook._ir.formulas import Formula, formulas_of
from tunebook._ir.statements import Expr, new_buffer
from tunebook._kernels.formats.rounding import LONGEST_SUM, rounded_weights
from tunebook._kernels.formats.table import FLOAT32, Format, gain
from tunebook._kernels.layers import INT8_WEIGHTS, INT16, Layer, Surroundings
from tunebook._kernels.own_rounding import called_kernel, format_site, narrow_call, pair_formats
from tunebook._kernels.recurrent.stages import BLOCK, DEPTH, DIRECTION, GATE, KIND, ROW, STEP, UNIT
from tunebook._tvm.processor import Cpu

# Rough costs in float32 multiply-adds: of a byte of weights from the second cache and from beyond
# it, of a gate's activation, and of rounding a state and each of its entries.
_NEAR_BYTE, _FAR_BYTE, _ACTIVATION, _ROUNDED_STATE, _ROUNDED_ENTRY = 0.5, 0.65, 30, 1500, 8
_TOLERANCE = 2e-3


def layer(around: Surroundings, var: Any, call: Any) -> Layer | None:
    if (func := called_kernel(around.mod, call, KIND)) is None:
        return None
    matmuls, operands, cpu = _matmuls(func), list(call.args[1].fields), around.cpu
    gates = [matmul.stage.size([GATE]) for matmul in matmuls]
    depth = matmuls[0].stage.size([DEPTH])
    form = f"recurrent, {'+'.join(map(str, gates))} gates of {depth}"
    site = format_site(around.mod, form, matmuls[0].extents([STEP, DIRECTION, ROW]))
    weights = [operands[_place_of_weights(func.params, matmul)] for matmul in matmuls]
    formats = {FLOAT32.name: FLOAT32}
    if depth <= LONGEST_SUM and all(
        is_weights(w) and np.isfinite(values_of(w)).all() for w in weights
    ):
        formats |= pair_formats([INT16, INT8_WEIGHTS], cpu)
    steps, directions, rows = site.sizes
    costs = {
        name: steps * directions * _cost_of_step(matmuls, rows, format, cpu)
        for name, format in formats.items()
    }

    def emit(builder: Any, name: str) -> Any:
        narrow = _with_whole_weights(func, operands, formats[name])
        return narrow_call(builder, call, *narrow, name, _TOLERANCE)

    return Layer(site, costs, math.prod(site.sizes) * sum(gates) * depth * depth, emit)


def _matmuls(func: tirx.PrimFunc) -> list[Formula]:
    return [formula for formula in formulas_of(func) if formula.stage.reduced]


def _cost_of_step(matmuls: list[Formula], rows: int, format: Format, cpu: Cpu) -> float:
    """With few sequences, a step waits for its weights."""
    weights = sum(matmul.stage.size([GATE, UNIT, DEPTH]) for matmul in matmuls)
    columns = sum(matmul.stage.size([GATE, UNIT]) for matmul in matmuls)
    size = weights * np.dtype(format.weights).itemsize
    per_byte = _NEAR_BYTE if size < cpu.l2_bytes * cpu.cores else _FAR_BYTE
    reading = 0 if size < cpu.l1_bytes else size * per_byte
    cost = max(reading, rows * weights / gain(format, cpu)) + rows * columns * _ACTIVATION
    if format.data == "float32":
        return cost
    # One thread rounds the states, while the others wait.
    rounding = _ROUNDED_STATE + matmuls[0].stage.size([UNIT]) * _ROUNDED_ENTRY
    return cost + len(matmuls) * rows * rounding * cpu.cores


def _place_of_weights(params: Sequence[Any], matmul: Formula) -> int:
    return position(params, matmul.factors[1].source) or 0


def _with_whole_weights(
    func: tirx.PrimFunc, operands: list[Any], format: Format
) -> tuple[tirx.PrimFunc, list[Any]]:
    """Replace each matmul's weights by whole numbers and steps, in the kernel and its operands."""
    params, operands, body = list(func.params), list(operands), func.body
    for matmul in _matmuls(func):
        place = _place_of_weights(params, matmul)
        arrays = _rounded(values_of(operands[place]), format)
        buffers = [
            new_buffer(array.shape, str(array.dtype), f"{name}{place}")
            for array, name in zip(arrays, ("whole", "steps"), strict=True)
        ]
        params[place : place + 1], operands[place : place + 1] = buffers, map(relax.const, arrays)
        body = _reading(body, matmul.factors[1].source, *buffers)
    return tirx.PrimFunc(params, body, func.ret_type, func.attrs), operands


def _rounded(weights: Array, format: Format) -> tuple[Array, Array]:
    """Take weights by direction, block, input, gate and unit. Two inputs then share each lane."""
    directions, blocks, depth, gates, _ = weights.shape
    whole, steps = rounded_weights(np.moveaxis(weights, 2, -1).reshape(-1, depth), format)
    pairs = np.moveaxis(whole.reshape(directions, blocks, gates, BLOCK, -1, 2), -2, 2)
    stored = np.ascontiguousarray(pairs).reshape(*pairs.shape[:-2], 2 * BLOCK)
    return stored, steps.reshape(directions, blocks, gates, BLOCK)


def _reading(body: Any, floats: Any, whole: Any, steps: Any) -> Any:
    """Have the block that reads ``floats`` read ``whole`` times ``steps`` instead."""

    def weight(load: Any) -> Expr:
        if not load.source.same_as(floats):
            return load
        direction, block, k, gate, unit = load.indices
        number = whole[direction, block, k // 2, gate, 2 * unit + k % 2]
        return number.astype("float32") * steps[direction, block, gate, unit]

    def changed(block: Any) -> Any:
        reads = [region for region in block.reads if not region.source.same_as(floats)]
        if len(reads) == len(block.reads):
            return block
        reads += [buffer[tuple(slice(0, n) for n in buffer.shape)] for buffer in (whole, steps)]
        store = tvm_ffi.structural_map(block.body, (tvm.ir.TensorLoad, weight))
        return s_tir.SBlock(
            block.iter_vars, reads, block.writes, block.name_hint, store, block.init
        )

    return tvm_ffi.structural_map(body, (s_tir.SBlock, changed))
