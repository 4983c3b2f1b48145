"""Matmuls of weights in blocks with data that the kernel rounds to 8 bits, as a model may allow.

The kernel's formula is on floats. Its loops, from the outside in::

    round the data, a segment of up to 32 at a time
    parallel jobs: a ``chunk`` of rows x a panel of ``vectors``
      unpack the panel's weights to bytes
      tiles of ``rows``
        for each segment: integer dot products in a register tile, scaled into float32 sums
      the fused epilogue

A single row waits for memory, so it unpacks each weight in registers as it passes.
"""

import functools
import math
from typing import Any, Self

import tvm
from tvm import te, tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage
from tunebook._ir.kernel_calls import ANCHOR
from tunebook._ir.statements import as_expr, scalar
from tunebook._kernels import register_tile
from tunebook._kernels.dense import block_writer, operators
from tunebook._kernels.dense.block_steps import anchor_of
from tunebook._kernels.epilogue import joins_epilogue
from tunebook._kernels.formats.blocks import Blocks
from tunebook._kernels.formats.packing import Packed
from tunebook._kernels.formats.table import INT8_BLOCKS, Format, named
from tunebook._kernels.kind import Kind, as_note, settings_of, spread_for_stock
from tunebook._kernels.sketch import Point, at_most, try_inline
from tunebook._tvm.processor import Cpu

# How far the rounded data may take a result from the formula's, as a share of the largest.
_TOLERANCE = 2e-2


def block_format(cpu: Cpu) -> Format | None:
    return named(INT8_BLOCKS[0].name, cpu)


def block_matmul(builder: Any, data: Any, blocks: Blocks) -> Any:
    """Return a matmul's call. This kind runs it if the blocks are for integers, and else panels."""
    settings = {"bits": blocks.bits, "zero": blocks.zero, "tolerance": _TOLERANCE}
    notes = as_note(BlockMatmul.name, format=INT8_BLOCKS[0].name, **settings)
    formula = functools.partial(_matmul, blocks.packed(notes if blocks.is_for_integers else {}))
    name = "int8_" * blocks.is_for_integers + "block_matmul"
    return builder.call_te(
        formula, data, *blocks.constants, primfunc_name_hint=name, primfunc_attrs=ANCHOR
    )


def _matmul(packed: Packed, data: te.Tensor, *tensors: te.Tensor) -> te.Tensor:
    *rows, depth = data.shape
    whole, source = math.prod(packed.steps), data
    if whole > int(depth):
        data = te.compute(
            (*rows, as_expr(whole)),
            lambda *at: tirx.if_then_else(at[-1] < depth, source[at], scalar(0, "float32")),
            "padded",
        )
    return operators.matmul(data, packed, tensors)


class BlockMatmul(Kind):
    name = family = "blocks"
    serves_any_size = True
    write = staticmethod(block_writer.write)

    def __init__(self, stages: list[Stage], format: Format, cpu: Cpu) -> None:
        self._stages, self._anchor, self._format, self._cpu = stages, anchor_of(stages), format, cpu
        self.knobs = {
            "rows": [2, 3, 4, 5, 6, 8],
            "vectors": [1, 2, 3, 4],
            "chunk": [24, 48, 96, 144, 192, 288],
            "prefetch": [0, 1],
        }

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        format = block_format(cpu) if settings_of(func) else None
        return [cls(stages, format, cpu)] if format and stages else []

    def allowed(self, point: Point) -> bool:
        return register_tile.fits(point["rows"], point["vectors"], self._cpu, self._format)

    def guesses(self) -> list[Point]:
        # A chunk's bytes and their scales take under half of the second cache.
        depth = self._anchor.size(self._anchor.reduced)
        chunk = max(48, at_most(self.knobs["chunk"], self._cpu.l2_bytes / 3 / depth))
        tiles = [(4, 2), (3, 3), (5, 2)] if self._format.finish else [(6, 2), (4, 3), (4, 2)]
        return [{"rows": r, "vectors": v, "chunk": chunk, "prefetch": 1} for r, v in tiles]

    def features(self, point: Point) -> dict[str, Any]:
        sizes = {"sum": self._anchor.size(self._anchor.reduced), "cores": self._cpu.cores}
        registers = math.prod([point["rows"], point["vectors"]]) / self._cpu.registers
        return super().features(point) | sizes | {"registers": registers}

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        sch, blocks, _ = self._begin(mod, point)
        for stage, block in zip(self._stages, blocks, strict=True):
            is_operand = stage is self._anchor or self._anchor.loads(stage.write.buffer)
            if not is_operand and joins_epilogue(stage, self._anchor, self._stages):
                try_inline(sch, block)
        self._note(sch, blocks, point)
        spread_for_stock(sch, 4)
        return sch
