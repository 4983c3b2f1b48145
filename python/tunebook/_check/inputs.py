"""Inputs for a check: read from a file, or made up."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tunebook._check.traits import Traits
from tunebook._runtime.arguments import Array
from tunebook._runtime.dtypes import numpy_dtype
from tunebook._runtime.signature import Signature, TensorInfo

Inputs = dict[str, Array]
#: Runs a model, and raises ``TunebookError`` if it cannot.
Engine = Callable[[Inputs], list[Array]]

#: The magnitudes of further inputs, for an output that shows nothing on the usual ones.
_SCALES = 10.0, 255.0, 1e4, 1e-3
#: The whole numbers of inputs that are ever more cautious.
_CAUTIOUS = {1: (1, 2), 2: (1,), 3: (0,)}


def sizes_of(inputs: Inputs, signature: Signature) -> dict[str, int]:
    """Return the size that these inputs give each varying dimension."""
    return {
        name: size
        for entry in signature.inputs
        for name, size in zip(entry.shape or (), inputs[entry.name].shape, strict=False)
        if isinstance(name, str)
    }


def nudged(array: Array, rng: np.random.Generator, share: float) -> Array:
    """Return floats moved by up to this share, as by a few roundings."""
    if array.dtype.kind in "biu":
        return array
    with np.errstate(over="ignore"):
        return np.asarray(array * rng.uniform(1 - share, 1 + share, array.shape), array.dtype)


def usual_inputs(
    signature: Signature, sizes: Mapping[Any, int], traits: Traits, seed: int = 0
) -> Iterator[Inputs]:
    """Yield inputs, from the most telling to those that the most models accept."""
    for caution in range(4):
        rng = np.random.default_rng(4 * seed + caution)
        yield {e.name: _made_up(rng, e, sizes, traits, caution) for e in signature.inputs}


def extreme_inputs(
    signature: Signature, sizes: Mapping[Any, int], traits: Traits
) -> Iterator[Inputs]:
    """Yield inputs of other magnitudes, which pass thresholds that the usual ones do not."""
    rng = np.random.default_rng(3)
    for scale in _SCALES:
        yield {e.name: _made_up(rng, e, sizes, traits, scale=scale) for e in signature.inputs}


def _made_up(
    rng: np.random.Generator,
    entry: TensorInfo,
    sizes: Mapping[Any, int],
    traits: Traits,
    caution: int = 0,
    scale: float = 1.0,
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
        values = rng.random(shape) < (0.5 if not caution and shape else caution < 3)
    elif dtype.kind not in "iu":
        values = rng.uniform(0.1, 0.9, shape) if caution else rng.standard_normal(shape, np.float32)
        values = values * scale
    elif caution:
        values = rng.choice(_CAUTIOUS[caution], shape)
    elif dtype.itemsize == 1:
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
    else:
        end = 2**31 if traits.may_wrap else 8 * max(scale, 1) if traits.allows_large_numbers else 8
        values = rng.integers(1, min(int(end), np.iinfo(dtype).max), shape)
    return np.asarray(values).astype(dtype)
