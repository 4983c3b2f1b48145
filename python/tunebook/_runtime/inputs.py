"""Inputs for timing a model, made up or read from an ``.npz`` file, and files of its outputs."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunebook import _scratch
from tunebook._errors import TunebookError
from tunebook._runtime.arguments import Array, Parameters
from tunebook._runtime.dtypes import numpy_dtype
from tunebook._runtime.signature import Signature, TensorInfo
from tunebook._runtime.sizes import timing_sizes


def choose_inputs(
    library: object, signature: Signature | None, given: dict[str, Array] | None
) -> list[Array]:
    """Return a file's arrays in the model's order and data types, or else random ones."""
    if signature is None:
        if given is None:
            raise TunebookError(f"tunebook did not compile {library}, so give --inputs, in order")
        return list(given.values())
    return random_inputs(signature) if given is None else arranged(given, signature)


def random_inputs(signature: Signature, seed: int = 0) -> list[Array]:
    rng, arrays = np.random.default_rng(seed), []
    sizes: dict[Any, int] = timing_sizes(signature)
    for entry in signature.inputs:
        shape: list[Any] = [sizes.get(size, size) for size in entry.shape or ()]
        if entry.shape is None or entry.dtype is None or not all(type(n) is int for n in shape):
            raise TunebookError(f"input {entry.name!r} has no fixed shape, so give --inputs")
        arrays.append(random_array(rng, shape, entry.dtype, signature.index_limit))
    return arrays


def random_array(
    rng: np.random.Generator,
    shape: Sequence[int],
    dtype: str,
    limit: int | None = None,
    low: float = -1.0,
) -> Array:
    """Draw floats from ``low`` to 1, and integers below ``limit``, or else small and not zero."""
    if dtype == "bool":
        values: Any = rng.random(shape) < 0.5
    elif "int" not in dtype:
        values = rng.random(shape, np.float32) * (1 - low) + low
    elif limit is None:
        values = rng.integers(1, 8, shape)
    else:
        values = rng.integers(0, min(limit, np.iinfo(dtype).max), shape)
    return np.asarray(values).astype(numpy_dtype(dtype))


def arranged(given: dict[str, Array], signature: Signature) -> list[Array]:
    names = [entry.name for entry in signature.inputs]
    if list(given) == [f"arr_{number}" for number in range(len(names))]:
        given = dict(zip(names, given.values(), strict=True))  # saved without names
    if given.keys() != set(names):
        raise TunebookError(
            f"the model takes {', '.join(names)}; the file has {', '.join(given)}. "
            "Save each array under its input's name."
        )
    arrays = [_converted(given[entry.name], entry) for entry in signature.inputs]
    return Parameters(signature).bind(arrays, {})


def _converted(array: Array, entry: TensorInfo) -> Array:
    dtype = array.dtype if entry.dtype is None else numpy_dtype(entry.dtype)
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TunebookError(f"input {entry.name!r} must be {dtype}, not {array.dtype}")
    converted = array.astype(dtype, order="C")
    if dtype.kind in "iu" and not np.array_equal(converted, array):
        raise TunebookError(f"input {entry.name!r} has values that do not fit {dtype}")
    return converted


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            return dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise TunebookError(
            f"{path} is not an .npz file of plain arrays. "
            "Write one with numpy.savez(path, NAME=array)."
        ) from error


def save_outputs(path: Path, arrays: dict[str, Array]) -> None:
    """Write a user's file. An earlier one stays until the new one is whole."""
    if path.exists() and not path.is_file():  # a pipe or a device holds nothing to lose
        write_arrays(path, arrays)
        return
    with _scratch.naming(path), _scratch.replacing(path.resolve()) as draft:
        write_arrays(draft, arrays)


def write_arrays(path: Path, arrays: dict[str, Array]) -> None:
    # np.savez would add a suffix to the path, and cannot take an array named "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            if array.dtype.name.startswith(("bfloat", "float8")):
                array = array.astype("float32")  # NumPy's files have no name for these types
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
