"""Builds single kernels for other processors, and runs those for AArch64 under qemu."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi

import tunebook
from tunebook._compiler import link
from tunebook._compiler.pipeline import finish_kernel
from tunebook._ir.calls import array_of, calls
from tunebook._ir.lowering import build_kernels
from tunebook._schedules.backends import default_schedule
from tunebook._tvm import machine, targets
from tunebook._tvm.workloads import normalize

needs_cross_tools = pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="gcc-aarch64-linux-gnu and qemu-user are not installed",
)


def runs_here(target):
    try:
        machine.require_runs_here(targets.resolve(target))
    except tunebook.TunebookError:
        return False
    return True


def only_kernel(model, target, data):
    """Build the one kernel of a model with one input. Return it and its arguments, output last."""
    target = targets.resolve(target, 2)
    mod = tunebook.prepare(model, target)
    (call,) = calls(mod)
    func = default_schedule(normalize(mod[call.args[0]]), target).mod["main"]
    alone = normalize(finish_kernel(func, target, True))
    operands = [data if array_of(x) is None else array_of(x) for x in call.args[1].fields]
    result = np.zeros([int(size) for size in call.ty.shape.values], str(call.ty.dtype.dtype))
    return build_kernels(alone, target), [*operands, result]


def assembly_of(kernel):
    return kernel.inspect_source("asm")


def build_arm_runner(folder):
    program, source = folder / "run_kernel", Path(__file__).with_name("run_kernel.c")
    headers = tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()
    flags = [f"-I{folder}" for folder in headers] + ["-Wl,--no-as-needed", "-lm"]
    subprocess.run(["aarch64-linux-gnu-gcc", source, "-o", program, *flags], check=True)
    return ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu", program]


def run_on_arm(runner, kernel, target, arguments, folder):
    """Return the arguments as the kernel leaves them."""
    link.link_kernel(kernel, targets.resolve(target), folder / "kernel.so")
    words = []
    for number, array in enumerate(arguments):
        array.tofile(folder / str(number))
        code, shape = "iuf".index(array.dtype.kind), "x".join(map(str, array.shape))
        words.append(f"{number}:{code}:{8 * array.itemsize}:{shape}")
    subprocess.run([*runner, "./kernel.so", *words], cwd=folder, check=True)
    files = (folder / str(number) for number in range(len(arguments)))
    return [np.fromfile(f, a.dtype).reshape(a.shape) for f, a in zip(files, arguments, strict=True)]
