"""Keeps TVM from simplifying shifted divisions while it flattens a kernel's indices.

TVM keeps one shift for each loop. If an index divides a loop's variable at two different shifts, as
a roll after a reshape does, it applies one of them to both, and reads the wrong elements.
"""

from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from tunebook._ir.analysis import call_name, find
from tunebook._ir.statements import Expr

_PASS, _MARK = "tirx.FlattenBuffer", "tunebook_shifted"


@tvm.instrument.pass_instrument
class SafeFlattening:
    """For that one pass, each such division lies inside a call, which TVM cannot see through."""

    def run_before_pass(self, mod: tvm.IRModule, info: Any) -> None:
        for var, func in mod.functions_items() if info.name == _PASS else ():
            mod[var] = func.with_body(_marked(func.body))

    def run_after_pass(self, mod: tvm.IRModule, info: Any) -> None:
        for var, func in mod.functions_items() if info.name == _PASS else ():
            mod[var] = func.with_body(tvm_ffi.structural_map(func.body, (tvm.ir.Call, _unmarked)))


def _marked(body: Any) -> Any:
    loops = {loop.loop_var for loop in find(body, tirx.For)}

    def mark(division: Expr) -> Expr:
        moves = {not loops.isdisjoint(find(term, tvm.ir.Var)) for term in _terms(division.a)}
        is_shifted = moves == {True, False}
        return tirx.call_pure_extern(division.ty.dtype, _MARK, division) if is_shifted else division

    return tvm_ffi.structural_map(body, ((tirx.FloorDiv, tirx.FloorMod), mark))


def _terms(expr: Expr) -> Iterator[Expr]:
    if isinstance(expr, tirx.Add | tirx.Sub):
        yield from _terms(expr.a)
        yield from _terms(expr.b)
    else:
        yield expr


def _unmarked(call: Expr) -> Expr:
    is_mark = call_name(call) == "call_pure_extern" and call.args[0].value == _MARK
    return call.args[1] if is_mark else call
