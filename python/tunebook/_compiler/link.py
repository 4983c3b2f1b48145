"""Makes shared libraries of built modules, with a C compiler for the target as the linker."""

import functools
import logging
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.target import Target

from tunebook._compiler import cubins
from tunebook._compiler.memory import release_freed_memory
from tunebook._errors import TunebookError
from tunebook._runtime.threads import usable_cores
from tunebook._schedules.backends import backend_of
from tunebook._tvm import targets
from tunebook._tvm.messages import reason

# An archive of object files, which TVM links on the machine that loads it.
_UNLINKED = ".tar"
# Code on x86-64 reaches 2 GB, so more data than this must lie in a section after all the rest.
_LARGE_BYTES = 2**30

_progress = logging.getLogger("tunebook.progress")


class NoLinkerError(TunebookError):
    pass


def linker(target: Target) -> list[str]:
    """Return the command of the C compiler that links the target's code."""
    if targets.is_native(target):
        variables, usual = ["CXX", "CC"], ["cc", "gcc", "clang", "g++", "clang++"]
        wanted = "a C compiler such as gcc or clang"
    else:
        triple = targets.triple(target)
        variables = ["TUNEBOOK_CROSS_CC", *(["TVM_NDK_CC"] if "android" in triple else [])]
        architecture = triple.split("-")[0]
        architecture = "arm" if architecture.startswith("armv") else architecture
        system = triple[triple.find("linux") :] if "linux" in triple else triple.partition("-")[2]
        usual = list(dict.fromkeys([f"{architecture}-{system}-gcc", f"{triple}-gcc"]))
        wanted = f"a cross compiler: {usual[0]}, or the one that {variables[0]} names"
    for variable in variables:
        if value := os.environ.get(variable, "").strip():
            return _command(value, f"linking kernels needs {wanted}, but {variable}")
    for name in usual:
        if path := shutil.which(name):
            return [path]
    raise NoLinkerError(f"linking kernels needs {wanted}, but none is on the PATH")


def _command(value: str, complaint: str) -> list[str]:
    """Read a program and its arguments, as in ``ccache gcc``, or a path with spaces in it."""
    try:
        program, *arguments = [value] if shutil.which(value) else shlex.split(value)
    except ValueError as error:
        raise TunebookError(f"{complaint} is no command: {error}") from None
    if path := shutil.which(program):
        return [path, *arguments]
    raise TunebookError(
        f"{complaint} names {program}, which is not a program. Correct that variable, or unset it."
    )


def library_suffix(target: Target) -> str:
    """Return the suffix for candidates. With no cross compiler here, the device links them."""
    try:
        linker(target)
    except NoLinkerError:
        if targets.is_native(target):
            raise
        return _UNLINKED
    return ".so"


def require_linker(target: Target, path: Path) -> None:
    """Raise if a library of this name cannot be linked, so that no work is done in vain."""
    if path.suffix != _UNLINKED:
        linker(target)


def link_kernel(built: Any, target: Target, path: Path) -> None:
    if not (backend_of(target).runs_on_host and targets.is_native(target)):
        _export(built, target, path)
        return
    # This is quicker, and enough where the process that loads it has the C library already.
    code = path.with_suffix(".o")
    built.write_to_file(str(code))
    try:
        _link(target, str(path), [str(code)], [] if _is_apple(target) else ["-nostdlib", "-lgcc"])
    finally:
        code.unlink()


def export(built: Any, target: Target, path: Path) -> None:
    """Write a library. One that is there already stays until the new one is whole."""
    cubins.warn_of_source(target, is_linked=path.suffix != _UNLINKED)
    _export(built, target, path)


def _export(built: Any, target: Target, path: Path) -> None:
    module = built.mod if isinstance(built, tvm.runtime.Executable) else built
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder, f"model{path.suffix or '.so'}")
        try:
            if path.suffix == _UNLINKED:
                module.export_library(str(draft))
            elif _is_plain_elf(module, target):
                _link(target, str(draft), list(_write_parts(module, target, Path(folder))))
            else:
                module.export_library(str(draft), fcompile=functools.partial(_link, target))
        except RuntimeError as error:
            raise TunebookError(f"cannot link {path}: {reason(error)}") from error
        draft.replace(path)


def _is_apple(target: Target) -> bool:
    return sys.platform == "darwin" and targets.is_native(target)


def _is_plain_elf(module: Any, target: Target) -> bool:
    is_llvm = all(code.kind == "llvm" for code in module._collect_dso_modules())
    return is_llvm and "linux" in targets.triple(target)


def _write_parts(module: Any, target: Target, folder: Path) -> Iterator[str]:
    """Yield the files to link.

    TVM's own export writes machine code on one core, and passes the weights through LLVM, which
    holds several more copies of them. Here the assembler includes them from a file.
    """
    codes = module._collect_dso_modules()

    def write(number: int) -> str:
        path = str(folder / f"code{number}.o")
        codes[number].write_to_file(path)
        return path

    with ThreadPoolExecutor(usable_cores()) as pool:
        for number, path in enumerate(pool.map(write, range(len(codes))), 1):
            _progress.info("wrote part %d of %d of the machine code", number, len(codes))
            yield path
    if not module._collect_from_import_tree(lambda part: not part.is_compilation_exportable()):
        return
    _progress.info("writing the weights")
    data, source = folder / "data.bin", folder / "data.s"
    with data.open("wb") as file:
        file.writelines(cubins.with_cubins(_serialized(module), module, target))
    is_far = data.stat().st_size > _LARGE_BYTES and targets.triple(target).startswith("x86_64")
    symbol = tvm.get_global_func("runtime.ModuleImportsBlobName")()
    escaped = "".join(f"\\{byte:03o}" for byte in os.fsencode(data))
    lines = [
        '.section .note.GNU-stack,"",%progbits',  # or else the library asks for an executable stack
        '.section .lrodata,"al"' if is_far else ".section .rodata",
        f".globl {symbol}",
        f".type {symbol},%object",
        f'{symbol}: .incbin "{escaped}"',
    ]
    source.write_text("\n".join([*lines, ""]))
    yield str(source)


def _serialized(module: Any) -> memoryview:
    """Return all that is not machine code: the graph, the weights and a GPU's kernels."""
    pack = tvm.get_global_func("runtime.ModulePackImportsToTensor")
    release_freed_memory()
    # A new thread has a heap of its own. In this one's, the passing copies would fill the gaps
    # that earlier forms of the weights have left, and stay in memory after they are freed.
    with ThreadPoolExecutor(1) as thread:
        return np.from_dlpack(thread.submit(pack, module).result()).data


def _link(target: Target, output: str, inputs: Sequence[str], options: Sequence[str] = ()) -> None:
    _progress.info("linking")
    command = linker(target)
    flags = ["-shared", "-fPIC", *(["-undefined", "dynamic_lookup"] if _is_apple(target) else [])]
    arguments = [*command, *flags, "-o", output, *inputs, *options]
    done = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
    if done.returncode:
        failure = f"{shlex.join(command)} failed with status {done.returncode}"
        raise TunebookError(f"{failure}: {done.stderr.strip()}")
