"""Checks a call's arguments against what the model takes, since a kernel would crash on them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from tunebook._errors import TunebookError
from tunebook._runtime.dtypes import from_dlpack, numpy_dtype
from tunebook._runtime.formulas import is_formula, terms_of, value_of
from tunebook._runtime.signature import Signature, TensorInfo, shape_text
from tunebook._runtime.sizes import is_open

Array = npt.NDArray[Any]


class Parameters:
    """The inputs of a model, ready for checking many calls."""

    def __init__(self, signature: Signature, *, is_strict: bool = False) -> None:
        """Unless ``is_strict``, an input that a call's branch may not read can have any shape."""
        self._inputs, self._bounds = signature.inputs, signature.bounds
        self._unchecked = set() if is_strict else set(signature.branch_inputs)
        checked = (entry for entry in self._inputs if entry.name not in self._unchecked)
        named = {size for entry in checked for size in entry.shape or ()}
        self._formulas = [
            name
            for name in filter(is_formula, self._bounds)
            if named.issuperset([name, *terms_of(name)]) and not is_open(self._bounds[name])
        ]
        self._names = [entry.name for entry in self._inputs]
        self._dtypes = [entry.dtype and numpy_dtype(entry.dtype) for entry in self._inputs]

    def bind(self, ordered: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
        """Return the arguments in the model's order, as contiguous arrays that fit it."""
        if len(ordered) == 1 and type(ordered[0]) is not np.ndarray and _is_mapping(ordered[0]):
            if twice := named.keys() & ordered[0].keys():
                raise self._mistake(f"input {min(twice)!r} was given twice")
            named = {**ordered[0], **named}
            ordered = []
        if named or len(ordered) != len(self._names):
            ordered = self._in_order(ordered, named)
        arrays: list[Array] = []
        sizes: dict[str, tuple[int, str]] = {}
        for array, entry, dtype in zip(ordered, self._inputs, self._dtypes, strict=True):
            if type(array) is not np.ndarray or not array.flags.c_contiguous:
                array = contiguous(array, entry.name)
            if dtype is not None and array.dtype != dtype:
                raise TunebookError(f"input {entry.name!r} must be {dtype}, not {array.dtype}")
            if array.shape != entry.shape and entry.name not in self._unchecked:
                self._check_sizes(array.shape, entry, sizes)
            arrays.append(array)
        for name in self._formulas:
            (size, place), wanted = sizes[name], value_of(name, lambda term: sizes[term][0])
            if size != wanted:
                cause = f"the other inputs make it {wanted}"
                raise TunebookError(f"dimension {name!r} is {size} in input {place!r}, but {cause}")
        return arrays

    def _in_order(self, ordered: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        rest = self._names[len(ordered) :]
        if len(ordered) + len(named) == len(self._names):
            try:
                return [*ordered, *map(named.__getitem__, rest)]
            except KeyError:
                pass  # explained below
        if len(ordered) > len(self._names):
            raise self._mistake(f"{len(ordered)} inputs were given")
        for name in named:
            if name not in self._names:
                raise self._mistake(f"there is no input {name!r}")
            if name not in rest:
                raise self._mistake(f"input {name!r} was given twice")
        missing = next(name for name in rest if name not in named)
        raise self._mistake(f"input {missing!r} is missing")

    def _mistake(self, cause: str) -> TunebookError:
        return TunebookError(f"{cause}; the model takes {', '.join(self._names) or 'none'}")

    def _check_sizes(
        self, shape: tuple[int, ...], entry: TensorInfo, seen: dict[str, tuple[int, str]]
    ) -> None:
        """``seen`` has the size of each named dimension so far, and the input that set it."""
        if entry.shape is None:
            return
        pairs = list(zip(entry.shape, shape, strict=False))
        differs = any(isinstance(wanted, int) and wanted != size for wanted, size in pairs)
        if differs or len(shape) != len(entry.shape):
            expected = shape_text(entry.shape)
            raise TunebookError(
                f"input {entry.name!r} must have shape {expected}, not {list(shape)}"
            )
        for name, size in pairs:
            if not isinstance(name, str):
                continue
            low, high = self._bounds.get(name, (size, size))
            first_size, first_input = seen.setdefault(name, (size, entry.name))
            if not low <= size <= high:
                cause = f"the library was compiled for {low} "
                cause += "or more" if is_open((low, high)) and size < low else f"to {high}"
            elif size != first_size:
                cause = f"{first_size} in input {first_input!r}"
            else:
                continue
            raise TunebookError(
                f"dimension {name!r} is {size} in input {entry.name!r}, but {cause}"
            )


def _is_mapping(value: Any) -> bool:
    return type(value) is dict or isinstance(value, Mapping)  # the second test is slow


def contiguous(value: Any, name: str) -> Array:
    """Return a NumPy array in row-major order, which shares the value's memory if it can."""
    if not isinstance(value, np.ndarray | np.generic):
        if not hasattr(value, "__dlpack__"):
            kind = type(value).__name__
            raise TunebookError(f"input {name!r} must be a NumPy array or have DLPack, not {kind}")
        try:
            value = from_dlpack(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise TunebookError(f"input {name!r} cannot be read: {error}") from error
    return np.asarray(value, order="C")
