"""Gives the last, partial vector of a loop a shorter vector of its own.

TVM peels that step too, but then runs it element by element. In doing so it also cuts the loop at
any other test inside, and gets the cut wrong where such a test has a division.
"""

from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.target import Target

from tunebook._ir.analysis import constant, find
from tunebook._ir.statements import substituted
from tunebook._kernels.sketch import PEEL


def cut_tails(func: tirx.PrimFunc, _: Target) -> tirx.PrimFunc:
    return func.with_body(tvm_ffi.structural_map(func.body, (tirx.For, _cut)))


def _cut(steps: Any) -> Any:
    vectors = [loop for loop in find(steps.body, tirx.For) if loop.kind == tirx.ForKind.VECTORIZED]
    sizes = {_bound(steps, lanes) for lanes in vectors} if PEEL in steps.annotations else {None}
    if len(sizes) != 1 or len(find(steps.body, s_tir.SBlock)) != len(vectors):
        return steps
    if (size := sizes.pop()) is None or len({int(lanes.extent) for lanes in vectors}) > 1:
        return steps
    whole, rest = divmod(size, int(vectors[0].extent))

    def number(value: int, loop: Any) -> Any:
        return tirx.const(value, str(loop.loop_var.ty.dtype))

    def with_lanes(count: int) -> Any:
        def resized(loop: Any) -> Any:
            if loop.kind != tirx.ForKind.VECTORIZED:
                return loop
            block = s_tir.SBlockRealize(loop.body.iter_values, True, loop.body.block)
            return tirx.For(loop.loop_var, loop.min, number(count, loop), loop.kind, block)

        return tvm_ffi.structural_map(steps.body, (tirx.For, resized))

    body = with_lanes(int(vectors[0].extent))
    loop = tirx.For(steps.loop_var, steps.min, number(whole, steps), steps.kind, body)
    # A variable may be defined only once.
    defined = [own.loop_var for own in find(body, tirx.For)]
    defined += [axis.var for block in find(body, s_tir.SBlock) for axis in block.iter_vars]
    values = {var: tirx.Var(var.name, str(var.ty.dtype)) for var in defined}
    return tirx.SeqStmt(
        [loop, substituted(with_lanes(rest), values | {steps.loop_var: loop.extent})]
    )


def _bound(steps: Any, lanes: Any) -> int | None:
    """Return ``n`` if a vector loop holds one block, which tests ``step * width + lane < n``."""
    test = lanes.body.predicate if isinstance(lanes.body, s_tir.SBlockRealize) else None
    place = steps.loop_var * lanes.extent + lanes.loop_var
    if not isinstance(test, tirx.LT) or not tvm_ffi.structural_equal(test.a, place):
        return None
    size, width = constant(test.b), int(lanes.extent)
    return size if size and size % width and constant(steps.extent) == size // width + 1 else None
