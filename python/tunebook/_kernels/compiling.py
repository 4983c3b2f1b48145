"""Gives each kernel its best record, a borrowed schedule or a default, and builds the model."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import tvm
from tvm import relax, tirx

from tunebook._errors import TunebookError
from tunebook._kernels import targets
from tunebook._kernels.dispatch import Dispatch
from tunebook._kernels.graph import has_main, is_graph
from tunebook._kernels.inputs import written_params
from tunebook._kernels.messages import quiet, reason
from tunebook._kernels.models import Model, ModelLike, Shapes
from tunebook._kernels.preparing import Prepared, prepare_all
from tunebook._kernels.signature import Signature
from tunebook._kernels.sketches import default_schedule
from tunebook._kernels.tasks import Kernel
from tunebook._kernels.vector_math import with_vector_math
from tunebook._records.database import target_rank
from tunebook._records.sources import PathLike, damage


@dataclass(frozen=True)
class Choice:
    """Where a kernel's schedule came from."""

    name: str
    source: str
    weight: int
    #: The record's mean time. The others have none, as nothing was measured.
    cost_s: float | None = None
    note: str = ""
    #: How many times larger the kernel is than the record's, where the sizes divide.
    factor: float | None = None
    donor: dict[str, Any] | None = None


@dataclass(frozen=True)
class Compiled:
    executable: Any
    kernels: list[Choice]
    warnings: list[str]


def compile(
    mod: ModelLike,
    *,
    db: PathLike | None = None,
    sources: Iterable[PathLike] = (),
    include_compatible: bool = True,
    target: targets.TargetLike = None,
    shapes: Shapes | None = None,
    rewrite: bool = True,
    threads: int | None = None,
) -> Any:
    """Compile a model with the best records in ``db`` and in the further logs ``sources``.

    A kernel with no record borrows a schedule, if ``include_compatible``, or else gets its default.
    Nothing is measured. The result is an executable for ``relax.VirtualMachine``, whose ``main``
    takes the model's inputs in order; a lone kernel is wrapped to be called in the same way.
    """
    dispatch = Dispatch(db, sources, include_compatible)
    compiled = compile_model(mod, dispatch, targets.resolve(target, threads), shapes, rewrite)
    for message in compiled.warnings:
        warnings.warn(message, stacklevel=2)
    return compiled.executable


def compile_model(
    source: ModelLike, dispatch: Dispatch, target: Any, shapes: Shapes | None, rewrite: bool
) -> Compiled:
    prepared = prepare_all([source], target, shapes, rewrite)
    model = prepared.models[0]
    mod, choices = model.mod.clone(), []
    for kernel in prepared.kernels:
        choice, func = _choose(kernel, dispatch, target)
        choices.append(choice)
        if func is not None:
            substitute(mod, kernel.functions[0], finished(func, prepared))
    model = replace(model, mod=mod)
    if not is_graph(mod):
        model = _as_graph(model)
    if has_main(model.mod):
        Signature.of(model, target).attach(model.mod)
    return Compiled(build(model.mod, target), choices, _warnings(dispatch, choices, rewrite))


def build(mod: tvm.IRModule, target: Any) -> Any:
    try:
        with quiet():
            return tvm.compile(mod, target)
    except (RuntimeError, ValueError, TypeError) as error:
        raise TunebookError(f"TVM cannot build the model: {reason(error)}") from error


def finished(func: tirx.PrimFunc, prepared: Prepared) -> tirx.PrimFunc:
    return with_vector_math(func) if prepared.rewrite and targets.is_cpu(prepared.target) else func


def substitute(mod: tvm.IRModule, names: list[str], func: tirx.PrimFunc) -> None:
    for name in names:
        fresh = tvm.s_tir.renew_defs(func)  # no two functions may share a variable
        replacement = tirx.PrimFunc(fresh.params, fresh.body, fresh.ret_type, mod[name].attrs)
        mod[name] = replacement.with_attr("tirx.is_scheduled", True)


def _choose(kernel: Kernel, dispatch: Dispatch, target: Any) -> tuple[Choice, Any]:
    answer, name, weight = dispatch.answer(kernel.mod, target), kernel.name, kernel.weight
    if isinstance(answer, str):
        is_known = targets.is_cpu(target) or targets.is_gpu(target)
        func = default_schedule(kernel.mod, target).mod["main"] if is_known else None
        return Choice(name, "default", weight, note=answer), func
    func = answer.schedule.mod["main"]
    if loan := answer.loan:
        donor = loan.donor
        origin = {"file": donor.file, "line": donor.line, "workload": donor.key}
        origin |= {"device": donor.device, "relation": donor.relation}
        return Choice(name, "borrowed", weight, None, str(loan), donor.factor, origin), func
    assert answer.trial is not None
    device, note = answer.trial.target, ""
    if target_rank(device, targets.as_json(target)):
        note = f"tuned on another device ({targets.device_name(device)})"
    return Choice(name, "exact", weight, fmean(answer.trial.run_secs), note, 1.0), func


def _as_graph(model: Model) -> Model:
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
    return Model(builder.get(), model.name, names[:count], names[count:])


def _warnings(dispatch: Dispatch, choices: list[Choice], rewrite: bool) -> list[str]:
    if not dispatch.logs:
        return []
    if dispatch.history and len(dispatch.logs) == 1:
        database = dispatch.history.database
        count, messages = len(database), damage(len(database.bad_lines), database.bad_lines)
    else:
        loaded = dispatch.library().loaded
        count, messages = sum(loaded.log.statuses()), damage(*loaded.bad_lines())
    if choices and all(choice.source == "default" for choice in choices):
        names = ", ".join(map(str, dispatch.logs))
        other = "--no-rewrite if stock TVM tuned it" if rewrite else "no --no-rewrite"
        messages.append(
            f"NONE of the {count} records in {names} fits this model, so every kernel has a "
            f"default schedule. Check the shapes and the target, or try {other}."
            if count
            else f"{names} holds no records, so every kernel has a default schedule."
        )
    return messages
