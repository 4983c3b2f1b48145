"""Writes a folder that checks and times tunebook's kernels on any Linux machine with a GPU.

    python benches/gpu_bundle.py FOLDER --target 'cuda -arch=sm_80' [KERNEL ...]

Writing it needs tunebook[cuda] and a C++ compiler, but no GPU. Running FOLDER/check needs only
NVIDIA's driver. The folder holds each kernel with its default schedule, its inputs, the outputs of
its unscheduled form on this CPU, and TVM's runtime. A target such as llvm tries the bundle itself.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi.libinfo

from tunebook._compiler import link
from tunebook._compiler.frontend.named import named_kernel
from tunebook._runtime import cuda
from tunebook._schedules.backends import default_schedule
from tunebook._tvm import nvrtc, targets

KERNELS = [
    "matmul:256x256x256",
    "matmul:197x100x77",
    "conv2d:1x32x28x32x3x1",
    "depthwise:1x48x28x3x1",
    "softmax:384x128",
]


def write_kernel(spec, target, folder):
    """Return the kernel's line of the manifest: its name, and each tensor's rank and sizes."""
    mod, name = named_kernel(spec), spec.replace(":", "_")
    shapes = [[int(size) for size in param.shape] for param in mod["main"].params]
    rng = np.random.default_rng(0)
    tensors = [tvm.runtime.tensor(rng.uniform(-1, 1, shape).astype("float32")) for shape in shapes]
    tvm.tirx.build(mod, "llvm")(*tensors)
    (folder / f"{name}.bin").write_bytes(b"".join(t.numpy().tobytes() for t in tensors))
    with target:
        built = tvm.tirx.build(default_schedule(mod, target).mod, target)
    link.export(built, target, folder / f"{name}.so")
    sizes = [number for shape in shapes for number in (len(shape), *shape)]
    return " ".join(map(str, [name, targets.device_type(target), len(shapes), *sizes]))


def write_checker(target, folder):
    ours, ffi = (Path(package.__file__).parent / "lib" for package in (tvm, tvm_ffi))
    libraries = [ffi / "libtvm_ffi.so", ours / "libtvm_runtime.so"]
    if target.kind.name == "cuda":
        libraries += [cuda.toolkit() / "lib" / "libcudart.so.13", ours / "libtvm_runtime_cuda.so"]
    for library in libraries:
        shutil.copy(library, folder)
    headers = tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()
    command = [
        "c++",
        "-std=c++17",
        Path(__file__).with_name("gpu_check.cc"),
        "-o",
        folder / "check",
    ]
    command += [f"-I{path}" for path in headers]
    command += [f"-L{folder}", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-ltvm_ffi", "-ltvm_runtime"]
    subprocess.run([*command, "-ldl"], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("kernels", nargs="*", default=KERNELS)
    parser.add_argument("--target", required=True)
    options = parser.parse_intermixed_args()
    target = targets.resolve(options.target)
    if target.kind.name == "cuda" and (obstacle := nvrtc.obstacle(target)):
        sys.exit(f"Cannot compile the kernels: {obstacle}")
    options.folder.mkdir(parents=True, exist_ok=True)
    lines = [write_kernel(spec, target, options.folder) for spec in options.kernels]
    (options.folder / "kernels.txt").write_text("\n".join([*lines, ""]))
    write_checker(target, options.folder)
    print(f"Copy {options.folder} to the machine with the GPU, and run the program check in it.")


if __name__ == "__main__":
    main()
