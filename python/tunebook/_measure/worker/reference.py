"""A kernel's reference data: valid inputs, the unscheduled kernel's outputs, and a tolerance."""

import contextlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tunebook._comparing import compare
from tunebook._compiler.inputs import index_limit, written_params
from tunebook._ir.analysis import constant, describe, find
from tunebook._ir.lowering import build_kernels
from tunebook._kernels.kind import settings_of
from tunebook._runtime.arguments import Array
from tunebook._runtime.dtypes import numpy_dtype
from tunebook._runtime.inputs import random_array
from tunebook._tvm import targets

# Above this many loop iterations, the unscheduled kernel takes longer to run than to build.
_SLOW_STEPS = 2**25
_EPSILON = {"float64": 2**-52, "float32": 2**-23, "float16": 2**-10, "bfloat16": 2**-7}


@dataclass
class ReferenceData:
    """What every candidate of one kernel is run on and checked against."""

    #: Outputs start as noise, so a kernel that leaves any element unwritten is caught.
    arguments: list[Array]
    expected: dict[int, Array]
    #: The error allowed, as a share of an output's largest value.
    tolerance: float

    def save(self, path: str) -> None:
        arrays = [*self.arguments, *self.expected.values()]
        layout = [[array.shape, str(array.dtype)] for array in arrays]
        with Path(path).open("wb") as file:
            file.write(json.dumps([layout, list(self.expected), self.tolerance]).encode() + b"\n")
            for array in arrays:
                file.write(array.tobytes())

    @classmethod
    def load(cls, path: str) -> "ReferenceData":
        with Path(path).open("rb") as file:
            layout, outputs, tolerance = json.loads(file.readline())
            arrays = [
                np.fromfile(file, numpy_dtype(dtype), math.prod(shape)).reshape(shape)
                for shape, dtype in layout
            ]
        count = len(arrays) - len(outputs)
        return cls(arrays[:count], dict(zip(outputs, arrays[count:], strict=True)), tolerance)

    def mismatch(self, place: int, found: Array) -> str | None:
        """Describe how an output is wrong, or return None if it is right."""
        # The tolerance bounds rounding in the largest values, so all elements get that same margin.
        expected = self.expected[place]
        cause = compare(
            found.astype(expected.dtype, copy=False), expected, self.tolerance, least_scale=1
        ).mismatch
        return f"argument {place} {cause}" if cause else None


def make(mod: tvm.IRModule) -> ReferenceData:
    """Make the reference data on this machine's CPU, whatever the candidates' target is."""
    func = mod["main"]
    # At its usual level of 3, LLVM may spend seconds on unrolling loops that run only once.
    target = targets.resolve(targets.as_json(targets.resolve()) | {"opt-level": 2})
    plain = _interchanged(mod)["main"].with_attr("global_symbol", "main")
    built = build_kernels(tvm.IRModule({"main": plain}), target, checks_arguments=False)
    outputs, limit = written_params(func) or range(len(func.params)), index_limit(func)
    # Roots and logarithms need positive inputs, or there would be little but NaN to compare.
    for low in (-1.0, 0.125):
        rng = np.random.default_rng(0)
        arguments = [
            random_array(rng, [int(n) for n in param.shape], str(param.dtype), limit, low)
            for param in func.params
        ]
        if _carries_state(func):
            # In a recurrence, larger weights would amplify rounding errors from step to step.
            scale = _longest_sum(func) ** -0.5
            arguments = [_as_small_weights(rng, argument, scale) for argument in arguments]
        tensors = [tvm.runtime.tensor(argument) for argument in arguments]
        built(*tensors)
        expected = {place: tensors[place].numpy() for place in outputs}
        if all(np.isfinite(output).all() for output in expected.values()):
            break
    if tolerance := settings_of(func).get("tolerance"):
        # The kernel quantises its data, and a value near a rounding tie may go either way.
        floats = {place: output.astype("float32") for place, output in expected.items()}
        return ReferenceData(arguments, floats, tolerance)
    return ReferenceData(arguments, expected, _tolerance(func))


def _carries_state(func: Any) -> bool:
    axes = (axis for block in find(func.body, tvm.s_tir.SBlock) for axis in block.iter_vars)
    return any(axis.iter_type == tvm.tirx.IterVar.Opaque for axis in axes)


def _as_small_weights(rng: np.random.Generator, argument: Array, scale: float) -> Array:
    """Shrink an argument's values. Integers of 8 or 16 bits are quantised weights, so those too."""
    if argument.dtype.kind == "f":
        return np.asarray(argument * argument.dtype.type(scale))
    is_narrow = argument.dtype.kind == "i" and argument.itemsize <= 2
    return rng.integers(-2, 3, argument.shape, argument.dtype) if is_narrow else argument


def _longest_sum(func: Any) -> float:
    def length(block: Any) -> int:
        axes = (axis for axis in block.iter_vars if axis.iter_type == tvm.tirx.IterVar.CommReduce)
        return math.prod(constant(axis.dom.extent) or 1 for axis in axes)

    return max(map(length, find(func.body, tvm.s_tir.SBlock)), default=1)


def _tolerance(func: Any) -> float:
    """Reordering a sum changes its rounding error by about the square root of its length."""
    dtypes = [str(store.buffer.dtype) for store in find(func.body, tvm.tirx.BufferStore)]
    epsilon = max((_EPSILON.get(d, 2**-3) for d in dtypes if "float" in d), default=2**-23)
    # Floats of 16 bits or fewer get no safety margin, or any output would pass.
    margin = 16 if epsilon < 2**-20 else 1
    return min(0.25, margin * epsilon * (4 + math.sqrt(_longest_sum(func))))


def _interchanged(mod: tvm.IRModule) -> tvm.IRModule:
    """Return the unscheduled kernel, with long reductions moved outside the innermost spatial loop.

    Each sum keeps its order and so its value, but many are computed at once, which is much faster.
    """
    stages = describe(mod["main"]) or []
    slow = [s for s in stages if s.size() > _SLOW_STEPS and s.spatial and s.reduced]
    if not slow:
        return mod
    sch = tvm.s_tir.Schedule(mod)
    blocks = sch.get_child_blocks(sch.get_sblock(mod["main"].body.block.name_hint))
    for stage in slow:
        block, outermost = blocks[stage.index], min(stage.reduced[0], stage.spatial[-1])
        loops = sch.get_loops(block)
        with contextlib.suppress(tvm.s_tir.ScheduleError):  # still correct, only slower
            sch.reorder(*(loops[axis] for axis in (*stage.reduced, stage.spatial[-1])))
            sch.decompose_reduction(block, sch.get_loops(block)[outermost])
    return sch.mod
