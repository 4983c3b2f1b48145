"""Looks the rows of a quantised table up among a matmul's packed weights, if they are the same.

A language model's last layer often shares its weights with the table of tokens. The library then
holds them once. A table is several tensors, each looked up by itself: bytes, scales, zero points.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, te, tirx

from tunebook._compiler.passes.lower_take import takes_rows
from tunebook._ir.calls import BYTES, Array, array_of, rewrite
from tunebook._ir.kernel_calls import INJECTIVE
from tunebook._ir.statements import Expr
from tunebook._kernels.formats.blocks import Blocks
from tunebook._kernels.formats.quantized import QuantizedWeights

#: Returns an entry, given the packed tensor, the block of rows, the column and the lane.
_Entry = Callable[[te.Tensor, Expr, Expr, Expr], Expr]


def tie_tables(
    mod: tvm.IRModule, matrices: Sequence[tuple[QuantizedWeights, Blocks]]
) -> tvm.IRModule:
    """``matrices`` have their output channels first."""

    def rule(builder: relax.BlockBuilder, _: Any, call: Any) -> Any:
        if not takes_rows(mod, call) or (table := array_of(call.args[1][0])) is None:
            return None
        for weights, blocks in matrices:
            if len(table) == blocks.channels and (found := _source(table, weights, blocks)):
                take = functools.partial(_take, table, blocks.lanes, found[1])
                operands = call.args[1][1], blocks.constants[found[0]]
                return builder.call_te(
                    take, *operands, primfunc_name_hint="take", primfunc_attrs=INJECTIVE
                )
        return None

    return rewrite(mod, rule) if matrices else mod


def _source(table: Array, weights: QuantizedWeights, blocks: Blocks) -> tuple[int, _Entry] | None:
    """Return which of the packed tensors holds a table, and how to read it there."""
    if table.dtype == "float32" and np.array_equal(table, weights.scale):
        return 1, lambda scales, *at: scales[at]
    if blocks.zero is None and np.array_equal(table, weights.zero):
        return 2, lambda zeros, *at: zeros[at].astype("float32") + blocks.lowest
    each, rest = divmod(weights.values.shape[1], max(table.shape[1], 1))
    if table.dtype.name not in BYTES or rest or each not in (1, 2, 4):
        return None
    bits = 8 // each
    for place in range(each):
        fields = table if each == 1 else table >> place * bits & 2**bits - 1
        if not np.array_equal(fields, weights.values[:, place::each]):
            return None

    def octet(words: te.Tensor, block: Expr, column: Expr, lane: Expr) -> Expr:
        values = (blocks.value(words, block, column * each + n, lane) for n in range(each))
        return sum(value * 2 ** (n * bits) for n, value in enumerate(values))

    return 0, octet


def _take(
    table: Array, lanes: int, entry: _Entry, indices: te.Tensor, packed: te.Tensor
) -> te.Tensor:
    def element(*at: Any) -> Any:
        row = indices(*at[:-1])
        # A row that only fills the last block must be out of range, as it was in the table.
        row = tirx.Select(row < len(table), row, row + lanes)
        return entry(packed, row // lanes, at[-1], row % lanes).astype(table.dtype.name)

    return te.compute((*indices.shape, table.shape[1]), element, "take")
