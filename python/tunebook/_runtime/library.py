"""Opens a library file, after TVM's runtime, and refuses one that would crash."""

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import os
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

from tunebook import _core
from tunebook._errors import TunebookError
from tunebook._runtime import cuda, elf
from tunebook._runtime.copies import held_copy
from tunebook._runtime.signature import FUNCTION, Signature

_PROCESSORS = {3: "x86", 40: "32-bit Arm", 62: "x86-64", 183: "64-bit Arm", 243: "RISC-V"}
_loads = itertools.count()


def start_runtime() -> None:
    """Load TVM's runtime, and have the libraries loaded after it use our threads and memory.

    Its Python packages are not imported: ``tvm`` loads the compiler, and ``tvm_ffi`` imports
    PyTorch where that is installed. They find the same libraries if they are imported later.
    """
    _load_runtime()
    _core.allow_own_cores()


@functools.cache
def _load_runtime() -> None:
    for package, name in (("tvm_ffi", "tvm_ffi"), ("tvm", "tvm_runtime")):
        ctypes.CDLL(str(_shared_library(package, name)), ctypes.RTLD_GLOBAL)
    _core.install_runtime()


def open_library(
    path: Path, *, in_place: bool = False
) -> tuple[_core.Executable, Signature | None]:
    """The signature is None for a model that another tool compiled.

    ``in_place`` spares the copy, for a file of our own or one that is wanted for only a moment.
    """
    start_runtime()
    with contextlib.ExitStack() as release:
        real = path if sys.platform == "darwin" else _verified(path, in_place, release)
        executable, signature = _open(_new_spelling(real), path)
        weakref.finalize(executable, release.pop_all().close)
    return executable, signature


def _open(spelling: str, path: Path) -> tuple[_core.Executable, Signature | None]:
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


def open_ours(path: Path, *, in_place: bool = False) -> tuple[_core.Executable, Signature]:
    executable, signature = open_library(path, in_place=in_place)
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


def _new_spelling(path: Path) -> str:
    """Return a spelling of the path that this process has not used before.

    Given a name that it has loaded, the system's loader returns the old library, though the file
    has since been replaced. So a count is written in, with "./" for 1 and "/" for 0.
    """
    number = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
    return f"{path.absolute().parent}/{number}{path.name}"


def _verified(path: Path, in_place: bool, release: contextlib.ExitStack) -> Path:
    """Return the file to load. Linux's loader would map a damaged one, and crash on it."""
    with _reading(path) as file:
        _require_native(path, os.pread(file, 64, 0))
        layout = elf.read_layout(file)
        content = elf.verify(file, layout)

        def fill(copy: int) -> None:
            if elf.verify(file, layout, copy) != content:
                raise elf.DamageError("it changed while it was being read")

        return path if in_place else held_copy(content, layout.size, fill, release)


def require_undamaged(path: Path) -> None:
    """Check a library that is for another machine. It may be of a kind that has no checksum."""
    with _reading(path) as file:
        if os.pread(file, len(elf.MAGIC), 0) == elf.MAGIC:
            elf.verify(file, elf.read_layout(file))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[int]:
    try:
        with path.open("rb") as file:
            yield file.fileno()
    except OSError as error:
        raise TunebookError(f"cannot read {path}: {error.strerror or error}") from error
    except elf.DamageError as damage:
        raise not_a_model(path, f"{damage}. Copy it again, or compile it again") from None


def _require_native(path: Path, header: bytes) -> None:
    if not header.startswith(elf.MAGIC):
        raise not_a_model(path, "it is not a shared library. `tunebook compile` makes one")
    with _shared_library("tvm_ffi", "tvm_ffi").open("rb") as file:
        ours = elf.machine_of(file.read(64))
    theirs = elf.machine_of(header) if len(header) == 64 else ours
    if theirs != ours:
        kind = _PROCESSORS.get(theirs, "another kind of")
        raise not_a_model(path, f"it is for {kind} processors. Compile the model here")
