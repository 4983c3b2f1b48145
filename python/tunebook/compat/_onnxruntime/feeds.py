"""Takes a call's arguments as ONNX Runtime does, and raises its errors for mistakes in them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tunebook import _real_onnxruntime as real
from tunebook._runtime.arguments import Array
from tunebook.compat._onnxruntime.metadata import NodeArg

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_ONNX_NAMES = {numpy: onnx for onnx, numpy in _NUMPY_NAMES.items()}


def dtype_name(arg: NodeArg) -> str:
    """Return NumPy's name for a tensor's type. Any other kind of value keeps ONNX Runtime's."""
    if not arg.type.startswith("tensor("):
        return arg.type
    return _NUMPY_NAMES.get(name := arg.type.removeprefix("tensor(")[:-1], name)


def invalid(cause: str) -> Exception:
    error: Exception = real.InvalidArgument(f"[ONNXRuntimeError] : 2 : INVALID_ARGUMENT : {cause}")
    return error


def as_array(value: Any, arg: NodeArg) -> Array:
    if isinstance(value, real.OrtValue):
        value = value.numpy()
    elif isinstance(value, list):
        value = np.array(value, dtype_name(arg))
    if not isinstance(value, np.ndarray):
        raise RuntimeError(f"Unable to handle object of type {type(value)}, for input {arg.name}")
    return value


def as_value(array: Array) -> Any:
    """Return an ``OrtValue`` that owns its memory. The arrays that it hands out keep no other."""
    value = real.OrtValue.ortvalue_from_shape_and_type(list(array.shape), array.dtype.type)
    if array.size:
        value.update_inplace(array)
    return value


def require_names(given: Iterable[str], known: Sequence[NodeArg], side: str) -> None:
    names = {arg.name for arg in known}
    for name in given:
        if name not in names:
            raise invalid(f"Invalid {side} name: {name}")


def require_fit(feed: Mapping[str, Any], inputs: Sequence[NodeArg]) -> None:
    """Raise unless each input has the type, rank and fixed sizes that the model declares."""
    for arg in inputs:
        array, shape = as_array(feed[arg.name], arg), arg.shape
        if (dtype := array.dtype.name) != dtype_name(arg):
            actual = f"(tensor({_ONNX_NAMES.get(dtype, dtype)}))"
            raise invalid(f"Unexpected input data type. Actual: {actual} , expected: ({arg.type})")
        if shape and array.ndim != len(shape):
            counts = f"Got: {array.ndim} Expected: {len(shape)}"
            raise invalid(f"Invalid rank for input: {arg.name} {counts}")
        if wrong := [
            f" index: {axis} Got: {size} Expected: {wanted}"
            for axis, (size, wanted) in enumerate(zip(array.shape, shape, strict=False))
            if isinstance(wanted, int) and size != wanted
        ]:
            subject = f"Got invalid dimensions for input: {arg.name} for the following indices"
            raise invalid("\n".join([subject, *wrong]))
