"""Compares an output with its reference: for the check, the tuner and the torch backend.

Floats are judged by their largest error, as a share of the largest value. An output may join values
of different scales, such as boxes and scores, so each of its ``parts`` is judged by itself. Whole
numbers are judged by the share that differs. NaN and infinity must be in the same places.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Masks use the largest floats for infinity. Those must not set the scale of an output.
_HUGE = 1e30
# Values belong to another part if they are this many times smaller than the largest.
_SMALLER = 16
# Fewer values than this may all be small by chance.
_MANY = 8
# Sigmoid and its like are exact to a rounding of 1, and not to a rounding of a tiny result.
_LEAST_SCALE = 1e-3
# An error may be this many times what rounding was seen to do to the reference.
_MARGIN = 4
# With an error above this share, rounding could hide a fault.
_UNSTABLE = 0.1


@dataclass(frozen=True)
class Part:
    """Elements of an output that are of one scale."""

    #: Their places in the flattened output.
    places: Array | slice
    #: Their largest magnitude, or more if they may be small by chance.
    scale: float


@dataclass(frozen=True)
class Comparison:
    """How an output differs from its reference, in its worst part."""

    #: Infinite if the shapes differ, or the places of NaN or infinity.
    error: float
    #: The error allowed: the tolerance, or more if the reference itself is that unsteady.
    limit: float
    #: Whether the error is the share of values that differ, and not a share of the largest value.
    is_count: bool = False
    #: What is wrong, as the rest of a sentence about the output. Empty if it is within the limit.
    mismatch: str = ""
    #: False if rounding alone changes the output so much that agreement shows nothing.
    is_decided: bool = True

    @property
    def severity(self) -> tuple[bool, bool, float]:
        return bool(self.mismatch), not self.is_decided, self.error


def compare(
    got: Array,
    wanted: Array,
    tolerance: float,
    *,
    flips: float = 0.0,
    least_scale: float = 0.01,
    variants: Sequence[Array] = (),
) -> Comparison:
    """Compare ``got`` with ``wanted``. It is right if the result's ``mismatch`` is empty.

    Floats may be off by ``tolerance`` of their part's scale, and the share ``flips`` of whole
    numbers may differ. A part may be small because large values cancelled, so its scale is at
    least the share ``least_scale`` of the whole's: 1 judges the output as a whole. ``variants`` are
    further results of the reference that differ by rounding alone. They widen the limits.

    >>> boxes_and_scores = np.array([[640.0, 0.9], [320.0, 0.1]])
    >>> compare(boxes_and_scores + [0.1, 0], boxes_and_scores, 1e-3).mismatch
    ''
    >>> bool(compare(boxes_and_scores + [0, 0.1], boxes_and_scores, 1e-3).mismatch)
    True
    """
    got, wanted = _computable(got), _computable(wanted)
    variants = [_computable(variant) for variant in variants]
    misfits = [_misfit(variant, wanted, tolerance) for variant in variants]
    if misfit := _misfit(got, wanted, tolerance):
        if any(misfits):
            return Comparison(math.inf, tolerance, is_decided=False)
        return Comparison(math.inf, tolerance, mismatch=misfit)
    variants = [variant for variant, misfit in zip(variants, misfits, strict=True) if not misfit]
    if wanted.dtype.kind != "f":
        differs = (got != wanted).ravel()
        result = _by_count(differs, [variant != wanted for variant in variants], flips)
        return _with_example(result, got, wanted, slice(None), differs)
    gaps, *noises = (_gaps(array, wanted) for array in (got, *variants))
    found = parts(wanted, least_scale)
    allowed_in_whole = tolerance * max(part.scale for part in found)
    results = []
    for part in found:
        own = gaps[part.places]
        result = _by_size(own, [noise[part.places] for noise in noises], part.scale, tolerance)
        # A small part that is all rounding error says nothing against the rest.
        if result.is_decided or own.max() > allowed_in_whole:
            results.append(_with_example(result, got, wanted, part.places, own))
    return max(results, key=lambda result: result.severity)


def parts(wanted: Array, least_scale: float = 0.0) -> list[Part]:
    """Split a float output into parts of different scales, which hold each element once."""
    sizes = np.abs(_computable(wanted))
    if not sizes.max(initial=0) < _HUGE:
        sizes = np.where(sizes < _HUGE, sizes, 0)
    largest = float(sizes.max(initial=0))
    floor = max(least_scale * largest, _LEAST_SCALE)
    if floor >= largest or _small_ones(sizes) is None:
        return [Part(slice(None), largest or 1.0)]
    places = np.arange(sizes.size, dtype=np.min_scalar_type(sizes.size))
    return list(_split(sizes, places.reshape(sizes.shape), floor))


def squared_errors(got: Array, wanted: Array, found: Sequence[Part]) -> list[tuple[float, float]]:
    """Return the sums of squares of the error and of ``wanted``: in all, then in each part."""
    got, wanted = _computable(got), _computable(wanted)
    if _misfit(got, wanted, _UNSTABLE):
        return [(math.inf, 1.0)]
    gaps, sizes = _gaps(got, wanted), np.abs(wanted.ravel())
    sizes[~(sizes < _HUGE)] = 0

    def squares(values: Array) -> float:
        return float(np.einsum("i,i", values, values, dtype=np.float64))

    sums = [(squares(gaps), squares(sizes))]
    for part in found if len(found) > 1 else ():
        # A part that may be small by chance counts as if its values reached its scale.
        own = sizes[part.places]
        growth = max(1.0, part.scale / float(own.max() or 1))
        sums.append((squares(gaps[part.places]), squares(own) * growth**2 or part.scale**2))
    return sums


def _split(sizes: Array, places: Array, floor: float) -> Iterator[Part]:
    largest = float(sizes.max())
    if largest <= floor or (found := _small_ones(sizes)) is None:
        yield Part(places.ravel(), max(largest, floor))
        return
    axis, is_small = found
    yield from _split(sizes.compress(~is_small, axis), places.compress(~is_small, axis), floor)
    small = sizes.compress(is_small, axis)
    if np.count_nonzero(small) < _MANY:
        floor = max(floor, largest / (2 * _SMALLER))
    yield from _split(small, places.compress(is_small, axis), floor)


def _small_ones(sizes: Array) -> tuple[int | None, Array] | None:
    """Find slices that are far smaller than the rest. Return their axis, and a mask along it.

    The axis is None for elements that lie anywhere, as those that a triangular mask spares.
    """
    bound = sizes.max() / _SMALLER
    for axis in (*range(sizes.ndim), None):
        others = tuple(other for other in range(sizes.ndim) if other != axis)
        peaks = sizes.ravel() if axis is None else sizes.max(others)
        # Either a clear gap sets them apart from the rest,
        for is_small in (peaks <= bound, peaks <= bound / _SMALLER):
            lowest_large = peaks.min(initial=np.inf, where=~is_small)
            if 0 < peaks.max(initial=0, where=is_small) <= lowest_large / _SMALLER:
                return axis, is_small
        # or many of them lie side by side.
        if axis is not None and (is_small := peaks <= bound).any():
            runs = np.cumsum(~is_small)
            lengths = np.bincount(runs, (sizes != 0).sum(others) * is_small)
            if (is_small := is_small & (lengths[runs] >= _MANY)).any():
                return axis, is_small
    return None


def _computable(array: Array) -> Array:
    """Return short floats as float32."""
    array = np.asarray(array)
    is_short = array.dtype.kind not in "biu" and array.dtype.itemsize < 4
    return array.astype(np.float32) if is_short else array


def _misfit(got: Array, wanted: Array, tolerance: float) -> str:
    """Describe a difference that has no size."""
    if got.shape != wanted.shape:
        return f"has the shape {list(got.shape)}, not {list(wanted.shape)}"
    if wanted.dtype.kind != "f" or all(np.abs(a).max(initial=0) < _HUGE for a in (got, wanted)):
        return ""
    is_ordinary = (np.abs(wanted) < _HUGE) & np.isfinite(got)
    with np.errstate(over="ignore"):
        differs = ~is_ordinary & ~np.isclose(got, wanted, tolerance, 0, equal_nan=True)
    if not differs.any():
        return ""
    example = _example(got, wanted, int(differs.argmax()))
    return f"differs in where it is infinite or not a number ({example})"


def _gaps(got: Array, wanted: Array) -> Array:
    """Return the flattened errors, with zeros where ``_misfit`` has compared the values."""
    with np.errstate(invalid="ignore", over="ignore"):
        gaps: Array = np.abs(got.ravel() - wanted.ravel())
    gaps[~(np.abs(wanted.ravel()) < _HUGE)] = 0
    return gaps


def _by_size(gaps: Array, noises: Sequence[Array], scale: float, tolerance: float) -> Comparison:
    error = float(gaps.max(initial=0)) / scale
    if error <= tolerance:
        return Comparison(error, tolerance)
    limit = max([tolerance, *(_MARGIN * float(noise.max()) / scale for noise in noises)])
    if error > limit:
        cause = f"is off by {error:.2g} of the largest value, where {limit:.2g} is allowed"
        return Comparison(error, limit, mismatch=cause)
    if error <= _UNSTABLE:
        return Comparison(error, limit)
    # Rounding makes values jump, as after an ArgMax. It may still move only a few of them.
    allowed = tolerance * scale
    return _by_count(gaps > allowed, [noise > allowed for noise in noises], tolerance)


def _by_count(differs: Array, noises: Sequence[Array], flips: float) -> Comparison:
    count = int(np.count_nonzero(differs))
    share = count / (differs.size or 1)
    if share <= flips:
        return Comparison(share, flips, is_count=True)
    limit = max([flips, *(_MARGIN * float(noise.mean()) for noise in noises)])
    if share <= limit:
        return Comparison(share, limit, is_count=True, is_decided=share <= _UNSTABLE)
    allowed = f", where {int(limit * differs.size)} may" if limit * differs.size >= 1 else ""
    return Comparison(share, limit, True, f"differs in {count} of {differs.size} values{allowed}")


def _with_example(
    result: Comparison, got: Array, wanted: Array, places: Array | slice, errors: Array
) -> Comparison:
    if not result.mismatch:
        return result
    worst = int(errors.argmax())
    place = worst if isinstance(places, slice) else int(places[worst])
    return replace(result, mismatch=f"{result.mismatch} ({_example(got, wanted, place)})")


def _example(got: Array, wanted: Array, place: int) -> str:
    at = [int(index) for index in np.unravel_index(place, wanted.shape)]
    return f"at {at} it has {got.flat[place]!s} in place of {wanted.flat[place]!s}"
