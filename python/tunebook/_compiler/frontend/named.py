"""Single kernels that a name such as ``matmul:128x768x768`` stands for."""

import inspect
from collections.abc import Callable

import tvm
from tvm import te, topi

from tunebook._errors import TunebookError


def _matmul(m: int, n: int, k: int) -> list[te.Tensor]:
    left = te.placeholder((m, k), name="A")
    right = te.placeholder((k, n), name="B")
    inner = te.reduce_axis((0, k), name="k")
    product = te.compute((m, n), lambda i, j: te.sum(left[i, inner] * right[inner, j], inner), "C")
    return [left, right, product]


def _batch_matmul(batch: int, m: int, n: int, k: int) -> list[te.Tensor]:
    operands = te.placeholder((batch, m, k), name="A"), te.placeholder((batch, k, n), name="B")
    return [*operands, topi.nn.batch_matmul(*operands, transpose_b=False)]


def _conv2d(
    batch: int, channels: int, size: int, filters: int, window: int, stride: int
) -> list[te.Tensor]:
    shapes = (batch, channels, size, size), (filters, channels, window, window)
    return _convolve(topi.nn.conv2d_nchw, *shapes, stride)


def _depthwise(batch: int, channels: int, size: int, window: int, stride: int) -> list[te.Tensor]:
    shapes = (batch, channels, size, size), (channels, 1, window, window)
    return _convolve(topi.nn.depthwise_conv2d_nchw, *shapes, stride)


def _convolve(
    op: Callable[..., te.Tensor], image: tuple[int, ...], filters: tuple[int, ...], stride: int
) -> list[te.Tensor]:
    operands = te.placeholder(image, name="X"), te.placeholder(filters, name="W")
    return [*operands, op(*operands, stride, filters[-1] // 2, 1)]


def _softmax(rows: int, columns: int) -> list[te.Tensor]:
    scores = te.placeholder((rows, columns), name="X")
    return [scores, topi.nn.softmax(scores)]


KERNELS: dict[str, Callable[..., list[te.Tensor]]] = {
    "matmul": _matmul,
    "batch_matmul": _batch_matmul,
    "conv2d": _conv2d,
    "depthwise": _depthwise,
    "softmax": _softmax,
}


def usage(name: str) -> str:
    return f"{name}:" + "x".join(map(str.upper, inspect.signature(KERNELS[name]).parameters))


def named_kernel(spec: str) -> tvm.IRModule:
    name, _, text = spec.partition(":")
    if name not in KERNELS:
        known = ", ".join(map(usage, KERNELS))
        raise TunebookError(f"{spec} is neither a file nor one of the kernels {known}")
    sizes = [int(size) if size.isdecimal() else 0 for size in text.split("x")]
    if len(sizes) != len(inspect.signature(KERNELS[name]).parameters) or min(sizes) < 1:
        raise TunebookError(f"{spec} should be {usage(name)}, with positive whole numbers")
    func = te.create_prim_func(KERNELS[name](*sizes))
    return tvm.IRModule({"main": func.with_attr("global_symbol", "main")})
