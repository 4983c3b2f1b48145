"""Compiles CUDA source with the packages of the extra ``cuda``, which needs no GPU or driver."""

import os
import shlex

from tvm.support import nvcc
from tvm.target import Target

from tunebook._errors import install_command
from tunebook._runtime import cuda

#: What TVM takes for a target that names no architecture, where there is no GPU to ask.
UNKNOWN_ARCHITECTURE = "sm_50"


def set_up() -> None:
    """Show TVM the extra's headers, unless the user has chosen a toolkit."""
    if (folder := cuda.toolkit()) and "CUDA_PATH" not in os.environ:
        os.environ["CUDA_PATH"] = str(folder)
        include = shlex.quote(f"-I{folder / 'include' / 'cccl'}")
        options = os.environ.get("TVM_CUDA_NVRTC_EXTRA_OPTS", "")
        os.environ["TVM_CUDA_NVRTC_EXTRA_OPTS"] = f"{options} {include}".strip()


def obstacle(target: Target) -> str:
    """Say why no cubin can be made for the target, or return "" if one can."""
    if missing := cuda.missing_packages():
        return f"{', '.join(missing)} must be installed to compile it: {install_command('cuda')}"
    from cuda.bindings import nvrtc

    architecture = str(target.attrs["arch"])
    known = [f"sm_{number}" for number in nvrtc.nvrtcGetSupportedArchs()[1]]
    if architecture.rstrip("af") in known:
        return ""
    if architecture == UNKNOWN_ARCHITECTURE:
        return "the target must name the GPU's architecture, as in 'cuda -arch=sm_80'"
    return f"NVRTC compiles for {', '.join(known)}, and not for {architecture}"


def cubin(source: str, target: Target) -> bytes:
    set_up()
    architecture = str(target.attrs["arch"])
    return bytes(nvcc.compile_cuda(source, "cubin", architecture, compiler="nvrtc"))
