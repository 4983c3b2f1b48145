"""A small Gaussian process, which learns how much each aspect of a point matters."""

import copy
import math
from collections.abc import Callable

import numpy as np

from tunebook.search._pool import Array

# Priors, as the mean and spread of a logarithm: an ordered aspect's weight, a category's, noise.
_ORDERED, _CATEGORY, _NOISE = (0.0, 1.5), (-2.5, 1.5), (-4.5, 1.5)
_STEPS, _RATE = 12, 0.25
_LEAST_NOISE = 1e-4


class GaussianProcess:
    """Predicts the speed of a point, and how unsure that prediction is, from those measured."""

    def __init__(self, aspects: Array, is_category: list[bool]) -> None:
        self._aspects = aspects
        priors = [*(_CATEGORY if flag else _ORDERED for flag in is_category), _NOISE]
        self._prior, self._spread = np.array(priors).T
        self._logs = self._prior.copy()

    def _distances(self, a: Array, b: Array) -> Array:
        scale = np.exp(self._logs[self._aspects] / 2).astype(a.dtype)
        a, b = a * scale, b * scale
        squares = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
        distances: Array = np.sqrt(3 * np.maximum(squares, 0))
        return distances

    def _noisy(self, distances: Array) -> Array:
        noise = math.exp(self._logs[-1]) + _LEAST_NOISE
        return _matern(distances) + noise * np.eye(len(distances))

    def loss(self, x: Array, y: Array) -> float:
        """Return the negative log posterior of the weights, with the best scale for ``y``."""
        covariance = self._noisy(self._distances(x, x))
        fit = len(y) * math.log(y @ np.linalg.solve(covariance, y))
        prior = (((self._logs - self._prior) / self._spread) ** 2).sum()
        return float(fit + np.linalg.slogdet(covariance)[1] + prior) / 2

    def gradient(self, x: Array, y: Array) -> Array:
        distances = self._distances(x, x)
        inverse = np.linalg.inv(self._noisy(distances))
        alpha = inverse @ y
        slope = (inverse - np.outer(alpha, alpha) * len(y) / (y @ alpha)) / 2
        by_square = slope * -1.5 * np.exp(-distances)
        columns = 2 * (by_square.sum(1) @ (x * x) - (x * (by_square @ x)).sum(0))
        totals = np.append(np.bincount(self._aspects, columns), np.trace(slope))
        result: Array = totals * np.exp(self._logs) + (self._logs - self._prior) / self._spread**2
        return result

    def fit(self, x: Array, y: Array) -> None:
        """Take a few steps from the weights that fitted the earlier results."""
        x, momentum, power = x.astype(float), np.zeros_like(self._logs), np.zeros_like(self._logs)
        for step in range(1, _STEPS + 1):
            gradient = self.gradient(x, y)
            momentum, power = 0.7 * momentum + 0.3 * gradient, 0.9 * power + 0.1 * gradient**2
            size = np.sqrt(power / (1 - 0.9**step)) + 0.1
            self._logs -= _RATE * momentum / (1 - 0.7**step) / size

    def mean_of(self, x: Array, y: Array) -> Callable[[Array], Array]:
        """Return the predictor that these results give, which later fitting leaves as it is."""
        frozen, wide = copy.deepcopy(self), x.astype(float)
        weights = np.linalg.solve(self._noisy(self._distances(wide, wide)), y)
        return lambda rows: _matern(frozen._distances(rows, x)) @ weights

    def expected_gain(self, x: Array, y: Array, candidates: Array, goal: Array | float) -> Array:
        """Score candidates by how far they may beat the goal.

        Rows of ``x`` beyond ``y`` are being measured: they leave less to learn near them.
        """
        wide = x.astype(float)
        unmixing = np.linalg.inv(np.linalg.cholesky(self._noisy(self._distances(wide, wide))))
        white = unmixing[: len(y), : len(y)] @ y
        cross = _matern(self._distances(candidates, x)) @ unmixing.T.astype("float32")
        mean = cross[:, : len(y)] @ white
        spread = np.sqrt(np.maximum(1 - (cross * cross).sum(1), 1e-6) * (white @ white) / len(y))
        # A logistic curve stands in for the normal one, and has a closed form for the gain.
        gain: Array = spread * np.logaddexp(0, 1.7 * (mean - goal) / spread)
        return gain


def _matern(distances: Array) -> Array:
    covariance: Array = (1 + distances) * np.exp(-distances)
    return covariance
