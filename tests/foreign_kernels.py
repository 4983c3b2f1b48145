"""Builds single kernels for other processors, and runs those for AArch64 and VNNI in emulators."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi
from tvm import relax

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
    operands = [data if array_of(x) is None else array_of(x) for x in call.args[1].fields]
    return _built(mod, call, target), [*operands, *_results(call)]


def _built(mod, call, target):
    func = default_schedule(normalize(mod[call.args[0]]), target).mod["main"]
    return build_kernels(normalize(finish_kernel(func, target, True)), target)


def _results(call):
    kinds = getattr(call.ty, "fields", [call.ty])
    return [np.zeros(list(map(int, kind.shape.values)), str(kind.dtype.dtype)) for kind in kinds]


def run_model(runner, model, target, data, folder):
    """Run a model with one input, a kernel at a time. Return its output and its assembly."""
    resolved = targets.resolve(target, 2)
    mod = tunebook.prepare(model, resolved)
    values, assembly = {mod["main"].params[0]: data}, ""
    for binding in mod["main"].body.blocks[0].bindings:
        call = binding.value
        if isinstance(call, relax.TupleGetItem):
            values[binding.var] = values[call.tuple_value][call.index]
            continue
        operands = [values[x] if array_of(x) is None else array_of(x) for x in call.args[1].fields]
        kernel, arguments = _built(mod, call, resolved), [*operands, *_results(call)]
        assembly += assembly_of(kernel)
        results = (
            run_kernel(runner, kernel, target, arguments, folder)[len(operands) :]
            if runner
            else arguments[len(operands) :]
        )
        values[binding.var] = results if len(results) > 1 else results[0]
    return values[binding.var], assembly


def assembly_of(kernel):
    return kernel.inspect_source("asm")


def _build_runner(compiler, folder, *more):
    sources = [Path(__file__).with_name(name) for name in ("run_kernel.c", *more)]
    headers = tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()
    flags = [f"-I{folder}" for folder in headers] + ["-Wl,--no-as-needed", "-lm"]
    subprocess.run([compiler, *sources, "-o", folder / "run_kernel", *flags], check=True)
    return folder / "run_kernel"


def build_arm_runner(folder):
    program = _build_runner("aarch64-linux-gnu-gcc", folder)
    return ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu", program]


def build_vnni_runner(folder):
    return [_build_runner("cc", folder, "emulate_vnni.c")]


def run_kernel(runner, kernel, target, arguments, folder):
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
