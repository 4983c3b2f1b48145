"""Reads the real inputs that a user gives: arrays for one call, or for several."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunebook._check.inputs import Inputs
from tunebook._errors import TunebookError
from tunebook._runtime.dtypes import from_dlpack
from tunebook._runtime.inputs import arranged, read_arrays, write_arrays
from tunebook._runtime.signature import Signature

#: An ``.npz`` file or a folder of them; arrays by the names of the inputs, or a list of such.
GivenInputs = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
#: The inputs of each call, by what an error message should call it.
Samples = dict[str, Inputs]

#: Further samples would add more time and memory than certainty.
MOST_SAMPLES = 64


def read_samples(given: GivenInputs) -> Samples:
    """Return nothing for None. Of more than ``MOST_SAMPLES``, take some from end to end."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {"": _arrays(given, "inputs")}
    if not isinstance(given, str | os.PathLike):
        if not (calls := list(given)):
            raise TunebookError("inputs is empty; give a dict of arrays for each call")
        return {f"inputs[{n}]": _arrays(calls[n], f"inputs[{n}]") for n in _spread(len(calls))}
    if not (path := Path(given)).is_dir():
        return {"": read_arrays(path)}
    if not (files := sorted(path.glob("[!.]*.npz"))):
        raise TunebookError(
            f"the folder {path} holds no .npz files. "
            "Write one for each call, with numpy.savez(path, NAME=array)."
        )
    return {str(files[n]): read_arrays(files[n]) for n in _spread(len(files))}


def _spread(count: int) -> list[int]:
    taken = min(count, MOST_SAMPLES)
    return [number * count // taken for number in range(taken)]


def _arrays(call: Any, label: str) -> Inputs:
    if not isinstance(call, Mapping):
        raise TunebookError(
            f"{label} must be a dict of arrays by the inputs' names, not {type(call).__name__}"
        )
    return {name: _array(value) for name, value in call.items()}


def _array(value: Any) -> Any:
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    return from_dlpack(value) if is_foreign else np.asarray(value)


def fitted(samples: Samples, signature: Signature) -> Samples:
    """Return the samples in the model's order and types. Raise if one does not fit the model."""
    names, calls = [entry.name for entry in signature.inputs], Samples()
    for label, given in samples.items():
        try:
            calls[label] = dict(zip(names, arranged(given, signature), strict=True))
        except TunebookError as error:
            raise TunebookError(f"{label}: {error}" if label else str(error)) from None
    return calls


def write_samples(samples: Samples, folder: Path) -> None:
    folder.mkdir()
    for number, arrays in enumerate(samples.values()):
        write_arrays(folder / f"{number:03}.npz", arrays)
