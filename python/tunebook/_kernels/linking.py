"""Makes shared libraries of built modules, with the system's C compiler as the linker."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tunebook._errors import TunebookError
from tunebook._kernels.messages import reason


def linker() -> str:
    named = os.environ.get("CXX") or os.environ.get("CC")
    for name in [named] if named else ["cc", "gcc", "clang", "g++", "clang++"]:
        if path := shutil.which(name):
            return path
    found = f"CXX or CC names {named}, which is not a program" if named else "none is on the PATH"
    raise TunebookError(f"linking kernels needs a C compiler such as gcc or clang, but {found}")


def link_kernel(built: Any, path: Path) -> None:
    """Link one kernel for timing. The process that loads it has the C library already."""
    code = path.with_suffix(".o")
    built.write_to_file(str(code))
    flags = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-nostdlib", "-lgcc"]
    command = [linker(), "-shared", "-o", str(path), str(code), *flags]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    code.unlink()
    if done.returncode:
        raise TunebookError(f"{command[0]} failed with status {done.returncode}: {done.stderr}")


def export(executable: Any, path: Path) -> None:
    """Write a compiled model. A library that is there already stays until the new one is whole."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder, f"model{path.suffix or '.so'}")
        try:
            executable.export_library(str(draft), cc=linker())
        except RuntimeError as error:
            raise TunebookError(f"cannot link {path}: {reason(error)}") from error
        draft.replace(path)
