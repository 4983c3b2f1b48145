"""Stands in for ``onnxruntime``, and runs models on a CPU as compiled libraries.

In your own program, write ``from tunebook.compat import onnxruntime``. For a package that imports
``onnxruntime`` itself, call ``install`` first. Every name that is not here is ONNX Runtime's own.
"""

import os
import sys
from typing import Any

import onnxruntime as _real

from tunebook.compat._onnxruntime import options as _options
from tunebook.compat._onnxruntime.binding import IOBinding
from tunebook.compat._onnxruntime.metadata import ModelMetadata, NodeArg
from tunebook.compat._onnxruntime.options import SessionOptions
from tunebook.compat._onnxruntime.session import InferenceSession

__all__ = ["IOBinding", "InferenceSession", "ModelMetadata", "NodeArg", "SessionOptions", "install"]

# ONNX Runtime's errors are imported from these modules, and its extension cannot be loaded twice.
for _name in ("capi", "capi.onnxruntime_pybind11_state"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[f"onnxruntime.{_name}"]


def install(
    *, max_error: float | str | None = None, db: str | os.PathLike[str] | None = None
) -> None:
    """Have every package that imports ``onnxruntime`` from now on use the stand-in.

    ``max_error`` and ``db`` serve the sessions whose provider options do not give them.
    """
    _options.set_defaults({"max_error": max_error, "db": db})
    for own in (InferenceSession, IOBinding, ModelMetadata, NodeArg, SessionOptions):
        setattr(_real, own.__name__, own)


def __getattr__(name: str) -> Any:
    return getattr(_real, name)


def __dir__() -> list[str]:
    return sorted({*dir(_real), *__all__})
