"""Makes shared libraries of built modules, with a C compiler for the target as the linker."""

import functools
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.target import Target

from tunebook import _scratch
from tunebook._compiler import cubins, selection, weights
from tunebook._compiler.build import Built
from tunebook._compiler.memory import release_freed_memory
from tunebook._errors import TunebookError
from tunebook._runtime import elf
from tunebook._runtime.threads import usable_cores
from tunebook._schedules.backends import backend_of
from tunebook._tvm import portable, targets
from tunebook._tvm.messages import reason

# An archive of object files, which TVM links on the machine that loads it.
_UNLINKED = ".tar"
# Code and unwinding tables use offsets of at most 2 GB, so larger data goes in a last section.
_LARGE_BYTES = 2**30
# Linkers define .lrodata for x86-64 only. Elsewhere this script adds it, on pages of its own.
_FAR_SECTION = """SECTIONS {
  .lrodata ALIGN(CONSTANT(MAXPAGESIZE)) + CONSTANT(MAXPAGESIZE) : { *(.lrodata) }
} INSERT AFTER .bss;
"""
# Weights are written little-endian, so only these processors can use them in place.
_LITTLE_ENDIAN = re.compile(r"(x86_64|i.86|aarch64|arm(v.*)?(?<!eb)|riscv\d+|\w+le)-")

_progress = logging.getLogger("tunebook.progress")


class LinkerError(TunebookError):
    """The fault lies with this machine's tools, and not with the model."""


class NoLinkerError(LinkerError):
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
        raise LinkerError(f"{complaint} is no command: {error}") from None
    if path := shutil.which(program):
        return [path, *arguments]
    raise LinkerError(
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
    elif portable.level_of(target):
        raise TunebookError(f"the target {portable.NAME} needs a linked library. Name it .so")


def link_kernel(built: Any, target: Target, path: Path) -> None:
    if not (backend_of(target).runs_on_host and targets.is_native(target)):
        with _scratch.Folder(path.parent) as folder:
            _export(built, target, draft := folder / f"kernel{path.suffix}", path)
            draft.replace(path)
        return
    # Linking without the C library is quicker, and the process that loads a kernel has it already.
    code = path.with_suffix(".o")
    built.write_to_file(str(code))
    try:
        _link(target, str(path), [str(code)], [] if _is_apple(target) else ["-nostdlib", "-lgcc"])
    finally:
        code.unlink()


def export(built: Any, target: Target, path: Path) -> None:
    """Write a library. An existing file is replaced only once the new one is complete."""
    require_linker(target, path)
    cubins.warn_of_source(target, is_linked=path.suffix != _UNLINKED)
    with _scratch.replacing(path) as draft:
        _export(built, target, draft, path)


def _export(built: Any, target: Target, draft: Path, path: Path) -> None:
    """Write the draft of ``path``. Intermediate files go in the draft's folder."""
    module = built.mod if isinstance(built, tvm.runtime.Executable) else built
    folder = draft.parent
    is_elf = "linux" in targets.triple(target)
    link = functools.partial(_link, target, options=[elf.LINKER_FLAG] if is_elf else [])
    try:
        if path.suffix == _UNLINKED:
            module.export_library(str(draft), workspace_dir=str(folder))
            return
        if isinstance(built, Built) and built.others:
            # The oldest level comes first, as the linker keeps the first copy of a shared helper.
            levels = sorted([built, *built.others], key=lambda b: len(targets.features(b.target)))
            parts = [code for each in levels for code in each.mod._collect_dso_modules()]
            code = list(_write_code([part for part in parts if part.kind == "llvm"], folder))
            link(str(draft), [*code, *_write_levels(levels, folder)])
        elif is_elf and all(code.kind == "llvm" for code in module._collect_dso_modules()):
            code = list(_write_code(module._collect_dso_modules(), folder))
            link(str(draft), [*code, *_write_data(built, module, target, folder)])
        else:
            module.export_library(str(draft), fcompile=link, workspace_dir=str(folder))
    except RuntimeError as error:
        raise LinkerError(f"cannot link {path}: {reason(error)}") from error
    if is_elf:
        elf.add_checksum(draft)


def _is_apple(target: Target) -> bool:
    return sys.platform == "darwin" and targets.is_native(target)


def _write_code(codes: Sequence[Any], folder: Path) -> Iterator[str]:
    """Yield the object files of the kernels. TVM's own export writes them on one core."""

    def write(number: int) -> str:
        path = str(folder / f"code{number}.o")
        codes[number].write_to_file(path)
        return path

    with ThreadPoolExecutor(usable_cores()) as pool:
        for number, path in enumerate(pool.map(write, range(len(codes))), 1):
            _progress.info("wrote part %d of %d of the machine code", number, len(codes))
            yield path


def _write_data(built: Any, module: Any, target: Target, folder: Path) -> Iterator[str]:
    """Yield the linker's arguments for all that is not a kernel's machine code.

    TVM's own export passes the weights through LLVM, which holds several more copies of them. Here
    the assembler includes them from a file.
    """
    files: dict[str, Path] = {}
    if not module._collect_from_import_tree(lambda part: not part.is_compilation_exportable()):
        return
    _progress.info("writing the weights")
    if isinstance(built, Built) and _can_map_weights(target):
        (lowered,), tensors = weights.take_out([built.lowered])
        if tensors:
            module = built.program(lowered)
            yield _write_weights(tensors, folder, files)
    files[_program_symbol()] = _write_program(module, target, folder / "program.bin")
    yield from _write_assembly(files, target, folder)


def _write_levels(levels: Sequence[Built], folder: Path) -> Iterator[str]:
    """As ``_write_data``, for the levels of ``x86-64``. The oldest comes first."""
    _progress.info("writing the weights")
    files, programs, oldest = dict[str, Path](), dict[str, tuple[str, int]](), levels[0]
    lowered, tensors = weights.take_out([built.lowered for built in levels])
    if tensors:
        yield _write_weights(tensors, folder, files)
    names = [level.name for built in levels if (level := portable.level_of(built.target))]
    each = [*zip(names, levels, lowered, strict=True), ("", oldest, selection.refusing(oldest))]
    for number, (name, built, mod) in enumerate(each):
        symbol = f"tunebook_program{number}"
        files[symbol] = _write_program(built.program(mod), built.target, folder / symbol)
        programs[name] = symbol, files[symbol].stat().st_size
    (folder / "selection.c").write_text(selection.source(_program_symbol(), programs))
    yield str(folder / "selection.c")
    yield from _write_assembly(files, oldest.target, folder)


def _program_symbol() -> str:
    return str(tvm.get_global_func("runtime.ModuleImportsBlobName")())


def _write_weights(tensors: Sequence[Any], folder: Path, files: dict[str, Path]) -> str:
    """Add the weights to ``files``. Return the path of the source that describes them."""
    files[weights.SYMBOL] = folder / "weights.bin"
    with files[weights.SYMBOL].open("wb") as file:
        (folder / "weights.c").write_text(weights.write(tensors, file))
    return str(folder / "weights.c")


def _write_program(module: Any, target: Target, path: Path) -> Path:
    with path.open("wb") as file:
        file.writelines(cubins.with_cubins(_serialized(module), module, target))
    return path


def _write_assembly(files: dict[str, Path], target: Target, folder: Path) -> Iterator[str]:
    section = ".rodata"
    if sum(path.stat().st_size for path in files.values()) > _LARGE_BYTES:
        if targets.triple(target).startswith("x86_64"):
            section = '.lrodata,"al"'
        else:
            section = '.lrodata,"a"'
            (folder / "far.ld").write_text(_FAR_SECTION)
            yield from ("-T", str(folder / "far.ld"))
    (folder / "data.s").write_text(_assembly(files, section))
    yield str(folder / "data.s")


def _can_map_weights(target: Target) -> bool:
    """A device needs its own copy of each weight, which TVM makes of the program's constants."""
    return backend_of(target).runs_on_host and bool(_LITTLE_ENDIAN.match(targets.triple(target)))


def _assembly(files: dict[str, Path], section: str) -> str:
    """Return the source that defines each symbol as the content of its file."""
    lines = [
        '.section .note.GNU-stack,"",%progbits',  # or else the library asks for an executable stack
        f".section {section}",
    ]
    for symbol, path in files.items():
        escaped = "".join(f"\\{byte:03o}" for byte in os.fsencode(path))
        lines += [f".globl {symbol}", f".type {symbol},%object", f".balign {weights.ALIGNMENT}"]
        if symbol != _program_symbol():  # or else another library's data could take its place
            lines.append(f".hidden {symbol}")
        lines.append(f'{symbol}: .incbin "{escaped}"')
    return "\n".join([*lines, ""])


def _serialized(module: Any) -> memoryview:
    """Return the program, its constants and a GPU's kernels, as TVM loads them."""
    pack = tvm.get_global_func("runtime.ModulePackImportsToTensor")
    release_freed_memory()
    # Packing makes temporary copies of the weights. In this thread's fragmented heap they would
    # stay resident after being freed, so a new thread, with its own heap, does the packing.
    with ThreadPoolExecutor(1) as thread:
        return np.from_dlpack(thread.submit(pack, module).result()).data


def _link(target: Target, output: str, inputs: Sequence[str], options: Sequence[str] = ()) -> None:
    _progress.info("linking")
    command = linker(target)
    flags = ["-shared", "-fPIC", *(["-undefined", "dynamic_lookup"] if _is_apple(target) else [])]
    arguments = [*command, *flags, "-o", output, *inputs, *options]
    # The compiler's own temporary files hold the weights too, and stay if it is killed.
    env = os.environ | {"TMPDIR": str(Path(output).absolute().parent)}
    done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", env=env)
    if done.returncode:
        failure = f"{shlex.join(command)} failed with status {done.returncode}"
        raise LinkerError(f"{failure}: {done.stderr.strip()}")
