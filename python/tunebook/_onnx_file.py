"""Parses an ONNX file without reading its large weights.

Protobuf copies every byte that it parses, and again to serialise it, which takes seconds for a
large model. So each large initialiser becomes an external tensor, whose file is the model's own.
"""

import math
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

_FEWEST_BYTES = 2**18
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
# Protobuf's wire types, and the bytes of those that have a fixed size.
_VARINT, _DELIMITED, _FIXED = 0, 2, {1: 8, 5: 4}


def parse(path: Path) -> Any:
    """Raises ``DecodeError`` for a damaged file."""
    if path.stat().st_size < _FEWEST_BYTES or not path.name.isprintable():
        return onnx.load(path, format="protobuf", load_external_data=False)
    model = onnx.ModelProto()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for graph in _merge_but(model, _GRAPH, data, range(len(data))):
            for stored in _merge_but(model.graph, _INITIALIZER, data, graph):
                tensor = model.graph.initializer.add()
                for raw in list(_merge_but(tensor, _RAW_DATA, data, stored))[-1:]:
                    if len(raw) >= _FEWEST_BYTES and _is_whole(tensor, len(raw)):
                        refer_to(tensor, path.name, raw)
                    else:
                        tensor.raw_data = data[raw.start : raw.stop]
    return model


def refer_to(tensor: Any, location: str, places: range) -> None:
    """Make a tensor external, with its bytes at these places of a file."""
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", places.start), ("length", len(places)):
        tensor.external_data.add(key=key, value=str(value))


def _is_whole(tensor: Any, size: int) -> bool:
    """Tell whether so many bytes are just those of a tensor's elements."""
    if tensor.external_data or tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        return False
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return bool(size == math.prod(tensor.dims) * dtype.itemsize)


def _merge_but(message: Any, number: int, data: mmap.mmap, span: range) -> Iterator[range]:
    """Parse a message, but for one field. Yield where each value of that field lies."""
    parsed = place = span.start
    while place < span.stop:
        key, start = _varint(data, place)
        if key & 7 == _DELIMITED:
            length, start = _varint(data, start)
            end = start + length
        elif key & 7 == _VARINT:
            end = _varint(data, start)[1]
        elif key & 7 in _FIXED:
            end = start + _FIXED[key & 7]
        else:
            break  # protobuf itself deals with the rest
        if end > span.stop:
            raise DecodeError("a field runs past the end of its message")
        if key == number << 3 | _DELIMITED:
            message.MergeFromString(data[parsed:place])
            yield range(start, parsed := end)
        place = end
    message.MergeFromString(data[parsed : span.stop])


def _varint(data: mmap.mmap, place: int) -> tuple[int, int]:
    """Return a number, and the place after it."""
    value = 0
    for count, byte in enumerate(data[place : place + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, place + count + 1
    raise DecodeError("a number has no end")
