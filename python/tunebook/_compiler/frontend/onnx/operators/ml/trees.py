"""Tree ensembles: TreeEnsemble, and the older regressor and classifier."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.sizes import RefusalError
from tunebook._compiler.frontend.builder.tensor import Array, Tensor
from tunebook._compiler.frontend.onnx.node import ML, Node, choose, converts, one_of
from tunebook._compiler.frontend.onnx.operators.ml.forest import MODES, Forest, predict
from tunebook._compiler.frontend.onnx.operators.ml.scores import (
    TRANSFORMS,
    as_rows,
    best_label,
    both_classes,
    class_labels,
    either_label,
    transformed,
)

#: In the order of their numbers in TreeEnsemble.
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
# The mode of a split that asks whether a feature is in a set.
_MEMBER = len(MODES)


def _ids(node: Node, name: str) -> Array:
    return np.asarray(node.attribute(name, ()), "int64")


def _floats(node: Node, name: str) -> Array:
    """Read a list of floats, which may be given as a tensor to keep them in float64."""
    listed = node.attribute(name, ())
    given = node.attribute(f"{name}_as_tensor", listed)
    return np.asarray(given.array if isinstance(given, Tensor) else given, "float64").reshape(-1)


def _missing_flags(node: Node, count: int) -> Array:
    _floats(node, "nodes_hitrates")  # only a hint about speed
    flags = _ids(node, "nodes_missing_value_tracks_true")
    return np.pad(flags, (0, count - len(flags)))


def _rows(x: Tensor) -> Tensor:
    return as_rows(x, "float64" if x.dtype == "float64" else "float32")


def _aggregated(forest: Forest, x: Tensor, target_count: int, aggregate: str) -> Tensor:
    if one_of("aggregate_function", aggregate, *_AGGREGATES) == "AVERAGE":
        return predict(forest, x, target_count, "SUM") / len(forest.roots)
    return predict(forest, x, target_count, aggregate)


def _old_forest(node: Node, kind: str) -> Forest:
    """Read trees whose nodes go by a tree's id and a node's. ``kind`` begins the weights' names."""
    trees, own = _ids(node, "nodes_treeids"), _ids(node, "nodes_nodeids")
    names, which = np.unique(node.attribute("nodes_modes", ()), return_inverse=True)
    codes = {"LEAF": -1} | {f"BRANCH_{mode}": code for code, mode in enumerate(MODES)}
    modes = np.array([choose("mode", str(name), codes) for name in names], "int64")[which]
    is_split = modes >= 0
    split_count = int(is_split.sum())
    numbers = np.where(is_split, is_split.cumsum(), split_count + (~is_split).cumsum()) - 1
    keys = (trees << 32) + own
    order = np.argsort(keys)

    def numbered(tree_ids: Array, node_ids: Array) -> Array:
        wanted = (tree_ids << 32) + node_ids
        places = order[np.searchsorted(keys[order], wanted).clip(0, len(keys) - 1)]
        if (is_lost := keys[places] != wanted).any():
            raise RefusalError(
                f"its tree {tree_ids[is_lost][0]} has no node {node_ids[is_lost][0]}"
            )
        found: Array = numbers[places]
        return found

    def children(name: str) -> Array:
        return numbered(trees[is_split], _ids(node, name)[is_split])

    holders = numbered(_ids(node, f"{kind}_treeids"), _ids(node, f"{kind}_nodeids"))
    is_on_leaf = holders >= split_count  # old exporters give splits weights too, to no effect
    return Forest(
        roots=numbers[np.sort(np.unique(trees, return_index=True)[1])],
        features=_ids(node, "nodes_featureids")[is_split],
        modes=modes[is_split],
        thresholds=_floats(node, "nodes_values")[is_split],
        if_true=children("nodes_truenodeids"),
        if_false=children("nodes_falsenodeids"),
        is_true_if_missing=_missing_flags(node, len(trees))[is_split],
        leaf_count=len(trees) - split_count,
        leaves=holders[is_on_leaf] - split_count,
        targets=_ids(node, f"{kind}_ids")[is_on_leaf],
        weights=_floats(node, f"{kind}_weights")[is_on_leaf],
    )


def _plus(scores: Tensor, base: Array) -> Tensor:
    return scores + scores.graph.constant(base, scores.dtype) if len(base) else scores


def _or_else(node: Node, forest: Forest, x: Tensor, scores: Tensor, filler: float) -> Tensor:
    """Return ``filler`` for each target that none of a row's leaves gives a weight."""
    count, is_leaf = scores.shape[1], np.asarray(node.attribute("nodes_modes")) == "LEAF"
    tree_ids = _ids(node, "nodes_treeids")[is_leaf]
    _, trees, sizes = np.unique(tree_ids, return_inverse=True, return_counts=True)
    leaves, targets = np.divmod(np.unique(forest.leaves * count + forest.targets), count)
    weighted = np.zeros((count, len(sizes)), "int64")
    np.add.at(weighted, (targets, trees[leaves]), 1)
    if (weighted == sizes).any(1).all():
        return scores  # as in any export: each target has a tree whose every leaf gives it one
    counting = replace(forest, weights=np.ones_like(forest.weights))
    return (predict(counting, x, count, "SUM") > 0).where(scores, filler)


@converts("TreeEnsembleRegressor", domain=ML)
def tree_regressor(
    node: Node,
    x: Tensor,
    *,
    aggregate_function: str = "SUM",
    n_targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    x, forest, base = _rows(x), _old_forest(node, "target"), _floats(node, "base_values")
    scores = _plus(_aggregated(forest, x, n_targets, aggregate_function), base)
    if n_targets > 1 and len(base):
        scores = _or_else(node, forest, x, scores, 0)
    return transformed(scores, post_transform).astype("float32")


@converts("TreeEnsembleClassifier", domain=ML)
def tree_classifier(
    node: Node, x: Tensor, *, post_transform: str = "NONE"
) -> tuple[Tensor, Tensor]:
    x, forest, base = _rows(x), _old_forest(node, "class"), _floats(node, "base_values")
    labels = class_labels(node, "classlabels_int64s")
    count = len(labels)
    if count == 2:
        label, scores = _two_classes(forest, x, labels, base, post_transform)
        return label, scores.astype("float32")
    scores = _plus(predict(forest, x, count, "SUM"), base)
    # A class with no weight and no base value cannot win, even over negative scores.
    ranked = scores if len(base) else _or_else(node, forest, x, scores, -np.inf)
    return best_label(ranked, labels), transformed(scores, post_transform).astype("float32")


def _two_classes(
    forest: Forest, x: Tensor, labels: Array, base: Array, transform: str
) -> tuple[Tensor, Tensor]:
    """Exporters give only the first class weights, which are then the score of the second."""
    mentioned = np.unique(forest.targets).tolist()
    is_probability = len(mentioned) == 1 and bool((forest.weights >= 0).all())
    limit = 0.5 if is_probability else 0
    if mentioned == [0] and len(base) < 2:
        score = _plus(predict(forest, x, 1, "SUM"), base)
        return either_label(score > limit, labels), both_classes(score, transform, is_probability)
    first, second = arrays.split(predict(forest, x, 2, "SUM"), 1, [1, 1])
    if mentioned == [0]:
        deciding = first = first + base[0]
    elif len(base) == 2:
        deciding = second = first + base[1]
        first = -second if 0 in mentioned else first
    else:
        first, deciding = _plus(first, base) if 0 in mentioned else first, second
    label = either_label(deciding > limit, labels if len(mentioned) == 1 else np.arange(2))
    return label, transformed(arrays.concat([first, second], 1), transform)


def _without_sets(splits: dict[str, Any], members: Array) -> None:
    """Turn each test of a set into a chain of tests for equality.

    ``splits`` has a list for each of a split's fields. Each set in ``members`` ends in a NaN.
    """
    ends = np.flatnonzero(np.isnan(members))
    sets = np.split(members, ends + 1)
    places = [place for place, mode in enumerate(splits["modes"]) if mode == _MEMBER]
    if len(sets) < len(places):
        raise RefusalError("it has fewer sets in membership_values than splits that need one")
    for place, values in zip(places, sets, strict=False):
        first, *others = values[~np.isnan(values)].tolist() or [np.nan]
        splits["modes"][place], splits["thresholds"][place] = MODES.index("EQ"), first
        for value in others:
            for field in splits.values():
                field.append(field[place])
            splits["thresholds"][-1] = value
            splits["if_false"][place] = len(splits["modes"]) - 1


@converts("TreeEnsemble", domain=ML)
def tree_ensemble(
    node: Node,
    x: Tensor,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: Tensor,
    nodes_modes: Tensor,
    nodes_splits: Tensor,
    aggregate_function: int = 1,
    n_targets: int = 1,
    post_transform: int = 0,
) -> Tensor:
    def children(side: str) -> Array:
        """Leaves are numbered from -1 downwards, until the number of splits is known."""
        ids = _ids(node, f"nodes_{side}nodeids")
        is_leaf = _ids(node, f"nodes_{side}leafs") != 0
        if ((ids < 0) | (~is_leaf & (ids >= len(ids)))).any():
            raise RefusalError("it refers to a node that it does not have")
        return np.where(is_leaf, -1 - ids, ids)

    given = {
        "features": _ids(node, "nodes_featureids"),
        "modes": nodes_modes.array,
        "thresholds": nodes_splits.array,
        "if_true": children("true"),
        "if_false": children("false"),
        "is_true_if_missing": _missing_flags(node, nodes_modes.shape[0]),
    }
    splits = {name: values.tolist() for name, values in given.items()}
    _without_sets(splits, _floats(node, "membership_values"))
    fields = {name: np.asarray(values) for name, values in splits.items()}
    for side in "if_true", "if_false":
        fields[side] = np.where(
            fields[side] < 0, len(fields[side]) - 1 - fields[side], fields[side]
        )
    forest = Forest(
        roots=_ids(node, "tree_roots"),
        leaf_count=len(leaf_targetids),
        leaves=np.arange(len(leaf_targetids)),
        targets=np.asarray(leaf_targetids),
        weights=leaf_weights.array,
        **fields,
    )
    aggregate = choose("aggregate_function", aggregate_function, dict(enumerate(_AGGREGATES)))
    transform = choose("post_transform", post_transform, dict(enumerate(TRANSFORMS)))
    return transformed(_aggregated(forest, _rows(x), n_targets, aggregate), transform)
