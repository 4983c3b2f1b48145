"""Puts machine code for the target's GPU into a library, where TVM would leave CUDA source.

Without a driver, TVM keeps the source and compiles it through Python when the library is loaded.
NVRTC needs no driver, so the source is swapped for a cubin in the library's serialised modules.
"""

import logging
import struct
from typing import Any

from tvm.target import Target

from tunebook._errors import TunebookError
from tunebook._runtime.library import load_cuda
from tunebook._tvm import nvrtc
from tunebook._tvm.messages import reason

_COUNT = struct.Struct("<Q")
_log = logging.getLogger(__name__)


def warn_of_source(target: Target, *, is_linked: bool) -> None:
    """Say so if the target's library will hold CUDA source after all."""
    if target.kind.name != "cuda" or not load_cuda():
        return
    if cause := nvrtc.obstacle(target) if is_linked else "a .tar cannot be given a cubin":
        _log.warning("The library holds CUDA source, which only Python can load: %s", cause)


def with_cubins(packed: memoryview, module: Any, target: Target) -> list[memoryview | bytes]:
    """Return the pieces of the serialised modules, with each CUDA source compiled.

    The format is a count of the bytes that follow, two lists of counts, and then each module's
    kind and (but for the machine code) its bytes. Each list and string begins with its length.
    """
    kernels = module._collect_from_import_tree(lambda part: part.kind == "cuda")
    sources = [str(part.inspect_source("cuda")).encode() for part in kernels]
    if not kernels or nvrtc.obstacle(target):
        return [packed]
    end = _COUNT.size
    for _ in range(2):
        end += _COUNT.size * (1 + _COUNT.unpack_from(packed, end)[0])
    pieces: list[memoryview | bytes] = [packed[_COUNT.size : end]]
    while end < len(packed):
        start = end
        name, end = _string(packed, end)
        kind = bytes(name)
        if kind != b"_lib":
            content, end = _string(packed, end)
        if kind == b"cuda":
            pieces += [_counted(b"cuda"), _counted(_compiled(bytes(content), sources, target))]
        else:
            pieces.append(packed[start:end])
    return [_COUNT.pack(sum(map(len, pieces))), *pieces]


def _compiled(content: bytes, sources: list[bytes], target: Target) -> bytes:
    """A CUDA module is the name of its format, a table of its functions, and its code."""
    start = _counted(b"cuda")
    if not content.startswith(start):
        return content  # there is a driver here, so TVM has compiled it
    source = next(source for source in sources if content.endswith(_counted(source)))
    try:
        cubin = nvrtc.cubin(source.decode(), target)
    except RuntimeError as error:
        raise TunebookError(f"NVRTC cannot compile the kernels: {reason(error)}") from error
    return _counted(b"cubin") + content[len(start) : -len(_counted(source))] + _counted(cubin)


def _string(packed: memoryview, at: int) -> tuple[memoryview, int]:
    start = at + _COUNT.size
    end = start + _COUNT.unpack_from(packed, at)[0]
    return packed[start:end], end


def _counted(content: bytes) -> bytes:
    return _COUNT.pack(len(content)) + content
