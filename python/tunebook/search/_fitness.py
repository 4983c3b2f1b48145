"""Turns costs into the scores that tuners learn from."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from tunebook.search._pool import Array


def fitness(results: Sequence[Sequence[float]]) -> Array:
    """Return each result's speed as a share of the best one's, and 0 for a failure.

    Costs that are not all positive are no times, and are first shifted until they are.
    """
    costs = np.array([fmean(samples) if samples else math.inf for samples in results])
    good = costs[costs < math.inf]
    if not len(good):
        return np.zeros(len(costs))
    if (lowest := good.min()) <= 0:
        scale = np.abs(good).max() or 1
        excess = costs / scale - lowest / scale
        costs = excess + (np.median(excess[costs < math.inf]) or 1)
    speeds: Array = costs.min() / costs
    return speeds
