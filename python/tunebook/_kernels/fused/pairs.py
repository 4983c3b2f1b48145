"""The sketch for reductions over all pairs: distances, nearest points, n-body sums and their like.

A job takes a few ``vectors`` of results, with one result in each lane, and goes through the
reduction ``rows`` steps at a time. Producers are computed inside that tile, in registers, so an
intermediate with an element for each pair never exists.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import tvm
from tvm import tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage, constant, find
from tunebook._kernels.fused.definitions import (
    SHORT,
    Definition,
    definitions_of,
    lanes_for,
    parallel_values,
    read_definitions,
    stored_together,
    variables_in,
)
from tunebook._kernels.fused.nans import count_extremes, has_extreme_of_sums
from tunebook._kernels.fused.pair_writer import write_group
from tunebook._kernels.kind import Kind, spread_for_stock
from tunebook._kernels.sketch import Point
from tunebook._tvm.processor import Cpu

# A kernel is of this kind if it takes this many steps for each element of its largest tensor.
_LEAST_REUSE = 4


class Pairs(Kind):
    name = family = "pairs"
    takes_any_blocks = True

    def __init__(self, cpu: Cpu, totals: list[int], *, leads: bool, has_tile: bool) -> None:
        self._registers, self._totals, self._has_tile = cpu.registers, totals, has_tile
        self.leads = leads
        self.knobs = {
            "rows": [1, 2, 3, 4, 5, 6, 8, 12],
            "vectors": [1, 2, 3, 4, 6, 8],
            # Reductions of up to this many steps are unrolled.
            "unroll": [1, 4, 8, 16],
        }

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> list[Self]:
        if stages and not any(stage.reduced for stage in stages):
            return []
        definitions = definitions_of(func)
        reductions = [own for own in definitions if own.steps]
        if not reductions:
            return []
        heaviest = max(reductions, key=lambda own: own.work)
        largest = max(math.prod(map(int, param.shape)) for param in func.params)
        if heaviest.work < _LEAST_REUSE * largest:
            return []
        totals = [n for n, own in enumerate(definitions) if _is_total(own, largest)]
        if totals:
            sch = Schedule(func)
            try:
                _factor(
                    sch, sch.get_child_blocks(sch.get_sblock(func.body.block.name_hint)), totals
                )
            except tvm.s_tir.ScheduleError:
                return []
            definitions = read_definitions(sch.mod["main"])
        if not definitions or any(_is_short(own) and own.work > largest for own in definitions):
            return []  # it has no axis for the lanes
        fused = fused_stages(definitions)
        results = [own for own in definitions if own not in fused]
        kept = max(math.prod(own.shape) for own in results)
        kept = max(kept, min(math.prod(own.shape) for own in definitions if own.steps))
        spared = [own for own in fused if math.prod(own.shape) >= _LEAST_REUSE * kept]
        is_nested = any(own.steps for own in spared)
        spares_memory = is_nested or any(own.work >= _LEAST_REUSE * largest for own in spared)
        if not spares_memory and _is_layer(heaviest):
            return []
        is_matrix = any(sum(size > SHORT for size in own.shape) > 1 for own in results)
        # The tiles sketch is as good for a matrix of sums with two operands.
        is_sum = len(heaviest.loads) <= 2 and not count_extremes(heaviest.updates)
        leads = spares_memory or not (is_matrix and is_sum)
        sketch = cls(cpu, totals, leads=leads, has_tile=is_matrix or is_nested)
        sketch.knobs["parallel"] = parallel_values(definitions)
        if has_extreme_of_sums(heaviest.updates):
            sketch.knobs["fma"] = [0, 1]
        return [sketch]

    def guesses(self) -> list[Point]:
        tiles = [(2, 4), (4, 2), (8, 1), (3, 3), (5, 2), (4, 3)]
        if not self._has_tile:
            tiles = [(1, 2), (1, 4), (1, 3), (2, 2), (1, 1)]
        elif self._registers > 16:
            tiles = [(4, 4), (6, 3), (5, 4), (8, 2), (4, 2)]
        points = [{"rows": r, "vectors": v, "unroll": 4, "parallel": 1} for r, v in tiles]
        if "fma" in self.knobs:
            return [point | {"fma": fma} for point in points[:3] for fma in (1, 0)]
        return points

    def allowed(self, point: Point) -> bool:
        size = point["rows"] * point["vectors"]
        return bool(size <= self._registers and size * point["unroll"] <= 8 * self._registers)

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        sch, blocks, _ = self._begin(mod, point)
        _factor(sch, blocks, self._totals)
        self._note(sch, blocks, point)
        spread_for_stock(sch, 4)
        return sch

    @staticmethod
    def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
        definitions = read_definitions(func)
        fused, lanes = fused_stages(definitions), lanes_for(definitions, cpu)
        shapes = {n: own.shape for n, own in enumerate(definitions) if own not in fused}
        read = [n for n in shapes if any(user.loads_of(definitions[n]) for user in definitions)]
        for group in stored_together(shapes, read):
            write_group([definitions[number] for number in group], fused, lanes, point, cpu)


def fused_stages(definitions: Sequence[Definition]) -> list[Definition]:
    """Return the stages that each consumer can compute itself, with no element computed twice."""

    def spans(user: Definition, load: Any) -> bool:
        long = [axis for axis, size in zip(user.axes, user.shape, strict=True) if size > SHORT]
        plain = [index for index in load.indices if constant(index) is None]
        is_plain = all(index in user.ranges for index in plain)
        return is_plain and bool(long) and set(long) <= set(plain)

    return [
        own
        for own in definitions
        if not own.is_output
        and all(spans(user, load) for user in definitions for load in user.loads_of(own))
    ]


def _is_layer(reduction: Definition) -> bool:
    """Tell whether it is a matmul, a convolution or a pool, which other kinds are made for."""
    indices = (index for load in reduction.loads for index in load.indices)
    if any(len(variables_in(index, reduction.ranges)) > 1 for index in indices):
        return True

    def is_load(factor: Any) -> bool:
        inner = factor.value if isinstance(factor, tirx.Cast) else factor
        return isinstance(inner, tvm.ir.TensorLoad)

    total = reduction.updates[0]
    term = total.b if isinstance(total, tirx.Add) else None
    term = term.value if isinstance(term, tirx.Cast) else term
    if not isinstance(term, tirx.Mul) or find(reduction.updates, (tvm.ir.Call, tirx.Div)):
        return False
    # One factor of a layer may be a formula that decodes weights, but a force looks the same.
    is_vector = len(reduction.shape) <= 2 and sum(size > SHORT for size in reduction.shape) < 2
    loads = is_load(term.a) + is_load(term.b)
    return loads == 2 or (loads == 1 and not is_vector)


def _is_total(own: Definition, largest: int) -> bool:
    """Tell whether a stage reduces over both members of all pairs, as a total energy does."""
    total, spans = own.updates[0], list(own.steps.values())
    is_plain = isinstance(total, tirx.Add | tirx.Min | tirx.Max) and len(own.buffers) == 1
    is_plain = is_plain and own.is_own(total.a)
    is_over_pairs = len(spans) > 1 and len(spans[0]) > SHORT and own.work > largest
    return is_plain and is_over_pairs and _is_short(own)


def _is_short(own: Definition) -> bool:
    return max(own.shape, default=1) <= SHORT


def _factor(sch: Schedule, blocks: Sequence[Any], totals: Sequence[int]) -> None:
    """Give each total a partial result for each index of its first reduction, and so each lane."""
    for block in (blocks[number] for number in totals):
        kinds = [axis.iter_type for axis in sch.get(block).iter_vars]
        sch.rfactor(sch.get_loops(block)[kinds.index(tirx.IterVar.CommReduce)], 0)
