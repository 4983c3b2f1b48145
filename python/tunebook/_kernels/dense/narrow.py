"""Matmuls and convolutions on whole numbers, with floats in and out, and what they cost.

One kernel rounds the input. The next multiplies it with weights that were rounded while compiling,
and scales its int32 sums back to floats before the rest of its epilogue.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tvm import relax, te

from tunebook._ir.calls import Array, op_name, values_of
from tunebook._ir.flow import guessed_shape, sizes_of
from tunebook._ir.kernel_calls import ANCHOR
from tunebook._ir.statements import Expr
from tunebook._kernels import layers
from tunebook._kernels.choices import Site
from tunebook._kernels.dense import operators
from tunebook._kernels.dense.blocks import block_format, block_matmul
from tunebook._kernels.dense.operators import LAYOUTS, Window
from tunebook._kernels.formats.blocks import in_blocks, rounded_blocks
from tunebook._kernels.formats.halves import narrowest
from tunebook._kernels.formats.packing import pack
from tunebook._kernels.formats.rounding import LONGEST_SUM, rounded_weights
from tunebook._kernels.formats.table import FLOAT32, Format, gain, named
from tunebook._kernels.layers import Layer, Surroundings
from tunebook._kernels.operands import as_it_is, operand_of
from tunebook._kernels.rounding.rounding import emit_rounded
from tunebook._tvm.processor import Cpu

# Rough costs in float32 multiply-adds, measured on whole models: of a float32 weight that comes
# from memory, of rounding an element and a row, of scaling a result, and of one more kernel.
WEIGHT_FROM_MEMORY, ROUNDED_ELEMENT, ROUNDED_ROW, SCALED_RESULT, _KERNEL = 8, 7, 250, 3, 40_000


def matmul_cost(format: Format, rows: int, depth: int, columns: int, cpu: Cpu) -> float:
    """Return the float32 multiply-adds that take as long as a matmul, its rounding aside."""
    weights = depth * columns * WEIGHT_FROM_MEMORY * np.dtype(format.weights).itemsize / 4
    scaling = (
        0 if format.data == "float32" else rows * columns * SCALED_RESULT + _KERNEL * cpu.cores
    )
    return rows * depth * columns / gain(format, cpu) + weights + scaling


class Dense:
    """One matmul or convolution with constant weights, but no depthwise one."""

    def __init__(
        self, around: Surroundings, call: Any, weights: Array, window: Window | None, groups: int
    ) -> None:
        """``weights`` are ``[output channel, ..., input channel]``."""
        self._around, self._call, self._weights = around, call, weights
        self._window, self._groups = window, groups
        self._result, self._input = (guessed_shape(around.mod, x) for x in (call, call.args[0]))
        is_pointwise = window is None or (math.prod(window.sizes) == 1 and not any(window.padding))
        #: The border of an image whose pixels must share a step. Else each row has its own.
        self._padding = None if is_pointwise or window is None else list(window.padding)

    @property
    def _is_stepped(self) -> bool:
        return self._around.takes_steps and self._window is None

    @classmethod
    def of(cls, around: Surroundings, call: Any) -> "Dense | None":
        if operators.is_dense_matmul(call):
            matrix = values_of(call.args[1])
            return cls(around, call, matrix.reshape(matrix.shape[-2:]).T, None, 1)
        if op_name(call) not in LAYOUTS or not operators.is_packable(call):
            return None
        weights, groups = values_of(call.args[1]), int(call.attrs.groups)
        if (window := Window.of(call, weights)) is None or operators.is_depthwise(weights, groups):
            return None
        weights, groups = operators.widened_groups(weights, groups, around.cpu.lanes(4))
        return cls(around, call, np.moveaxis(weights, 1, -1), window, groups)

    def layer(self) -> Layer | None:
        """Return None for a layer that must keep float32."""
        cpu, weights, window = self._around.cpu, self._weights, self._window
        if weights[0].size > LONGEST_SUM or len(self._input) < 2:
            return None
        formats = {layers.FLOAT32: narrowest(weights[:1], cpu, 0)[0]}
        for name in layers.FORMATS[1:]:
            format = named(name, cpu)
            if format and (self._groups == 1 or weights.shape[-1] % format.group == 0):
                formats[name] = format
        form = "x".join(map(str, weights.shape))
        if window:
            form += f", strides {window.strides}, dilation {window.dilation}, {self._groups} groups"
        is_fixed = all(isinstance(size, int) for size in sizes_of(self._call) or ())
        site = Site(layers.FORMAT, form + ", ranged" * (not is_fixed), tuple(self._result))
        costs = {name: self.cost(format) for name, format in formats.items()}
        if self._is_stepped:
            # As many steps follow as the first call had rows, and each reads all the weights.
            steps, bytewise = math.prod(self._result[:-1]), replace(FLOAT32, weights="int8")
            formats = {name: own for name, own in formats.items() if name in layers.SAFE_FORMATS}
            formats[layers.INT8 if block_format(cpu) else layers.INT8_WEIGHTS] = bytewise
            costs = {n: self.cost(own) + steps * self.cost(own, 1) for n, own in formats.items()}
        return Layer(site, costs, math.prod(self._result) * weights[0].size, self.emit)

    def cost(self, format: Format = FLOAT32, rows: int = 0) -> float:
        """Without a number of ``rows``, a call has the likely one."""
        columns, *taps, depth = self._weights.shape
        inputs, rows = (rows or math.prod(shape[:-1]) for shape in (self._input, self._result))
        cpu, lanes = self._around.cpu, self._around.cpu.lanes(4)
        sizes = math.prod(taps) * (depth + -depth % format.group), columns + -columns % lanes
        if format.data == "float32":
            return matmul_cost(format, rows, *sizes, cpu)
        rounding = inputs * (ROUNDED_ROW + self._input[-1] * ROUNDED_ELEMENT)
        return matmul_cost(format, rows, *sizes, cpu) + rounding * (1.5 if self._padding else 1)

    def emit(self, builder: Any, name: str) -> Any:
        cpu, window = self._around.cpu, self._window
        format = named(name, cpu)
        if format is None or not np.isfinite(self._weights).all():
            return None
        if self._is_stepped and name not in layers.SAFE_FORMATS:
            # A decoder's rows have a few huge values, so one scale for a whole row would not do.
            lanes = cpu.block_lanes(len(self._weights))
            blocks = in_blocks(
                rounded_blocks(self._weights), lanes, for_integers=name == layers.INT8
            )
            return blocks and block_matmul(builder, self._call.args[0], blocks)
        whole, steps = rounded_weights(self._weights, format)
        packed = pack(whole, format, cpu.block_lanes(len(whole)))
        data, *scales = self._rounded(builder, format)
        constants = [relax.const(steps)]
        if len(scales) > 1:
            constants.append(relax.const(whole.reshape(len(whole), -1).sum(1).astype("float32")))

        def formula(data: te.Tensor, weights: te.Tensor, *others: te.Tensor) -> te.Tensor:
            if window is None:
                sums = operators.matmul(data, packed, [weights])
            else:
                groups = self._groups, self._weights.shape[-1]
                sums = operators.convolution(data, window, groups, packed, [weights])
            return te.compute(sums.shape, functools.partial(self._scaled, sums, others), "scaled")

        hint = f"{name.replace(' ', '_')}_{op_name(self._call).removeprefix('nn.')}"
        operands = data, *packed.constants, *scales, *constants
        return builder.call_te(formula, *operands, primfunc_name_hint=hint, primfunc_attrs=ANCHOR)

    def _rounded(self, builder: Any, format: Format) -> list[Any]:
        """Layers with the same input share its rounding."""
        around, tensor, padding = self._around, self._call.args[0], self._padding
        key = tensor, format.data, format.group, str(padding)
        if key not in around.shared or not isinstance(tensor, relax.DataflowVar):
            operand = as_it_is(tensor)
            if self._window:
                operand = operand_of(around.flow, tensor, 4 * around.cpu.lanes(4), may_choose=True)
            around.shared[key] = emit_rounded(builder, tensor, operand, format, padding)
        return list(around.shared[key])

    def _scaled(self, sums: te.Tensor, others: Sequence[te.Tensor], *at: Expr) -> Expr:
        """``others`` are the rows' steps and zero points, then the channels' steps and totals."""
        *row, channel = at
        if self._padding is not None:
            row = row[:1]
        elif self._window:
            row = self._window.source(row, [0] * len(self._window.sizes))
        by_row, by_channel = others[: len(others) // 2], others[len(others) // 2 :]
        total = sums(*at).astype("float32")
        if by_row[1:]:
            total -= by_row[1](*row) * by_channel[1](channel)
        return total * by_channel[0](channel) * by_row[0](*row)
