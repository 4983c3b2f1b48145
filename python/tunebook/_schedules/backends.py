"""Finds the back end of a target, and through it a kernel's sketches and default."""

import tvm
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._kernels.sketch import Point, Sketch
from tunebook._schedules.base_backend import Backend
from tunebook._schedules.cpu_backend import CpuBackend
from tunebook._schedules.gpu.backend import GpuBackend
from tunebook._schedules.traced import Traced
from tunebook._tvm.targets import is_cpu, is_gpu

__all__ = [
    "Point",
    "Sketch",
    "Traced",
    "backend_of",
    "default_schedule",
    "own_sketches",
    "stock_sketches",
]


def backend_of(target: Target) -> Backend:
    if is_cpu(target):
        return CpuBackend(target)
    return GpuBackend(target) if is_gpu(target) else Backend(target)


def own_sketches(mod: tvm.IRModule, target: Target) -> list[Sketch]:
    return backend_of(target).sketches(mod)


def stock_sketches(mod: tvm.IRModule, target: Target) -> list[Sketch]:
    return backend_of(target).stock_sketches(mod)


def default_schedule(mod: tvm.IRModule, target: Target) -> Schedule:
    return backend_of(target).default(mod)
