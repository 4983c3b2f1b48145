"""The interface of every kind of CPU kernel: what it matches, its knobs, its guesses, its loops.

A kernel reaches its kind as plain loop nests, which is how a database stores it. Most kinds then
write their loops themselves, as TVM's schedule steps cannot express them. Their trace only notes
the point, and ``kinds.write_loops`` carries that out when the kernel is built. Stock TVM ignores
the note, and runs such a record rightly in the simpler loops of its trace.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage, constant, find
from tunebook._ir.kernel_calls import ALONE
from tunebook._kernels.layers import Layer, Surroundings
from tunebook._kernels.sketch import Point, Sketch, fuse
from tunebook._tvm.processor import Cpu

#: The annotation with the name of a kind and a point, such as "lines vectors=4 parallel=1".
POINT = "tunebook.loops"
#: The attribute of a kernel that stands for one size of a range.
SAMPLE = "tunebook.sample"
_SETTINGS = "tunebook.kind"


class Kind(Sketch):
    """One kind's sketch for one kernel. A subclass sets ``knobs`` and defines ``guesses``."""

    #: Whether ``carve`` must see the graph before convolutions change its layouts.
    carves_early: ClassVar[bool] = False
    #: Whether ``match`` also reads kernels that have no stages, such as those with an argmin.
    takes_any_blocks: ClassVar[bool] = False

    @staticmethod
    def carve(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
        """Cut this kind's kernels out of a graph, where TVM's fusion would not make them."""
        return mod

    @staticmethod
    def layer(around: Surroundings, var: Any, call: Any) -> Layer | None:
        """Return the layer that a call of the graph is, if this kind can run it in fewer bits."""
        return None

    @classmethod
    def match(cls, func: tirx.PrimFunc, stages: list[Stage], cpu: Cpu) -> Sequence[Self]:
        """Return a sketch for each way in which this kind can run the kernel, if it can."""
        raise NotImplementedError

    @staticmethod
    def write(func: tirx.PrimFunc, point: Point, cpu: Cpu) -> None:
        """Write a point's loops with ``_ir.statements``. ``func`` is what ``apply`` made."""
        raise NotImplementedError

    def apply(self, mod: tvm.IRModule, target: Target, point: Point) -> Schedule:
        sch, blocks, _ = self._begin(mod, point)
        self._note(sch, blocks, point)
        spread_for_stock(sch, 4)
        return sch

    def _note(self, sch: Schedule, blocks: Sequence[Any], point: Point) -> None:
        settings = (f"{knob}={value}" for knob, value in point.items())
        sch.annotate(blocks[-1], POINT, " ".join([self.name, *settings]))


def reserved(func: tirx.PrimFunc, kind: str, **settings: Any) -> tirx.PrimFunc:
    """Keep a kernel for one kind. No pass changes its stages, and nothing is fused with it."""
    return func.with_attrs(ALONE | as_note(kind, **settings))


def as_note(kind: str, **settings: Any) -> dict[str, str]:
    """Return the annotation of a stage that keeps a kernel for one kind, even after fusion."""
    return {_SETTINGS: json.dumps({"kind": kind, **settings})}


def with_noted_settings(mod: tvm.IRModule, _: Target) -> tvm.IRModule:
    """Fusion keeps a stage's annotations, but not its kernel's attributes."""
    mod = mod.clone()
    for var, func in mod.functions_items():
        for block in find(func.body, s_tir.SBlock) if isinstance(func, tirx.PrimFunc) else ():
            if _SETTINGS in block.annotations:
                mod[var] = func.with_attr(_SETTINGS, block.annotations[_SETTINGS])
    return mod


def settings_of(func: tirx.PrimFunc) -> dict[str, Any]:
    """Return what ``reserved`` was given. For any other kernel that is empty."""
    return dict(json.loads(str(func.attrs.get(_SETTINGS, "{}"))))


def varies(func: tirx.PrimFunc) -> bool:
    """Tell whether a kernel has symbolic sizes, or is a sample of one that has."""
    is_fixed = all(
        tirx.is_buffer_var(param) and all(constant(size) is not None for size in param.shape)
        for param in func.params
    )
    return not is_fixed or bool(func.attrs.get(SAMPLE))


def spread_for_stock(sch: Schedule, lanes: int) -> None:
    """Have stock TVM run each stage that is still serial on all cores, and in vectors if it can."""
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        loops = list(sch.get_loops(block))
        sizes = [constant(sch.get(loop).extent) or 0 for loop in loops]
        if len(loops) < 2 or not all(sizes) or sch.get(loops[0]).kind != tirx.ForKind.SERIAL:
            continue
        reduces = [axis.iter_type != tirx.IterVar.DataPar for axis in sch.get(block).iter_vars]
        if outer := loops[: reduces.index(True) if any(reduces) else -1]:
            sch.parallel(fuse(sch, outer))
        if not any(reduces):
            sch.vectorize(sch.split(loops[-1], [None, math.gcd(sizes[-1], lanes)])[1])
