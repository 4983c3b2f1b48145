"""Finds what the extra ``cuda`` installs, and loads TVM's CUDA runtime with it.

TVM tries to load that runtime itself, but does not look among Python's packages for the libraries
that it needs, and says nothing when it fails.
"""

import ctypes
import functools
from pathlib import Path

from tunebook._errors import install_command

_RUNTIME_PACKAGE = "nvidia-cuda-runtime"
_PACKAGES = ("cuda-bindings", "nvidia-cuda-cccl", "nvidia-cuda-nvrtc", _RUNTIME_PACKAGE)


def _home(package: str) -> Path | None:
    from importlib import metadata  # slow to import, and most libraries are for CPUs

    try:
        return Path(str(metadata.distribution(package).locate_file("")))
    except metadata.PackageNotFoundError:
        return None


def missing_packages() -> list[str]:
    return [package for package in _PACKAGES if _home(package) is None]


def toolkit() -> Path | None:
    """Return the folder with the extra's ``include`` and ``lib``, if it is installed."""
    home = _home(_RUNTIME_PACKAGE)
    return None if home is None else home / "nvidia" / "cu13"


@functools.cache
def load_runtime(tvm_library: Path) -> str:
    """Load ``libtvm_runtime_cuda``, after TVM's main runtime. Return what it lacks, or ""."""
    folder, lacking = toolkit(), []
    needed = {
        "libcuda.so.1": "NVIDIA's driver is not installed",
        str((folder / "lib" if folder else Path()) / "libcudart.so.13"): (
            f"CUDA's runtime is not installed: {install_command('cuda')}"
        ),
    }
    for library, meaning in needed.items():
        try:
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        except OSError:
            lacking.append(meaning)
    if lacking:
        return ", and ".join(lacking)
    try:
        ctypes.CDLL(str(tvm_library), ctypes.RTLD_GLOBAL)
    except OSError as error:
        return f"TVM's CUDA runtime does not load: {error}"
    return ""
