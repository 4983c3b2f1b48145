"""Every kind of CPU kernel. To add one, subclass ``Kind`` in a file of its own and list it here."""

import tvm
from tvm import s_tir, tirx
from tvm.target import Target

from tunebook._ir.analysis import Stage, describe, find, heaviest_reduction
from tunebook._ir.extremes import start_at_infinity
from tunebook._ir.lowering import HANDWRITTEN
from tunebook._ir.statements import writing
from tunebook._kernels.attention.attention import Attention
from tunebook._kernels.dense.blocks import BlockMatmul
from tunebook._kernels.dense.panels import Panels
from tunebook._kernels.formats.table import FLOAT32, format_of
from tunebook._kernels.fused.pairs import Pairs
from tunebook._kernels.fused.stencils import Stencils
from tunebook._kernels.kind import POINT, Kind, settings_of
from tunebook._kernels.recurrent.recurrent import Recurrent
from tunebook._kernels.rounding.rounding import Rounding
from tunebook._kernels.rows.lines import Lines
from tunebook._kernels.rows.rows import Rows
from tunebook._kernels.sketch import Sketch
from tunebook._kernels.tiles.tiles import Tiles
from tunebook._kernels.transpose import Transpose
from tunebook._kernels.winograd.winograd import Winograd
from tunebook._tvm.processor import Cpu, cpu_of

#: Where several match a kernel, the first gives its default, unless a later one ``leads``.
KINDS: tuple[type[Kind], ...] = (
    Attention,
    Winograd,
    Recurrent,
    Rounding,
    BlockMatmul,
    Transpose,
    Tiles,
    Panels,
    Pairs,
    Stencils,
    Lines,
    Rows,
)
_BY_NAME = {kind.name: kind for kind in KINDS}


def sketches(mod: tvm.IRModule, stages: list[Stage] | None, target: Target) -> list[Sketch]:
    func, cpu = mod["main"], cpu_of(target)
    if name := settings_of(func).get("kind"):
        return [*_BY_NAME[name].match(func, stages or [], cpu)] if name in _BY_NAME else []
    kinds = (kind for kind in KINDS if stages or kind.takes_any_blocks)
    return [sketch for kind in kinds for sketch in kind.match(func, stages or [], cpu)]


def format_name(func: tirx.PrimFunc, cpu: Cpu) -> str:
    """Return the number format of an unscheduled kernel's heaviest arithmetic."""
    anchor = heaviest_reduction(describe(func) or [])
    return str(
        settings_of(func).get("format") or (format_of(anchor, cpu) if anchor else FLOAT32).name
    )


def write_loops(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """Write the loops of the point that a scheduled kernel notes, if it notes one."""
    blocks = find(func.body, s_tir.SBlock)
    note = next((str(b.annotations[POINT]) for b in blocks if POINT in b.annotations), None)
    if note is None:
        return func
    name, *settings = note.strip('"').split()
    point = {knob: int(value) for knob, value in (setting.split("=") for setting in settings)}
    with writing() as builder:
        _BY_NAME[name].write(start_at_infinity(func), point, cpu_of(target))
    body = builder.get()
    stored = {store.buffer for store in find(body, tirx.BufferStore)}
    between = [tirx.AllocBuffer(b) for b in func.body.block.alloc_buffers if b in stored]
    body = tirx.SeqStmt([*between, body]) if between else body
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    return func.with_body(root).with_attr(HANDWRITTEN, True)
