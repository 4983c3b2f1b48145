"""Attention as a layer of a plan: what it costs in each number format."""

from typing import Any

from tunebook._ir.analysis import constant
from tunebook._kernels.attention.carving import SOFTMAX
from tunebook._kernels.attention.stages import KIND, Stages
from tunebook._kernels.formats.table import gain
from tunebook._kernels.layers import FLOAT32, INT16, Layer, Surroundings
from tunebook._kernels.own_rounding import called_kernel, format_site, narrow_call, pair_formats

# Rough costs in float32 multiply-adds: of a score's share of the shorter softmax, of rounding an
# entry of a query, a key or a value, and of waking a thread for that.
_NARROW_SOFTMAX, _ROUNDED_ENTRY, _WAKING = 26, 12, 20_000
_TOLERANCE = 2e-3


def layer(around: Surroundings, var: Any, call: Any) -> Layer | None:
    if (func := called_kernel(around.mod, call, KIND)) is None:
        return None
    stages, cpu = Stages(func), around.cpu
    form = f"attention, heads of {stages.size} and {stages.value_size}"
    site = format_site(around.mod, form, [stages.heads, stages.queries, stages.keys])
    (heads, queries, keys), entries = site.sizes, stages.size + stages.value_size
    scores = heads * (queries + -queries % cpu.lanes(4)) * keys
    costs: dict[str, float] = {FLOAT32: scores * (entries + SOFTMAX)}
    # A single query reads each key once, so rounding them could only add to its time.
    if (format := pair_formats([INT16], cpu).get(INT16)) and constant(stages.queries) != 1:
        rounding = heads * (queries * stages.size + keys * entries) * _ROUNDED_ENTRY
        multiplying = scores * (entries / gain(format, cpu) + _NARROW_SOFTMAX)
        costs[INT16] = multiplying + rounding + _WAKING * cpu.cores

    def emit(builder: Any, name: str) -> Any:
        return narrow_call(builder, call, func, list(call.args[1].fields), name, _TOLERANCE)

    return Layer(site, costs, heads * queries * keys * entries, emit)
