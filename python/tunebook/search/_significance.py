"""Compares timings: whether one set is really lower, and whether two orders agree."""

import bisect
import math
from collections.abc import Iterable, Sequence
from statistics import correlation, fmean, median

# A clear win has a ratio of times of at most 0.99, and a p-value in the sign test of at most 0.1.
_CLEAR, _LUCK = 0.99, 0.1


def p_value(a: Sequence[float], b: Sequence[float]) -> float:
    """Return the two-sided p-value of Student's t-test. Each side needs two samples."""
    mean_a, mean_b, freedom = fmean(a), fmean(b), len(a) + len(b) - 2
    squares = sum((x - mean_a) ** 2 for x in a) + sum((x - mean_b) ** 2 for x in b)
    error = math.sqrt(squares / freedom * (1 / len(a) + 1 / len(b)))
    if error == 0:
        return float(mean_a == mean_b)
    # For whole degrees of freedom the distribution is a finite series in this angle.
    angle = math.atan(abs(mean_a - mean_b) / error / math.sqrt(freedom))
    is_odd = freedom % 2
    series, term = 0.0, math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, freedom, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = math.sin(angle) * series
    return max(0.0, 1 - ((angle + inside) * 2 / math.pi if is_odd else inside))


def is_faster(challenger: Sequence[float], incumbent: Sequence[float], pvalue: float) -> bool:
    """With a single sample on either side there is no spread to test, and the means decide."""
    if fmean(challenger) >= fmean(incumbent):
        return False
    return min(len(challenger), len(incumbent)) < 2 or p_value(challenger, incumbent) <= pvalue


def paired_ratio(a: Sequence[float], b: Sequence[float]) -> float:
    """Compare samples that were taken in turns, each with its neighbour, so that drift cancels."""
    return median(x / y for x, y in zip(a, b, strict=False))


def clearly_beats(challenger: Sequence[float], incumbent: Sequence[float]) -> bool:
    """Apply the sign test, which outliers hardly affect, to samples that were taken in turns."""
    wins = [x < y for x, y in zip(challenger, incumbent, strict=False)]
    as_good = sum(math.comb(len(wins), count) for count in range(sum(wins), len(wins) + 1))
    return as_good / 2 ** len(wins) <= _LUCK and paired_ratio(challenger, incumbent) <= _CLEAR


def rank_correlation(a: Iterable[float], b: Iterable[float]) -> float | None:
    """Return Spearman's coefficient, or None if a side has no two values that differ."""
    sides = [_ranks(list(side)) for side in (a, b)]
    return correlation(*sides) if all(len(set(side)) > 1 for side in sides) else None


def _ranks(values: list[float]) -> list[float]:
    """Equal values share the mean of their places."""
    ordered = sorted(values)
    return [bisect.bisect_left(ordered, x) + bisect.bisect_right(ordered, x) for x in values]
