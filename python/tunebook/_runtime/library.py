"""Opens a library file, after TVM's runtime, and refuses one that would crash."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import struct
import sys
from pathlib import Path

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._runtime import cuda
from tunebook._runtime.signature import FUNCTION, Signature

_ELF = b"\x7fELF"
_PROCESSORS = {3: "x86", 40: "32-bit Arm", 62: "x86-64", 183: "64-bit Arm", 243: "RISC-V"}


@functools.cache
def start_runtime() -> None:
    """Load TVM's runtime, and have the libraries loaded after it use our threads and memory.

    Its Python packages are not imported: ``tvm`` loads the compiler, and ``tvm_ffi`` imports
    PyTorch where that is installed. They find the same libraries if they are imported later.
    """
    for package, name in (("tvm_ffi", "tvm_ffi"), ("tvm", "tvm_runtime")):
        ctypes.CDLL(str(_shared_library(package, name)), ctypes.RTLD_GLOBAL)
    _core.install_runtime()


def open_library(path: Path) -> tuple[_core.Executable, Signature | None]:
    """The signature is None for a model that another tool compiled."""
    start_runtime()
    _require_whole(path)
    spelling = _spelling_for_loader(path)
    with contextlib.suppress(TunebookError):
        return with_signature(_core.Executable.open(spelling))
    _load_rest_of_runtime()
    try:
        return with_signature(_core.Executable.open(spelling))
    except TunebookError as error:
        cause = str(error).replace(spelling, path.name)
        if "load_from_bytes.cuda" in cause:
            cause = f"it is for a CUDA GPU, but {load_cuda()}"
        raise not_a_model(path, cause) from None


def with_signature(executable: _core.Executable) -> tuple[_core.Executable, Signature | None]:
    results = executable.constant(FUNCTION)
    return executable, None if results is None else Signature.from_json(bytes(results[0][2]))


def open_ours(path: Path) -> tuple[_core.Executable, Signature]:
    executable, signature = open_library(path)
    if signature is None:
        raise TunebookError(
            f"tunebook did not compile {path}, so its inputs are not known. "
            "Compile its model with tunebook, or time it with `tunebook run --inputs`."
        )
    return executable, signature


@functools.cache
def _load_rest_of_runtime() -> None:
    """Load the parts that most libraries do without."""
    with contextlib.suppress(OSError):  # a library that needs the part will say so
        ctypes.CDLL(str(_shared_library("tvm", "tvm_runtime_extra")), ctypes.RTLD_GLOBAL)
    load_cuda()


def load_cuda() -> str:
    """Load the CUDA part of TVM's runtime. Return what it lacks, or ""."""
    return cuda.load_runtime(_shared_library("tvm", "tvm_runtime_cuda"))


def not_a_model(path: object, cause: str) -> TunebookError:
    return TunebookError(f"{path} is not a compiled model that this machine can load: {cause}")


def _shared_library(package: str, name: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise TunebookError("running a model needs TVM's runtime. Run: pip install apache-tvm")
    suffix = "dylib" if sys.platform == "darwin" else "so"
    return Path(spec.origin).parent / "lib" / f"lib{name}.{suffix}"


def _spelling_for_loader(path: Path) -> str:
    """Return a spelling of the path that differs for each file that is put there.

    Given a name that it has loaded, the system's loader returns the old library, though the file
    has since been replaced. So its inode number is written in, with "./" for 1 and "/" for 0.
    """
    path = path.resolve()
    number = f"{path.stat().st_ino:b}".replace("0", "/").replace("1", "./")
    return f"{path.parent}/{number}{path.name}"


def _require_whole(path: Path) -> None:
    """Linux's loader maps a file that is cut short, and the process dies when it reads the gap."""
    try:
        with path.open("rb") as file:
            header, size = file.read(64), os.fstat(file.fileno()).st_size
    except OSError as error:
        raise TunebookError(f"cannot read {path}: {error.strerror}") from error
    if sys.platform == "darwin":
        return
    if not header.startswith(_ELF):
        raise not_a_model(path, "it is not a shared library. `tunebook compile` makes one")
    if len(header) < 64:
        raise not_a_model(path, f"it is cut short, at {size} bytes. Copy it again")
    with _shared_library("tvm_ffi", "tvm_ffi").open("rb") as file:
        theirs, ours = (struct.unpack_from("<H", text, 18)[0] for text in (header, file.read(64)))
    if theirs != ours:
        kind = _PROCESSORS.get(theirs, "another kind of")
        raise not_a_model(path, f"it is for {kind} processors. Compile the model here")
    # A linker puts the table of sections last.
    table, entry_bytes, entries = struct.unpack_from("<Q10xHH", header, 40)
    if size < (whole := table + entry_bytes * entries):
        raise not_a_model(path, f"it is cut short, at {size} of {whole} bytes. Copy it again")
