"""Loops that are written out after scheduling, from a plan that the trace leaves on the kernel.

Stock TVM ignores the plan. It runs such a record rightly, but in the slower loops of its trace.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import Schedule
from tvm.target import Target

from tunebook._ir.analysis import Stage, constant, find
from tunebook._ir.extremes import start_at_infinity
from tunebook._ir.formulas import formulas_of
from tunebook._ir.lowering import HANDWRITTEN
from tunebook._ir.statements import writing
from tunebook._kernels.dense.writer import write_panels
from tunebook._kernels.formats.table import PAIRS_FIT
from tunebook._kernels.rows.rows import is_worth_inlining
from tunebook._kernels.rows.writer import write_lines
from tunebook._kernels.sketch import Point, try_inline
from tunebook._tvm.processor import cpu_of

_PLAN = "tunebook.loops"
#: The attribute of a kernel that stands for one size of a range.
SAMPLE = "tunebook.sample"


def varies(mod: tvm.IRModule) -> bool:
    """Tell whether a kernel has symbolic sizes, or is a sample of one that has."""
    func = mod["main"]
    is_fixed = all(
        tirx.is_buffer_var(param) and all(constant(size) is not None for size in param.shape)
        for param in func.params
    )
    return not is_fixed or bool(func.attrs.get(SAMPLE))


def plan(
    sch: Schedule,
    stages: list[Stage],
    blocks: Sequence[Any],
    sketch: str,
    point: Point,
    anchor: int | None = None,
) -> None:
    """Inline the cheap stages, and note the point."""
    for stage, block in zip(stages, blocks, strict=True):
        # A register tile reads its operands many times, so only plain copies may join it.
        is_read_often = anchor is not None and stages[anchor].loads(stage.write.buffer)
        is_copy = not stage.is_guarded and not stage.is_costly and len(stage.reads) == 1
        if is_read_often and not (is_copy and stage.is_aligned(stage.reads[0])):
            continue
        if is_read_often and PAIRS_FIT in sch.get(blocks[anchor or 0]).annotations:
            continue  # a dot product loads its operands a word at a time
        is_epilogue = anchor is not None and stage.index > anchor and not stage.reduced
        if not stage.is_output and (is_epilogue or is_worth_inlining(stage, stages)):
            try_inline(sch, block)
    text = " ".join([sketch, *(f"{knob}={value}" for knob, value in point.items())])
    sch.annotate(blocks[-1], _PLAN, text)


def write_loops(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """Carry out a kernel's plan, if it has one."""
    blocks = find(func.body, s_tir.SBlock)
    text = next((str(b.annotations[_PLAN]) for b in blocks if _PLAN in b.annotations), None)
    if text is None:
        return func
    sketch, *settings = text.strip('"').split()
    point = {knob: int(value) for knob, value in (setting.split("=") for setting in settings)}
    formulas, cpu = formulas_of(start_at_infinity(func)), cpu_of(target)
    with writing() as builder:
        if sketch == "panels":
            write_panels(formulas, cpu, point)
        else:
            write_lines(formulas, cpu, point["vectors"], bool(point["parallel"]))
    body = builder.get()
    stored = {store.buffer for store in find(body, tirx.BufferStore)}
    between = [tirx.AllocBuffer(b) for b in func.body.block.alloc_buffers if b in stored]
    body = tirx.SeqStmt([*between, body]) if between else body
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    return func.with_body(root).with_attr(HANDWRITTEN, True)
