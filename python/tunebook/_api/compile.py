"""Gives each kernel its best record, a borrowed schedule or a default, and builds the model."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tunebook._compiler.build import finished, substitute
from tunebook._compiler.executable import build_model
from tunebook._compiler.frontend.models import ModelLike, Shapes
from tunebook._compiler.kernels import Kernel
from tunebook._compiler.prepared import prepare_all
from tunebook._dispatch.lookup import Dispatch
from tunebook._records.sources import PathLike, damage
from tunebook._schedules.backends import backend_of, default_schedule
from tunebook._tvm import targets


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
    Nothing is measured. The result is called like a model from ``load``. It is also an executable
    for ``relax.VirtualMachine``, whose ``main`` takes the model's inputs in order. A lone kernel is
    wrapped to be called in the same way.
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
    mod, choices = prepared.models[0].mod.clone(), []
    for kernel in prepared.kernels:
        choice, func = _choose(kernel, dispatch, target)
        choices.append(choice)
        if func is not None:
            substitute(mod, kernel.functions[0], finished(func, prepared, kernel.name))
    executable = build_model(prepared, mod, {choice.name: choice.source for choice in choices})
    return Compiled(executable, choices, _warnings(dispatch, choices, rewrite))


def _choose(kernel: Kernel, dispatch: Dispatch, target: Any) -> tuple[Choice, Any]:
    answer, name, weight = dispatch.answer(kernel.mod, target), kernel.name, kernel.weight
    if isinstance(answer, str):
        is_known = backend_of(target).has_defaults
        func = default_schedule(kernel.mod, target).mod["main"] if is_known else None
        return Choice(name, "default", weight, note=answer), func
    func = answer.schedule.mod["main"]
    if loan := answer.loan:
        donor = loan.donor
        origin = {"file": donor.file, "line": donor.line, "workload": donor.key}
        origin |= {"device": donor.device, "relation": donor.relation}
        return Choice(name, "borrowed", weight, None, answer.note, donor.factor, origin), func
    assert answer.trial is not None
    return Choice(name, "exact", weight, fmean(answer.trial.run_secs), answer.note, 1.0), func


def _warnings(dispatch: Dispatch, choices: list[Choice], rewrite: bool) -> list[str]:
    if not dispatch.logs:
        return []
    if dispatch.history and len(dispatch.logs) == 1:
        database = dispatch.history.database
        count, messages = len(database), damage(len(database.bad_lines), database.bad_lines)
    else:
        loaded = dispatch.donors().loaded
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
