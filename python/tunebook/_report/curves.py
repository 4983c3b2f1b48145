"""Turns trials into curves of the best time so far."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
#: Each x, and the best time from there on. The last point only marks the end.
Curve = list[tuple[float, float]]


def _best_so_far(kernel: Array, cost: Array) -> Array:
    """Return each row's lowest cost yet, where rows are sorted by kernel and then by trial."""
    levels, ranks = np.unique(cost, return_inverse=True)
    # Each kernel's ranks lie wholly below those of the one before, so one running minimum serves.
    offsets = kernel * len(levels)
    lowest: Array = levels[np.minimum.accumulate(ranks - offsets) + offsets]
    return lowest


def total_so_far(kernel: Array, cost: Array, weights: Array) -> Array:
    """Return the weighted sum after each trial. A kernel yet to succeed counts its first time."""
    order = np.argsort(kernel, kind="stable")
    order = order[np.isfinite(cost[order])]
    if not len(order):
        return np.empty(0)
    owners = kernel[order]
    best = _best_so_far(owners, cost[order]) * weights[owners]
    is_last = np.append(owners[1:] != owners[:-1], True)
    gains = np.zeros(len(cost))
    gains[order[1:]] = np.where(is_last[:-1], 0, best[:-1] - best[1:])
    # Summed from the end, so that a huge first time cannot round the final ones away.
    totals: Array = best[is_last].sum() + np.append(np.cumsum(gains[:0:-1])[::-1], 0)
    return totals


def thinned(x: Array, y: Array, steps: int) -> Curve:
    x, y = x[: len(y)][np.isfinite(y)], y[np.isfinite(y)]
    if len(y) < 2 or x[-1] <= x[0]:
        return []
    drops = np.flatnonzero(np.diff(y, prepend=np.inf))
    bins = (x[drops] * steps / x[-1]).astype(int)
    kept = [0, *drops[np.diff(bins, append=-1) != 0], len(y) - 1]
    return [(float(x[at]), float(y[at])) for at in dict.fromkeys(kept)]
