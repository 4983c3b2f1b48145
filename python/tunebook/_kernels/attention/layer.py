"""Attention as a layer of a plan: what it costs in each number format."""

import math
from collections.abc import Sequence
from typing import Any

from tunebook._ir.analysis import constant
from tunebook._ir.flow import bounds_of, likely_size, size_at
from tunebook._kernels.attention.carving import SOFTMAX
from tunebook._kernels.attention.stages import KIND, Stages
from tunebook._kernels.formats.table import Format, gain
from tunebook._kernels.layers import FLOAT32, INT16, Layer, Surroundings
from tunebook._kernels.own_rounding import called_kernel, format_site, narrow_call, pair_formats
from tunebook._tvm.processor import Cpu

# Rough costs in float32 multiply-adds: of a score's share of the shorter softmax, of rounding an
# entry of a query, a key or a value, and of waking a thread for that.
_NARROW_SOFTMAX, _ROUNDED_ENTRY, _WAKING = 26, 12, 20_000
_TOLERANCE = 2e-3


def layer(around: Surroundings, var: Any, call: Any) -> Layer | None:
    if (func := called_kernel(around.mod, call, KIND)) is None:
        return None
    stages, cpu = Stages(func), around.cpu
    form = f"attention, heads of {stages.size} and {stages.value_size}"
    extents = stages.heads, stages.queries, stages.keys
    site = format_site(around.mod, form, extents)
    costs = {FLOAT32: _cost(stages, site.sizes, None, cpu)}
    # A single query reads each key once, so rounding them could only add to its time.
    if (format := pair_formats([INT16], cpu).get(INT16)) and constant(stages.queries) != 1:
        # Time grows with the square of the length, so a range's long inputs count too.
        bounds = bounds_of(around.mod).items()
        long = {name: likely_size(likely_size(low, high), high) for name, (low, high) in bounds}
        longer = [size_at(e, long) or n for e, n in zip(extents, site.sizes, strict=True)]
        narrow, wide = (
            sum(_cost(stages, sizes, own, cpu) for sizes in (site.sizes, longer))
            for own in (format, None)
        )
        costs[INT16] = costs[FLOAT32] * narrow / wide

    def emit(builder: Any, name: str) -> Any:
        return narrow_call(builder, call, func, list(call.args[1].fields), name, _TOLERANCE)

    return Layer(site, costs, math.prod(site.sizes) * (stages.size + stages.value_size), emit)


def _cost(stages: Stages, sizes: Sequence[int], narrow: Format | None, cpu: Cpu) -> float:
    (heads, queries, keys), entries = sizes, stages.size + stages.value_size
    scores = heads * (queries + -queries % cpu.lanes(4)) * keys
    if narrow is None:
        return scores * (entries + SOFTMAX)
    rounding = heads * (queries * stages.size + keys * entries) * _ROUNDED_ENTRY
    return scores * (entries / gain(narrow, cpu) + _NARROW_SOFTMAX) + rounding + _WAKING * cpu.cores
