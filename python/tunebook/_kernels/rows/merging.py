"""Makes one long line of an element-wise stage's short last axes."""

from dataclasses import replace

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tunebook._ir.analysis import constant
from tunebook._ir.formulas import Formula
from tunebook._ir.statements import Expr, is_equal

# Much of a shorter line is left over after its whole vectors.
_SHORT_LINE = 64


def with_long_lines(formula: Formula) -> Formula:
    """Tensors are contiguous, so the last index alone reaches the rows after its own."""
    stage, axes = formula.stage, list(formula.block.iter_vars)
    first = last = len(axes) - 1
    while first > 0 and not stage.reduced and stage.extents[last] != 1:
        is_short = stage.size(range(first, last + 1)) < _SHORT_LINE
        if not is_short or not _runs_on(formula, range(first - 1, last + 1)):
            break
        first -= 1
    if first == last:
        return formula
    sizes = [*[formula.index(1)] * (last - first), formula.count(range(first, last + 1))]
    merged = [
        tirx.IterVar(tvm.ir.Range(formula.index(0), size), axis.var, axis.iter_type)
        for axis, size in zip(axes[first:], sizes, strict=True)
    ]
    block = s_tir.SBlock([*axes[:first], *merged], [], [], formula.name, formula.block.body)
    return Formula(replace(stage, extents=(*stage.extents[:first], *map(constant, sizes))), block)


def _runs_on(formula: Formula, merged: range) -> bool:
    """Tell whether these axes are used only as the last indices of tensors of their own sizes."""
    store, axes = formula.block.body, list(formula.block.iter_vars)[merged.start :]

    def without_them(load: Expr) -> Expr:
        tail = list(zip(load.indices, load.source.shape, strict=True))[-len(axes) :]
        is_plain = len(tail) == len(axes) and all(
            is_equal(size, axis.dom.extent) and (index.same_as(axis.var) or constant(size) == 1)
            for (index, size), axis in zip(tail, axes, strict=True)
        )
        indices = [*list(load.indices)[: -len(axes)], *[formula.index(0)] * len(axes)]
        return tirx.BufferLoad(load.source, indices) if is_plain else load

    parts = (store.value, tirx.BufferLoad(store.buffer, store.indices))
    rest = (tvm_ffi.structural_map(part, (tvm.ir.TensorLoad, without_them)) for part in parts)
    return all(formula.axes_in(part).isdisjoint(merged) for part in rest)
