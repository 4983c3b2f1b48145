"""A ranker and a validity model, trained once on measured points of many workloads.

After the cost models of Lorien (Yu et al., SoCC 2021).
"""

import json
import math
import numbers
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook.search._boosted import import_xgboost
from tunebook.search._fitness import fitness
from tunebook.search._pool import Array
from tunebook.search._significance import rank_correlation
from tunebook.search._trees import DEPTH, MISSING, Trees
from tunebook.search._tuner import samples_of

Features = Mapping[str, Any]
#: One workload's measured points: the features of each, and its cost.
Workload = Sequence[tuple[Features, Any]]

_FORMAT, _VERSION = "tunebook rank model", 1
_COMMON = {"max_depth": DEPTH, "colsample_bynode": 0.5, "nthread": 1}
_RANKER = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 8,
    "eta": 0.1,
    "min_child_weight": 0,
}
_VALIDITY = {"objective": "binary:logistic", "base_score": 0.5, "eta": 0.3}
_RANKER_ROUNDS, _VALIDITY_ROUNDS, _FOLDS = 120, 20, 4


@dataclass(frozen=True)
class Quality:
    """Means over workloads, each ranked by a model that was trained without it."""

    workloads: int
    #: Spearman's, between predicted and measured order.
    correlation: float | None
    #: The best speed among the first 1 and 8 in rank order, as a share of the best of all.
    top_1: float
    top_8: float
    #: The share of points whose failure or success was foreseen; None if none failed.
    validity_accuracy: float | None


@dataclass(frozen=True, eq=False)
class RankModel:
    """What the ``round`` tuner ranks by. Make one with ``fit`` or ``load``."""

    _columns: list[str]
    #: Features that had one value throughout, and so tell nothing but that they were seen.
    _constant: list[str]
    _ranker: Trees
    _validity: Trees | None
    #: None if there were too few workloads to hold any out.
    quality: Quality | None = None

    @classmethod
    def fit(cls, workloads: Iterable[Workload], *, seed: int = 0) -> "RankModel":
        """Train on workloads, each a list of ``(features, cost)``. This needs XGBoost.

        Features are a point's knobs together with whatever describes the workload. Costs are only
        compared within one workload.
        """
        tables = [
            ([_flattened(features) for features, _ in points], [samples_of(c) for _, c in points])
            for points in workloads
        ]
        usable = [(rows, fitness(costs)) for rows, costs in tables if len(rows) > 1 and any(costs)]
        if not any(np.ptp(speeds) for _, speeds in usable):
            raise TunebookError("training needs a workload with two results that differ")
        random.Random(seed).shuffle(usable)
        judged = []
        for fold in range(min(_FOLDS, len(usable)) if len(usable) > 1 else 0):
            model = cls._trained([w for at, w in enumerate(usable) if at % _FOLDS != fold], seed)
            judged += [(*model._predict(rows), speeds) for rows, speeds in usable[fold::_FOLDS]]
        return replace(cls._trained(usable, seed), quality=_quality(judged) if judged else None)

    @classmethod
    def _trained(cls, tables: list[tuple[list[dict[str, float]], Array]], seed: int) -> "RankModel":
        xgboost = import_xgboost()
        rows = [row for own, _ in tables for row in own]
        speeds = np.concatenate([speeds for _, speeds in tables])
        names = sorted({name for row in rows for name in row}) or [""]
        matrix = _matrix(rows, names)
        varies = matrix.min(0) < matrix.max(0)
        varies[0] |= not varies.any()

        def trees(settings: dict[str, Any], rounds: int, labels: Array, **groups: Any) -> Trees:
            data = xgboost.DMatrix(matrix[:, varies], labels, nthread=1, **groups)
            booster = xgboost.train(_COMMON | settings | {"seed": seed}, data, rounds)
            return Trees.from_booster(booster)

        return cls(
            [name for name, kept in zip(names, varies, strict=True) if kept],
            [name for name, kept in zip(names, varies, strict=True) if not kept],
            trees(_RANKER, _RANKER_ROUNDS, speeds, group=[len(own) for own, _ in tables]),
            None if speeds.all() else trees(_VALIDITY, _VALIDITY_ROUNDS, speeds > 0),
        )

    def covers(self, features: Features) -> bool:
        """Tell whether training saw each of these features. A category's value is a feature."""
        return _flattened(features).keys() <= {*self._columns, *self._constant}

    def scores(self, points: Sequence[Features]) -> list[float | None]:
        """Return a score for each point, higher for faster, or None where a failure is foreseen."""
        scores, are_valid = self._predict([_flattened(features) for features in points])
        return [s if valid else None for s, valid in zip(scores.tolist(), are_valid, strict=True)]

    def _predict(self, rows: list[dict[str, float]]) -> tuple[Array, Array]:
        matrix = _matrix(rows, self._columns)
        are_valid = self._validity(matrix) >= 0 if self._validity else np.ones(len(rows), bool)
        return self._ranker(matrix), are_valid

    def to_json(self) -> str:
        """Return the text of a model file."""
        fields = {
            "format": _FORMAT,
            "version": _VERSION,
            "quality": self.quality and vars(self.quality),
            "columns": self._columns,
            "constant": self._constant,
            "ranker": self._ranker.as_json(),
            "validity": self._validity and self._validity.as_json(),
        }
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "RankModel":
        content = Path(path).read_bytes()
        try:
            fields = json.loads(_core.plain_text(content)[0])
            is_ours, version = fields["format"] == _FORMAT, fields["version"]
        except (ValueError, TypeError, KeyError, RecursionError, TunebookError):
            is_ours = False
        if not is_ours:
            raise TunebookError(f"{path} is not a whole rank model; `tunebook train` writes one")
        if version != _VERSION:
            raise TunebookError(f"{path} is a rank model of version {version!r}; upgrade tunebook")
        try:
            columns, constant = (list(map(str, fields[name])) for name in ("columns", "constant"))
            ranker = Trees.from_json(fields["ranker"], len(columns))
            validity = fields["validity"] and Trees.from_json(fields["validity"], len(columns))
            quality = fields["quality"] and Quality(**fields["quality"])
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise TunebookError(
                f"the rank model {path} is damaged: {error}. `tunebook train` writes a new one."
            ) from error
        return cls(columns, constant, ranker, validity or None, quality or None)


def _flattened(features: Features) -> dict[str, float]:
    """Give each factor of a tiling a column, and each value of a category."""
    flat: dict[str, float] = {}
    for name, value in features.items():
        if type(value) in (int, float) or isinstance(value, numbers.Real):
            if math.isfinite(value):
                flat[name] = max(MISSING / 2, min(float(value), -MISSING))
        elif isinstance(value, list | tuple):
            flat |= _flattened({f"{name}[{place}]": item for place, item in enumerate(value)})
        else:
            flat[f"{name}={value}"] = 1.0
    return flat


def _matrix(rows: list[dict[str, float]], names: list[str]) -> Array:
    values = [[row.get(name, MISSING) for name in names] for row in rows]
    return np.array(values, "float32").reshape(len(rows), len(names))


def _quality(judged: list[tuple[Array, Array, Array]]) -> Quality:
    correlations, firsts, eights, hits = [], [], [], []
    for scores, are_valid, speeds in judged:
        ranked = speeds[np.lexsort((-scores, ~are_valid))]
        firsts.append(ranked[0])
        eights.append(ranked[:8].max())
        correlations.append(rank_correlation(scores[speeds > 0], speeds[speeds > 0]))
        hits.append(np.mean(are_valid == (speeds > 0)))
    known = [value for value in correlations if value is not None]
    has_failures = not all(speeds.all() for _, _, speeds in judged)
    return Quality(
        len(judged),
        fmean(known) if known else None,
        fmean(firsts),
        fmean(eights),
        fmean(hits) if has_failures else None,
    )
