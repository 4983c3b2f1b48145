"""Data types, between their names, NumPy's objects and DLPack's codes."""

import ctypes
import functools
from typing import Any

import numpy as np

from tunebook._errors import TunebookError

# DLPack's type code in the high byte, and the number of bits in the low one.
_CODES = {
    **{f"int{bits}": bits for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": 1 << 8 | bits for bits in (8, 16, 32, 64)},
    **{f"float{bits}": 2 << 8 | bits for bits in (16, 32, 64)},
    "bfloat16": 4 << 8 | 16,
    "bool": 6 << 8 | 8,
    "float8_e4m3fn": 10 << 8 | 8,
    "float8_e4m3fnuz": 11 << 8 | 8,
    "float8_e5m2": 12 << 8 | 8,
    "float8_e5m2fnuz": 13 << 8 | 8,
    "float8_e8m0fnu": 14 << 8 | 8,
}


class _DLTensor(ctypes.Structure):
    """The start of DLPack's description of an array, as far as its type."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


_tensor_in = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # comes with onnx, and is slow to import

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)


class _AsUnsigned:
    """Stands for a DLPack array of floats that NumPy lacks, as the integers with the same bits."""

    def __init__(self, array: Any) -> None:
        self._capsule = array.__dlpack__()
        tensor = _tensor_in(self._capsule, b"dltensor").contents
        self.code = tensor.code << 8 | tensor.bits
        tensor.code = _CODES["uint8"] >> 8

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def from_dlpack(array: Any) -> np.ndarray[Any, Any]:
    """Return a NumPy array on the same memory, for bfloat16 and the 8-bit floats too."""
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError):
        unsigned = _AsUnsigned(array)
        if unsigned.code not in _CODES.values():
            raise
        return np.from_dlpack(unsigned).view(dtype_of(unsigned.code))


@functools.cache
def code_of(dtype: np.dtype[Any]) -> int:
    if dtype.name not in _CODES or not dtype.isnative:
        raise TunebookError(f"a model cannot take an array of {dtype}")
    return _CODES[dtype.name]


@functools.cache
def dtype_of(code: int) -> np.dtype[Any]:
    for name, known in _CODES.items():
        if known == code:
            return numpy_dtype(name)
    raise TunebookError(f"the model gave an array of DLPack's type {code >> 8}, which NumPy lacks")
