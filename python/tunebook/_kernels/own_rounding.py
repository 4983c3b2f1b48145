"""What the kinds share whose writers round their own data to int16, and multiply it in pairs.

Such a kernel keeps formulas on floats. Its settings name the format, and a tolerance for how far
its results may be from those formulas, as a share of the largest result.
"""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, s_tir, tirx

from tunebook._ir.analysis import constant
from tunebook._ir.calls import op_name
from tunebook._ir.flow import guessed_size
from tunebook._ir.statements import Expr
from tunebook._kernels.choices import Site
from tunebook._kernels.formats.table import FLOAT32, Format, named
from tunebook._kernels.kind import reserved, settings_of
from tunebook._kernels.layers import FORMAT
from tunebook._tvm.processor import Cpu


def pair_formats(names: Sequence[str], cpu: Cpu) -> dict[str, Format]:
    """Return the formats that a processor has an instruction for. No other would be faster."""
    return {name: own for name in names if (own := named(name, cpu)) and own.instruction}


def format_to_write(func: tirx.PrimFunc, cpu: Cpu) -> Format:
    name = settings_of(func).get("format", FLOAT32.name)
    return pair_formats([name], cpu).get(name, FLOAT32)


def called_kernel(mod: tvm.IRModule, call: Any, kind: str) -> tirx.PrimFunc | None:
    """Return the kernel of a call, if it is reserved for this kind."""
    func = mod[call.args[0]] if op_name(call) == "call_tir" else None
    return func if func is not None and settings_of(func).get("kind") == kind else None


def format_site(mod: tvm.IRModule, form: str, extents: Sequence[Expr]) -> Site:
    is_fixed = all(constant(extent) is not None for extent in extents)
    sizes = tuple(guessed_size(mod, extent) for extent in extents)
    return Site(FORMAT, form if is_fixed else f"{form}, ranged", sizes)


def narrow_call(
    builder: Any, call: Any, func: tirx.PrimFunc, operands: list[Any], name: str, tolerance: float
) -> Any:
    """Return a call like ``call``, of ``func`` in the format that has this name."""
    func = reserved(func, **settings_of(func), format=name, tolerance=tolerance)
    hint = f"{name.replace(' ', '_')}_{call.args[0].name_hint.rstrip('0123456789')}"
    arguments = builder.add_func(s_tir.renew_defs(func), hint), relax.Tuple(operands)
    return tvm.ir.Call(call.op, [*arguments, *call.args[2:]], call.attrs, call.ty_args)
