"""The sliding window that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunebook._compiler.frontend.builder.sizes import (
    RefusalError,
    ShapeError,
    Size,
    is_fixed,
    spell,
)
from tunebook._compiler.frontend.builder.tensor import Tensor
from tunebook._compiler.frontend.onnx.node import Node, one_of


@dataclass(frozen=True)
class Window:
    """Each list has an entry for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[tuple[Size, Size]]
    auto_pad: str

    @classmethod
    def of(cls, node: Node, kernel: Sequence[Size] | None = None) -> "Window":
        """Read a node's attributes. The pads are the stated ones, whatever ``auto_pad`` says."""
        stated = node.attribute("kernel_shape") or kernel or []
        if not stated or not is_fixed(*(kernel or ())) or list(kernel or stated) != list(stated):
            raise RefusalError("its kernel's shape is missing, varies, or is not its weights'")
        rank = len(stated)
        strides, dilations = (node.attribute(n) or [1] * rank for n in ("strides", "dilations"))
        pads = node.attribute("pads") or [0] * 2 * rank
        if {len(strides), len(dilations), len(pads) / 2} != {rank} or min(strides + dilations) < 1:
            raise RefusalError("its strides, dilations or pads do not fit its kernel")
        modes = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"
        auto_pad = one_of("auto_pad", node.attribute("auto_pad") or "NOTSET", *modes)
        pairs = [(0, 0)] * rank if auto_pad == "VALID" else zip(pads, pads[rank:], strict=False)
        return cls(list(stated), strides, dilations, list(pairs), auto_pad)

    @property
    def spans(self) -> list[int]:
        pairs = zip(self.kernel, self.dilations, strict=True)
        return [(size - 1) * dilation + 1 for size, dilation in pairs]

    def halves(self, total: Size) -> tuple[Size, Size]:
        """Share padding between the two ends, with the odd entry where ``auto_pad`` puts it."""
        small, large = total // 2, total - total // 2
        return (small, large) if self.auto_pad == "SAME_UPPER" else (large, small)

    def pads_for(self, x: Tensor) -> list[tuple[Size, Size]]:
        if x.rank != 2 + len(self.kernel):
            raise ShapeError(f"a window of {spell(self.kernel)} does not fit {spell(x.shape)}")
        if not self.auto_pad.startswith("SAME"):
            return self.pads
        sizes = x.graph.sizes
        totals = (
            sizes.larger(sizes.simplify(span - 1 - (length - 1) % stride), 0)
            for length, span, stride in zip(x.shape[2:], self.spans, self.strides, strict=True)
        )
        return [self.halves(total) for total in totals]

    def counts(self, x: Tensor, pads: Sequence[tuple[Size, Size]]) -> list[Size]:
        """Return how many whole windows fit along each axis."""
        padded = [length + sum(pair) for length, pair in zip(x.shape[2:], pads, strict=True)]
        steps = zip(padded, self.spans, self.strides, strict=True)
        counts = [x.graph.sizes.simplify((n - span) // stride + 1) for n, span, stride in steps]
        if any(x.graph.sizes.proves(count < 1) for count in counts):
            raise ShapeError(f"a window of {spell(self.spans)} does not fit in {spell(padded)}")
        return counts


def relax_padding(pads: Sequence[tuple[Size, Size]]) -> list[Size]:
    return [before for before, _ in pads] + [after for _, after in pads]
