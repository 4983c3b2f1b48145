"""Puts scheduled kernels into their model, and builds it."""

import logging
from dataclasses import replace
from typing import Any

import tvm
from tvm import relax, tirx

from tunebook._compiler.frontend.models import Model
from tunebook._compiler.inputs import written_params
from tunebook._compiler.pipeline import finish_kernel
from tunebook._compiler.prepared import Prepared
from tunebook._errors import TunebookError
from tunebook._tvm.messages import quiet, reason

_progress = logging.getLogger("tunebook.progress")


def build(mod: tvm.IRModule, target: Any) -> Any:
    _progress.info("generating code")
    try:
        with quiet():
            return tvm.compile(mod, target)
    except (RuntimeError, ValueError, TypeError) as error:
        raise TunebookError(f"TVM cannot build the model: {reason(error)}") from error


def finished(func: tirx.PrimFunc, prepared: Prepared, name: str | None = None) -> tirx.PrimFunc:
    return finish_kernel(func, prepared.target, prepared.rewrite, name)


def substitute(mod: tvm.IRModule, names: list[str], func: tirx.PrimFunc) -> None:
    for name in names:
        fresh = tvm.s_tir.renew_defs(func)  # no two functions may share a variable
        replacement = tirx.PrimFunc(fresh.params, fresh.body, fresh.ret_type, mod[name].attrs)
        mod[name] = replacement.with_attr("tirx.is_scheduled", True)


def as_graph(model: Model) -> Model:
    """Wrap a lone kernel in a ``main`` that takes its inputs and returns its outputs."""
    if len(model.mod.functions) != 1:
        raise TunebookError("a module to compile needs a Relax function, or just one kernel")
    (func,) = model.mod.functions.values()
    params, written = list(func.params), written_params(func)
    count = len(params) - len(written)
    if not all(map(tirx.is_buffer_var, params)) or written != list(range(count, len(params))):
        raise TunebookError("a lone kernel must take tensors only, with its outputs last")
    func, builder = func.without_attr("global_symbol"), relax.BlockBuilder()
    types = [relax.TensorType(p.shape, str(p.dtype)) for p in tvm.s_tir.renew_defs(func).params]
    types = [relax.TensorType([n.astype("int64") for n in t.shape.values], t.dtype) for t in types]
    names = tuple(str(param.name) for param in params)
    inputs = [relax.Var(name, kind) for name, kind in zip(names[:count], types, strict=False)]
    with builder.function("main", inputs):
        kernel = builder.add_func(func, "kernel")
        builder.emit_func_output(relax.call_tir(kernel, inputs, types[count:]))
    return replace(model, mod=builder.get(), inputs=names[:count], outputs=names[count:])
