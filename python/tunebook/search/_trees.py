"""Boosted trees as plain arrays, so that scoring needs no XGBoost and a file needs no pickle."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunebook.search._pool import Array

#: Stands for a feature that a row lacks. It is below any real value.
MISSING = -1e30
DEPTH = 6
_SPLITS = 2**DEPTH - 1


@dataclass(frozen=True)
class Trees:
    """Complete binary trees in heap order. A feature below the threshold goes left."""

    features: Array
    thresholds: Array
    leaves: Array

    @classmethod
    def from_booster(cls, booster: Any) -> "Trees":
        trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"][
            "trees"
        ]
        features, thresholds, leaves = [], [], []
        for tree in trees:
            left, right, values = (
                tree[name] for name in ("left_children", "right_children", "split_conditions")
            )
            nodes = [0]
            for place in range(_SPLITS):
                node = nodes[place]
                # An early leaf is repeated down to the full depth.
                nodes += [node, node] if left[node] < 0 else [left[node], right[node]]
            features.append([tree["split_indices"][node] for node in nodes[:_SPLITS]])
            thresholds.append([values[node] for node in nodes[:_SPLITS]])
            leaves.append([values[node] for node in nodes[_SPLITS:]])
        return cls(np.array(features), np.array(thresholds, "float32"), np.array(leaves, "float32"))

    @classmethod
    def from_json(cls, fields: Any, width: int) -> "Trees":
        features = np.array(fields["features"], int).reshape(-1, _SPLITS)
        thresholds = np.array(fields["thresholds"], "float32").reshape(features.shape)
        leaves = np.array(fields["leaves"], "float32").reshape(len(features), _SPLITS + 1)
        if not (((features >= 0) & (features < width)).all() and np.isfinite(leaves).all()):
            raise ValueError("a tree has a feature or a score that cannot be")
        return cls(features, thresholds, leaves)

    def as_json(self) -> dict[str, Any]:
        # Nine digits give back the very same float32.
        return {
            "features": self.features.tolist(),
            "thresholds": [[float(f"{x:.9g}") for x in row] for row in self.thresholds.tolist()],
            "leaves": [[float(f"{x:.9g}") for x in row] for row in self.leaves.tolist()],
        }

    def __call__(self, rows: Array) -> Array:
        total, flat = np.zeros(len(rows)), rows.ravel()
        starts = np.arange(len(rows)) * rows.shape[1]
        for features, thresholds, leaves in zip(
            self.features, self.thresholds, self.leaves, strict=True
        ):
            nodes = np.zeros(len(rows), int)
            for _ in range(DEPTH):
                nodes = 2 * nodes + 1 + (flat[starts + features[nodes]] >= thresholds[nodes])
            total += leaves[nodes - _SPLITS]
        return total
