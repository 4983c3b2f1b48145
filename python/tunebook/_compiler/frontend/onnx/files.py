"""Reads an ONNX model, and its tensors from the model itself or from the files beside it."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tunebook._compiler.frontend.builder.sizes import RefusalError
from tunebook._compiler.frontend.builder.tensor import WIDER, Array
from tunebook._errors import TunebookError
from tunebook._external_weights import external, locations_in, read_model, tensors_in


def open_model(source: Path | Any) -> tuple[Any, Path | None]:
    """Return a model, without its external weights, and the path beside which they lie."""
    return (read_model(source), source) if isinstance(source, Path) else (source, None)


def dtype_of(code: int) -> str:
    """Return NumPy's name for one of ONNX's types, if it is one that we can compute with."""
    known = code in onnx.helper.get_all_tensor_dtypes()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code) if known else np.dtype(object)
    if dtype.name in WIDER or (dtype.kind in "biuf" and dtype.isbuiltin == 1):
        return str(dtype.name)
    name = onnx.TensorProto.DataType.Name(code).lower() if known else f"number {code}"
    raise RefusalError(f"the data type {name} is not supported")


def weights_files(path: Path) -> set[Path]:
    """Return the files that a model names for its external weights, whether they exist or not."""
    return {path.parent / os.path.normpath(location) for location in locations_in(path)}


def readable_weights_files(path: Path) -> list[Path]:
    """Return the files of external weights that can be read, sorted. Unused ones may be missing."""
    return sorted({file for _, file in _readable_weights(open_model(path)[0], path)} - {path})


def resolve_weights(model: Any, path: Path) -> Path:
    """Make external weights name their real files, not links. Return the folder they start from."""
    real = [(tensor, file.resolve()) for tensor, file in _readable_weights(model, path)]
    folder = Path(os.path.commonpath([path.resolve().parent, *(file.parent for _, file in real)]))
    for tensor, file in real:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = str(file.relative_to(folder))
    return folder


def _readable_weights(model: Any, path: Path) -> Iterator[tuple[Any, Path]]:
    for tensor in tensors_in(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            with contextlib.suppress(TunebookError):
                yield tensor, weights_path(tensor, path)


def weights_path(tensor: Any, model: Path | None) -> Path:
    """Return the file that holds an external tensor of the model at this path.

    A model from a stranger must not get a private file copied into its library. So a symbolic link
    may lead only into the model's folder, or into the folder where the model's file really lies. In
    a Hugging Face cache, both files are links into one folder of blobs.
    """
    location = external(tensor)
    subject = f"the weights {tensor.name!r} are in {location!r}"
    relative = Path(os.path.normpath(location))
    if relative.is_absolute() or relative.parts[:1] == ("..",):
        raise TunebookError(
            f"{subject}, which is outside the model's folder. "
            "Save the model again, with its weights beside it."
        )
    if model is None:
        raise TunebookError(f"{subject} and were not loaded: give the model's path instead")
    path = model.parent / relative
    if not path.is_file():
        raise TunebookError(
            f"{subject}, which is not in {model.parent.absolute()}. Put that file beside the model."
        )
    real = path.resolve()
    if not any(map(real.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise TunebookError(
            f"{subject}, which is a link to {real}, outside the model's folder. "
            "If that file does hold the weights, put it beside the model."
        )
    return path


def read_tensor(tensor: Any, model: Path | None) -> Array:
    dtype = dtype_of(tensor.data_type)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        path = weights_path(tensor, model)
        offset = int(external(tensor, "offset") or 0)
        is_packed = dtype.endswith("int4")
        count = math.prod(tensor.dims)
        length = (count + 1) // 2 if is_packed else count * np.dtype(dtype).itemsize
        if not 0 <= offset <= path.stat().st_size - length:
            raise TunebookError(
                f"{path} is cut short: it ends before the weights {tensor.name!r}. "
                "Download or export it again."
            )
        data = np.fromfile(path, np.uint8, length, offset=offset)
        if not is_packed:
            return data.view(dtype).reshape(tuple(tensor.dims))
        tensor = onnx.TensorProto(
            dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()
        )
    try:
        return np.asarray(onnx.numpy_helper.to_array(tensor))
    except ValueError as error:
        raise TunebookError(
            f"the weights {tensor.name!r} are damaged: {error}. Download or export the model again."
        ) from error


def read_sparse_tensor(sparse: Any, model: Path | None) -> Array:
    values, places = read_tensor(sparse.values, model), read_tensor(sparse.indices, model)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    if places.ndim == 1:
        dense.flat[places] = values
    else:
        dense[tuple(places.T)] = values
    return dense
