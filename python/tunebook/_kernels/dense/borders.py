"""Finds the taps of a convolution's window that fall on its padding, and so add nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import tvm
from tvm import tirx

from tunebook._ir.analysis import call_name, constant
from tunebook._ir.formulas import Formula, Place
from tunebook._ir.statements import Expr

# Testing a tap pays if the padded image is this much larger, and a tap has so many steps.
_LEAST_GROWTH, _LEAST_STEPS = 1.4, 16


@dataclass(frozen=True)
class Border:
    anchor: Formula
    #: The stage that pads the anchor's data with zeros.
    padding: Formula
    #: The last axis of the reduction that moves the window.
    last_tap: int

    @staticmethod
    def of(anchor: Formula, earlier: Sequence[Formula]) -> "Border | None":
        data, stage = anchor.factors[0], anchor.stage
        if not isinstance(data, tvm.ir.TensorLoad) or len(stage.reduced) < 2:
            return None
        padding = next((own for own in earlier if own.buffer.same_as(data.source)), None)
        choice = padding and padding.block.body.value
        if not padding or not isinstance(choice, tvm.ir.Call) or not padding.stage.reads:
            return None
        if call_name(choice) != "if_then_else" or getattr(choice.args[2], "value", 1) != 0:
            return None
        tested = [data.indices[axis or 0] for axis in padding.axes_in(choice.args[0])]
        axes = {axis for index in tested for axis in anchor.axes_in(index)}
        taps = [axis for axis in stage.reduced if axis in axes]
        is_same_rank = len(padding.loads[0].indices) == len(data.indices)
        if not taps or stage.spatial[-1] in axes or not is_same_rank:
            return None
        sides = [axis or 0 for axis in padding.axes_in(choice.args[0])]
        image = math.prod(constant(padding.loads[0].source.shape[a]) or math.inf for a in sides)
        is_wide = padding.stage.size(sides) >= _LEAST_GROWTH * image
        steps = stage.size([axis for axis in stage.reduced if axis > taps[-1]])
        return Border(anchor, padding, taps[-1]) if is_wide and steps >= _LEAST_STEPS else None

    def is_met(self, rows: Sequence[Place], step: Place) -> Expr:
        """Tell whether any of these rows reads the image itself, at a step's taps."""
        indices, inside = self.anchor.factors[0].indices, self.padding.block.body.value.args[0]
        places = ([self.anchor.at(index, step | row) for index in indices] for row in rows)
        return tirx.any(*(self.padding.at(inside, dict(enumerate(at))) for at in places))
