"""Decision trees as flat tables, and the kernel that walks them."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tunebook._compiler.frontend.builder.checks import require
from tunebook._compiler.frontend.builder.kernels import sequential
from tunebook._compiler.frontend.builder.sizes import RefusalError
from tunebook._compiler.frontend.builder.tensor import Array, Tensor
from tunebook._compiler.passes.check_indices import with_safe_indices
from tunebook._ir.statements import Variable, as_expr, loop, repeat_while, store, when

#: The comparisons of a feature with a threshold, in the order of their numbers in TreeEnsemble.
MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
#: How a row's leaves are combined, and the value that changes nothing.
_AGGREGATES: dict[str, tuple[Callable[[Any, Any], Any], float]] = {
    "SUM": (operator.add, 0.0),
    "MIN": (tirx.min, math.inf),
    "MAX": (tirx.max, -math.inf),
}
# This many trees are walked in step and without branches, so that their loads overlap.
_TOGETHER = 8
# The rows of a block go through a group of trees while that is in cache. A block is one task.
_FEWEST_ROWS, _MOST_ROWS, _BLOCKS = 8, 256, 32


@dataclass(frozen=True)
class Forest:
    """Nodes are numbered with the splits first, and then the leaves."""

    roots: Array
    #: For each split: its feature, its place in `MODES`, its threshold and its children.
    features: Array
    modes: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    is_true_if_missing: Array
    leaf_count: int
    #: For each weight: its leaf, counted from zero, its target and its value.
    leaves: Array
    targets: Array
    weights: Array


def _intervals(forest: Forest, dtype: str) -> Array:
    """Return each comparison as a closed interval. That of NEQ holds the values that fail it."""
    value, inf = forest.thresholds.astype(dtype), np.asarray(np.inf, dtype)
    with np.errstate(over="ignore"):
        # Nothing lies beyond an infinity, and nothing in an interval that has a NaN for an end.
        below = np.where(value == -inf, np.nan, np.nextafter(value, -inf))
        above = np.where(value == inf, np.nan, np.nextafter(value, inf))
    lows = np.choose(forest.modes, [-inf, -inf, value, above, value, value])
    highs = np.choose(forest.modes, [value, below, inf, inf, value, value])
    return np.stack([lows, highs], 1).astype(dtype)


def _links(forest: Forest, node_count: int) -> Array:
    """Return each node's next one (outside its interval, inside it, for a NaN) and its feature.

    A leaf leads to itself.
    """
    yes, no, is_negated = forest.if_true, forest.if_false, forest.modes == MODES.index("NEQ")
    links: Array = np.outer(np.arange(node_count), [1, 1, 1, 0]).astype("int32")
    columns = np.where(is_negated, yes, no), np.where(is_negated, no, yes)
    if_missing = np.where(is_negated | (forest.is_true_if_missing != 0), yes, no)
    links[: len(yes)] = np.stack([*columns, if_missing, forest.features], 1)
    return links


def _heights(links: Array, split_count: int) -> Array:
    """Return the most steps from each node to a leaf."""
    heights, pending = np.zeros(len(links), "int32"), np.arange(split_count)
    is_done, height = np.arange(len(links)) >= split_count, 0
    while pending.size:
        is_ready, height = is_done[links[pending, :2]].all(1), height + 1
        if not is_ready.any():
            raise RefusalError("one of its trees has a cycle")
        heights[pending[is_ready]], is_done[pending[is_ready]] = height, True
        pending = pending[~is_ready]
    return heights


def _leaf_tables(forest: Forest, leaf_count: int, neutral: float) -> tuple[Array, Array]:
    """Return the targets and the weights of each leaf, padded to as many as the fullest has."""
    order = np.argsort(forest.leaves, kind="stable")
    leaves = forest.leaves[order]
    slots = np.arange(len(leaves)) - np.searchsorted(leaves, leaves)
    shape = leaf_count, slots.max(initial=0) + 1
    targets = np.broadcast_to(np.arange(shape[1]), shape).clip(0, forest.targets.max(initial=0))
    targets, weights = targets.astype("int32"), np.full(shape, neutral)
    targets[leaves, slots], weights[leaves, slots] = forest.targets[order], forest.weights[order]
    return targets, weights


def _check_ids(forest: Forest, x: Tensor, target_count: int) -> None:
    """The kernel tests no index, so every one is tested here."""
    node_count = len(forest.features) + forest.leaf_count
    for ids, limit, name in (
        (np.concatenate([forest.roots, forest.if_true, forest.if_false]), node_count, "node"),
        (forest.leaves, forest.leaf_count, "leaf"),
        (forest.targets, target_count, "target"),
        (forest.modes, len(MODES), "mode"),
        (forest.features, 2**31, "feature"),
    ):
        if (wrong := ids[(ids < 0) | (ids >= limit)]).size:
            raise RefusalError(f"it refers to a {name} {wrong[0]}, which it does not have")
    needed = int(forest.features.max(initial=0)) + 1
    require(x.graph.known(x.shape[1]) >= needed, f"the trees need {needed} features in each row")


def predict(forest: Forest, x: Tensor, target_count: int, aggregate: str) -> Tensor:
    """Combine the weights of the leaves that each row reaches. A target with none gets zero."""
    _check_ids(forest, x, target_count)
    graph, (rows, width), split_count = x.graph, x.shape, len(forest.features)
    combine, neutral = _AGGREGATES[aggregate]
    # One more leaf, which has no weights, stands for the trees that fill the last group.
    leaf_count = forest.leaf_count + 1
    link_table = _links(forest, split_count + leaf_count)
    spare = np.full(-len(forest.roots) % _TOGETHER, len(link_table) - 1)
    groups = np.concatenate([forest.roots, spare]).astype("int32").reshape(-1, _TOGETHER)
    depths = graph.constant(_heights(link_table, split_count)[groups].max(1))
    roots, links = graph.constant(groups), graph.constant(link_table)
    ends = graph.constant(np.pad(_intervals(forest, x.dtype), [(0, leaf_count), (0, 0)]))
    target_table, weight_table = _leaf_tables(forest, leaf_count, neutral)
    is_dense = bool((target_table == np.arange(target_table.shape[1])).all())
    targets, weights = graph.constant(target_table), graph.constant(weight_table, x.dtype)

    def step(row: Any, node: Any) -> Any:
        feature = links[node, 3].astype("int64")
        if not isinstance(width, int):  # the check of the width may come later
            feature = tirx.min(feature, width - 1)
        value = Variable(x[row, feature], x.dtype).value
        is_inside = tirx.And(ends[node, 0] <= value, value <= ends[node, 1])
        return links[node, is_inside.astype("int64") + 2 * tirx.isnan(value).astype("int64")]

    def walk(result: Any, group: Any, row: Any) -> None:
        nodes = [Variable(roots[group, tree]) for tree in range(_TOGETHER)]
        steps_left = Variable(depths[group])
        with repeat_while(steps_left.value > 0):
            for node in nodes:
                node.set(step(row, node.value))
            lowest = functools.reduce(tirx.min, (node.value for node in nodes))
            steps_left.set(tirx.Select(lowest < split_count, steps_left.value - 1, as_expr(0)))
        for node in nodes:
            with loop(weights.shape[1]) as slot:
                leaf = node.value - split_count
                at = row, slot if is_dense else targets[leaf, slot].astype("int64")
                store(result, at, combine(result[at], weights[leaf, slot]))

    def write_block(result: Any, start: Any, count: Any) -> None:
        with loop(count) as row, loop(target_count) as target:
            store(result, (start + row, target), neutral)
        with loop(len(groups)) as group, loop(count) as row:
            walk(result, group, start + row)

    def write(result: Any) -> None:
        total, fewest = as_expr(rows), as_expr(_FEWEST_ROWS)
        with when(tirx.And(as_expr(width) > 0, total <= fewest)):
            write_block(result, as_expr(0), total)
        with when(tirx.And(as_expr(width) > 0, total > fewest)):
            size = tirx.min(tirx.max(total // _BLOCKS, fewest), as_expr(_MOST_ROWS))
            with loop((total + size - 1) // size, "parallel") as block:
                write_block(result, block * size, tirx.min(size, total - block * size))

    (y,) = sequential(graph, [([rows, target_count], x.dtype)], write, "trees", with_safe_indices)
    return y if aggregate == "SUM" else y.equals(neutral).where(0, y)
