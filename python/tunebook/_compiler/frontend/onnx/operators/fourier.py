"""Fourier transforms, as products with a constant matrix."""

from typing import Any

import numpy as np

from tunebook._compiler.frontend.builder import arrays
from tunebook._compiler.frontend.builder.sizes import RefusalError, ShapeError, Size, is_fixed
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, converts

# The matrix of a longer transform would take over 256 MB.
_LONGEST = 4096


def _transformed(x: Tensor, length: Size, is_inverse: bool, is_onesided: bool) -> Tensor:
    """Transform the last axis but one. The last holds the real part, and perhaps the imaginary."""
    if not is_fixed(length) or not 0 < length <= _LONGEST:
        raise RefusalError(f"its length must be fixed and at most {_LONGEST}, and is {length}")
    half, to_real = length // 2 + 1, is_inverse and is_onesided
    taken = min(x.fixed(-2, "the length of its signal"), half if to_real else length)
    given = half if is_onesided and not is_inverse else length
    turns = np.outer(np.arange(taken), np.arange(given)) % length / length
    waves = np.exp(2j * np.pi * turns) / length if is_inverse else np.exp(-2j * np.pi * turns)
    if to_real:  # each frequency but the first and the middle stands for its mirror image too
        waves[1 : (length + 1) // 2] *= 2
    parts = np.stack([waves, 1j * waves][: x.fixed(-1, "the number of its parts")], 1)
    matrix = np.stack([parts.real] if to_real else [parts.real, parts.imag], -1)
    flat = arrays.reshape(arrays.strided(x, -2, 0, taken), [*x.shape[:-2], taken * x.shape[-1]])
    y = arrays.matmul(flat, x.graph.constant(matrix.reshape(flat.shape[-1], -1), x.dtype))
    return arrays.reshape(y, [*x.shape[:-2], *matrix.shape[2:]])


@converts("DFT")
def transform(
    node: Node,
    x: Tensor,
    given_length: Tensor | None,
    given_axis: Tensor | None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    default = node.attribute("axis", 1) if node.opset < 20 else -2
    axis = x.axis(int(given_axis.array.item()) if given_axis else default)
    length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    (length,) = x.graph.read_sizes(given_length) if given_length else (length,)
    y = _transformed(arrays.move_axis(x, axis, -2), length, bool(inverse), bool(onesided))
    return arrays.move_axis(y, -2, axis)


@converts("STFT")
def short_time_transform(
    signal: Tensor,
    step: Tensor,
    window: Tensor | None,
    frame_length: Tensor | None,
    *,
    onesided: int = 1,
) -> Tensor:
    graph, hop = signal.graph, int(step.array.item())
    signal = arrays.unsqueeze(signal, 2) if signal.rank == 2 else signal
    batch, samples, parts = signal.shape
    length = window.shape[0] if window else samples
    (length,) = graph.read_sizes(frame_length) if frame_length else (length,)
    if hop < 1 or graph.sizes.proves(length > samples):
        raise ShapeError("its frames do not fit in its signal")

    def element(row: Any, frame: Any, place: Any, part: Any) -> Any:
        return signal[row, frame * hop + place, part]

    frames = graph.compute([batch, (samples - length) // hop + 1, length, parts], element, "frames")
    frames = frames * arrays.unsqueeze(window, 1) if window else frames
    return _transformed(frames, length, False, bool(onesided))
