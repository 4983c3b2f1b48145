"""Finds the tensors of an ONNX model, and the names of the files that hold the external ones."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from tunebook._errors import TunebookError
from tunebook._onnx_file import parse


def read_model(path: Path) -> Any:
    """Return a model without its external weights. Its large ones are external too."""
    try:
        return parse(path)
    except DecodeError as error:
        raise TunebookError(
            f"cannot read {path}: it is damaged or cut short. Download or export it again."
        ) from error


def locations_in(path: Path) -> list[str]:
    tensors = tensors_in(read_model(path))
    return sorted({external(tensor) for tensor in tensors if tensor.external_data} - {path.name})


def tensors_in(message: Any) -> Iterator[Any]:
    """Yield every tensor, be it in an attribute, a subgraph, a function or a sparse tensor."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from tensors_in(part)


def external(tensor: Any, key: str = "location") -> str:
    return str({entry.key: entry.value for entry in tensor.external_data}.get(key, ""))
