"""Kernels that the user has scheduled, whose loops no record and no default replaces."""

import tvm
from tvm.s_tir import Schedule

from tunebook._errors import TunebookError

_GIVEN = "tunebook.given"


def as_given(sch: Schedule) -> tvm.IRModule:
    funcs = list(sch.mod.functions.values())
    if len(funcs) != 1 or not isinstance(funcs[0], tvm.tirx.PrimFunc):
        raise TunebookError(
            "a Schedule must be of one kernel; in a model, tune that kernel with space= and only="
        )
    return tvm.IRModule({"main": funcs[0].with_attrs({_GIVEN: True, "global_symbol": "main"})})


def is_given(mod: tvm.IRModule) -> bool:
    return bool(mod["main"].attrs.get(_GIVEN))
