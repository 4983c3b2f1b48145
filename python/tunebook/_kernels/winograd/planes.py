"""Presents a convolution as the method needs it: on flat images, with channels in whole vectors.

Each frame of a video's result is an image of its own, whose channels are those of all the frames
under its window. A last, partial vector of channels overlaps the one before it, and the channels
that it repeats get weights of zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from tunebook._ir.calls import Array
from tunebook._ir.statements import Expr, as_expr, scalar
from tunebook._kernels.dense.operators import Window


@dataclass(frozen=True)
class Planes:
    window: Window
    #: The sizes of the convolution's input, with channels last.
    source: Sequence[Any]
    lanes: int

    @property
    def _frames(self) -> int:
        """The frames of the result."""
        return int(self.window.pixels[1]) if len(self.source) == 5 else 1

    @property
    def _taps(self) -> int:
        return self.window.sizes[0] if len(self.source) == 5 else 1

    @property
    def _blocks(self) -> int:
        return int(-(-self.source[-1] // self.lanes))

    @property
    def depth(self) -> int:
        return self._taps * self._blocks * self.lanes

    @property
    def shape(self) -> list[Expr]:
        sizes = self.source[0] * self._frames, *self.source[-3:-1], self.depth
        return [as_expr(size) for size in sizes]

    @property
    def share_inside(self) -> float:
        """The share of the frames under the windows that are not padding."""
        frames = (self._frame(f, t) for f in range(self._frames) for t in range(self._taps))
        return float(np.mean([0 <= f < self.source[1] for f in frames])) if self._taps > 1 else 1

    def _frame(self, frame: Any, tap: Any) -> Any:
        window = self.window
        return frame * window.strides[0] + tap * window.dilation[0] - window.padding[0]

    def element(self, load: Callable[[list[Expr]], Expr], n: Expr, *at: Expr) -> Expr:
        (y, x, c), lanes = at, self.lanes
        channel = c if self._taps == 1 else c % (self._blocks * lanes)
        if self.source[-1] % lanes:
            channel = tirx.min(channel // lanes * lanes, self.source[-1] - lanes) + c % lanes
        if len(self.source) == 4:
            return load([n, y, x, channel])
        tap = c // (self._blocks * lanes) if self._taps > 1 else 0
        frame = self._frame(n % self._frames, tap)
        inside = tirx.all(frame >= 0, frame < self.source[1])
        value = load([n // self._frames, frame, y, x, channel])
        return tirx.if_then_else(inside, value, scalar(0, "float32"))

    def weights(self, weights: Array, filters: int) -> Array:
        """Return ``[filters, depth, 3, 3]``, with zeros for the filters that are added."""
        count, channels = weights.shape[:2]
        by_tap = weights.reshape(count, channels, self._taps, 3, 3).swapaxes(1, 2)
        whole = channels // self.lanes * self.lanes
        padded = np.zeros((filters, self._taps, self._blocks * self.lanes, 3, 3), weights.dtype)
        padded[:count, :, :whole] = by_tap[:, :, :whole]
        if whole < channels:
            padded[:count, :, whole - channels :] = by_tap[:, :, whole:]
        return padded.reshape(filters, self.depth, 3, 3)
