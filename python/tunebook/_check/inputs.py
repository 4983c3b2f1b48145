"""Inputs for a check: read from a file, or made up."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tunebook._check.traits import Traits
from tunebook._runtime.arguments import Array
from tunebook._runtime.dtypes import numpy_dtype
from tunebook._runtime.formulas import with_formulas
from tunebook._runtime.inputs import arranged, read_arrays
from tunebook._runtime.signature import Signature, TensorInfo

Inputs = dict[str, Array]


def from_file(path: str | None, signature: Signature) -> Inputs | None:
    if path is None:
        return None
    arrays = arranged(read_arrays(Path(path)), signature)
    return {entry.name: array for entry, array in zip(signature.inputs, arrays, strict=True)}


def sizes_of(inputs: Inputs, signature: Signature) -> dict[str, int]:
    """Return the size that these inputs give each varying dimension."""
    return {
        name: size
        for entry in signature.inputs
        for name, size in zip(entry.shape or (), inputs[entry.name].shape, strict=False)
        if isinstance(name, str)
    }


def _awkward(low: int, high: int) -> int:
    """Return a prime inside a range, since no tile divides one, or else its middle."""
    for size in range(max(low + 1 + (high - low) // 5, 3), high):
        if all(size % factor for factor in range(2, math.isqrt(size) + 1)):
            return size
    return (low + high) // 2


def sizes_to_check(bounds: Mapping[str, tuple[int, int]]) -> list[dict[str, int]]:
    """Return sizes for the varying dimensions: awkward ones, then the lowest, then the highest."""
    points: list[dict[str, int]] = []
    for pick in (_awkward, min, max):
        sizes = with_formulas({name: pick(*ends) for name, ends in bounds.items()})
        if sizes not in points:
            points.append(sizes)
    return points


def candidates(signature: Signature, sizes: Mapping[Any, int], traits: Traits) -> Iterator[Inputs]:
    """Yield inputs, from the most telling to those that the most models accept."""
    for caution in range(3):
        rng = np.random.default_rng(caution)
        yield {
            entry.name: _made_up(rng, entry, sizes, traits, caution) for entry in signature.inputs
        }


def _made_up(
    rng: np.random.Generator,
    entry: TensorInfo,
    sizes: Mapping[Any, int],
    traits: Traits,
    caution: int,
) -> Array:
    shape: list[Any] = [sizes.get(size, size) for size in entry.shape or ()]
    dtype = numpy_dtype(entry.dtype or "float32")
    values: Any
    if entry.name in traits.index_limits:
        values = rng.integers(0, min(traits.index_limits[entry.name], 2**15), shape)
    elif "mask" in entry.name.lower() and shape:
        values = np.ones(shape)
        if traits.allows_padding and not caution:
            values[..., shape[-1] - shape[-1] // 4 :] = 0
    elif dtype.kind == "b":
        values = rng.random(shape) < (0.5 if not caution and shape else 2 - caution)
    elif dtype.kind not in "iu":
        values = rng.uniform(0.1, 0.9, shape) if caution else rng.standard_normal(shape, np.float32)
    elif caution:
        values = np.full(shape, 2 - caution)
    elif dtype.itemsize == 1:
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    else:
        values = rng.integers(1, 8, shape)
    return np.asarray(values).astype(dtype)
