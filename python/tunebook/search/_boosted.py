"""Boosted trees with a rank loss, trained again as results come."""

from typing import Any

import numpy as np

from tunebook._errors import require_extra
from tunebook.search._fitness import fitness
from tunebook.search._pool import Encoder, Pool
from tunebook.search._space import Indices, Knobs
from tunebook.search._tuner import Tuner, require

_TREES = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 4,
    "max_depth": 4,
    "eta": 0.3,
    "min_child_weight": 0,
    "colsample_bynode": 0.5,
    # More threads gain nothing on so few rows, and would spin while kernels are timed.
    "nthread": 1,
}
_ROUNDS, _LEADERS = 24, 4


def import_xgboost() -> Any:
    return require_extra("xgboost", "this")


class Boosted(Tuner):
    """Takes the point that boosted trees rank highest, and trains them again as results come."""

    def __init__(
        self, knobs: Knobs, *, epsilon: float = 0.05, retrain_every: int = 3, **common: Any
    ) -> None:
        require(0, 1, epsilon=epsilon)
        require(1, retrain_every=retrain_every)
        super().__init__(knobs, **common)
        self._xgboost, self._epsilon, self._every = import_xgboost(), epsilon, retrain_every
        self._encoder = Encoder(self._space)
        self._pool = Pool(self._space, self._walk, self._permits, self._rng.getrandbits(32))
        self._model: Any = None
        self._fitted = 0
        self._opening = max(4, min(16, self._horizon // 8))

    def _propose(self) -> Indices | None:
        told, speeds = list(self._results), fitness(list(self._results.values()))
        if len(told) < self._opening or not np.ptp(speeds) or self._rng.random() < self._epsilon:
            return self._at_random()
        if self._model is None or len(told) >= self._fitted + max(self._every, len(told) // 20):
            rows = self._xgboost.DMatrix(
                self._encoder.encode(told), speeds, group=[len(told)], nthread=1
            )
            settings = _TREES | {"seed": self._rng.getrandbits(31)}
            self._model, self._fitted = self._xgboost.train(settings, rows, _ROUNDS), len(told)
        self._pool.grow([told[row] for row in np.argsort(-speeds, kind="stable")[:_LEADERS]])
        found = None
        if len(self._pool.points):
            scores = self._model.inplace_predict(self._encoder.encode(self._pool.points))
            found = self._pool.take_best(scores)
        return self._at_random() if found is None else found
