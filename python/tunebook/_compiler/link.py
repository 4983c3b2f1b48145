"""Makes shared libraries of built modules, with a C compiler for the target as the linker."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tvm.target import Target

from tunebook._errors import TunebookError
from tunebook._schedules.backends import backend_of
from tunebook._tvm import targets
from tunebook._tvm.messages import reason

# An archive of object files, which TVM links on the machine that loads it.
_UNLINKED = ".tar"


class NoLinkerError(TunebookError):
    pass


def linker(target: Target) -> str:
    """Return the C compiler that links the target's code."""
    if targets.is_native(target):
        variables, usual = ["CXX", "CC"], ["cc", "gcc", "clang", "g++", "clang++"]
        wanted = "a C compiler such as gcc or clang"
    else:
        triple = targets.triple(target)
        variables = ["TUNEBOOK_CROSS_CC", *["TVM_NDK_CC"] * ("android" in triple)]
        architecture = triple.split("-")[0]
        architecture = "arm" if architecture.startswith("armv") else architecture
        system = triple[triple.find("linux") :] if "linux" in triple else triple.partition("-")[2]
        usual = list(dict.fromkeys([f"{architecture}-{system}-gcc", f"{triple}-gcc"]))
        wanted = f"a cross compiler: {usual[0]}, or the one that {variables[0]} names"
    variable = next(filter(os.environ.get, variables), None)
    for name in [os.environ[variable]] if variable else usual:
        if path := shutil.which(name):
            return path
    if variable:
        cause = f"{variable} names {os.environ[variable]}, which is not a program"
        raise TunebookError(f"linking kernels needs {wanted}, but {cause}")
    raise NoLinkerError(f"linking kernels needs {wanted}, but none is on the PATH")


def library_suffix(target: Target) -> str:
    """Return the suffix for candidates. With no cross compiler here, the device links them."""
    try:
        linker(target)
    except NoLinkerError:
        if targets.is_native(target):
            raise
        return _UNLINKED
    return ".so"


def link_kernel(built: Any, target: Target, path: Path) -> None:
    if not (backend_of(target).runs_on_host and targets.is_native(target)):
        export(built, target, path)
        return
    # This is quicker, and enough where the process that loads it has the C library already.
    code = path.with_suffix(".o")
    built.write_to_file(str(code))
    flags = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-nostdlib", "-lgcc"]
    command = [linker(target), "-shared", "-o", str(path), str(code), *flags]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    code.unlink()
    if done.returncode:
        raise TunebookError(f"{command[0]} failed with status {done.returncode}: {done.stderr}")


def options_for(target: Target, path: Path) -> dict[str, str]:
    """Return what TVM needs to write a library of this name, or raise if it cannot be linked."""
    return {} if path.suffix == _UNLINKED else {"cc": linker(target)}


def export(built: Any, target: Target, path: Path) -> None:
    """Write a library. One that is there already stays until the new one is whole."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder, f"model{path.suffix or '.so'}")
        try:
            built.export_library(str(draft), **options_for(target, path))
        except RuntimeError as error:
            raise TunebookError(f"cannot link {path}: {reason(error)}") from error
        draft.replace(path)
